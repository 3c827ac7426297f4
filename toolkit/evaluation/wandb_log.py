"""Figures in Weights & Biases."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError, one_line
from megaroll.base.extras import needing
from megaroll.evaluation.iterations import order
from megaroll.evaluation.store import Record

_STEP = "eval/iteration"  # an axis of our own, since W&B's steps may only rise, and belong to the trainer


class WandbLog:
    """`run` is the user's own, which stays open, or the project for a new one."""

    def __init__(self, run: Any, name: str | None = None, folder: Path | None = None, config: Any = None) -> None:
        self._is_ours = isinstance(run, str)
        if self._is_ours:
            with needing("wandb"):
                import wandb
            try:
                run = wandb.init(
                    project=run, name=name, job_type="eval", dir=folder, config=config, reinit="create_new"
                )
            except wandb.Error as error:
                raise InvalidInputError(
                    f"Cannot start a W&B run ({one_line(error)}); run `wandb login`, or set WANDB_MODE=offline."
                ) from None
        self._run = run
        self._run.define_metric("eval/*", step_metric=_STEP)
        self._logged: set[object] = set()

    def update(self, records: Iterable[Record]) -> None:
        rows: dict[int, dict[str, float]] = {}
        for record in records:
            if (key := (record.iteration, record.name, record.stamp)) not in self._logged:
                self._logged.add(key)
                values = {f"eval/{each.task}/{each.metric}": each.value for each in record.figures}
                row = rows.setdefault(max(0, order(record.iteration)), {})
                row |= {name: value for name, value in values.items() if value is not None}
        for iteration, row in rows.items():
            # In a trainer's run, the figures join the step that it logs next, so that its own count is not advanced.
            self._run.log(row | {_STEP: iteration}, commit=self._is_ours)

    def close(self) -> None:
        if self._is_ours:
            self._run.finish()
