"""A sweep's figures as TensorBoard scalars."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megaroll.base.extras import needing
from megaroll.evaluation.iterations import order
from megaroll.evaluation.store import Record

_SUFFIX = ".megaroll"


class Scalars:
    """`folder` must be a separate run: TensorBoard stops reading training's event file if a newer is beside it."""

    def __init__(self, folder: Path) -> None:
        with needing("eval"):
            from torch.utils.tensorboard import SummaryWriter
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._new_writer = SummaryWriter
        self._writer: Any = None
        self._written: list[Record] = []

    @classmethod
    def of(cls, logs: Path, results: Path) -> "Scalars":
        return cls(logs / f"eval-{results.resolve().name}")

    def update(self, records: Iterable[Record]) -> None:
        """Append what is new. If anything earlier has changed, write all again, so that steps stay in order."""
        records = list(records)
        if self._writer is None or records[: len(self._written)] != self._written:
            self.close()
            for old in self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                old.unlink()
            self._writer = self._new_writer(str(self._folder), filename_suffix=_SUFFIX)
            self._written = []
        for record in records[len(self._written) :]:
            for figure in record.figures:
                if figure.value is not None:
                    step = max(0, order(record.iteration))
                    self._writer.add_scalar(f"eval/{figure.task}/{figure.metric}", figure.value, step)
        self._writer.flush()
        self._written = records

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
