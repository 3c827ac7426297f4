"""`megaroll.evaluate`: what `megaroll eval` does, on an engine that is already there."""

import contextlib
import dataclasses
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.cli.eval import TaskFlags
from megaroll.controllers.lora import LoRARequest
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.evaluation.given_engine import GivenModel
from megaroll.evaluation.report import Report
from megaroll.evaluation.scalars import Scalars
from megaroll.evaluation.store import Record, Store
from megaroll.evaluation.wandb_log import WandbLog

Folder = str | os.PathLike[str]

_LISTS = {"tasks": str, "loss": Path, "answers": Path, "include_path": Path, "stop": str}
_RENAMED = {"chat_template_kwargs": "chat_template_kwarg", "gen_kwargs": "gen_kwarg"}


def evaluate(
    engine: TextEngine,
    *,
    iteration: int | None = None,
    output: Folder | None = None,
    lora: LoRARequest | None = None,
    tensorboard: Folder | None = None,
    wandb: Any = None,
    **task_options: Any,
) -> dict[str, float | None]:
    """Returns each figure under "TASK/METRIC". `task_options` are the task flags of `megaroll eval`.

    With `output`, the results join that folder and its report as `iteration`. All ranks must call, and the first
    writes and logs. The engine's later seeds and the global random generators are as they would have been.
    """
    if not isinstance(engine, TextEngine):
        raise InvalidInputError(f"A {type(engine).__name__} is no engine; pass the result of attach(...) or load(...).")
    core = EngineCore.of(engine)
    ranks = core.ranks
    store = log = None
    with ExitStack() as stack:
        stack.enter_context(_seeds_kept(core))
        with ranks.together(ranks.world):
            model = GivenModel(engine)
            model.lora = lora
            if iteration is not None:
                checks.integer("iteration", iteration, 0, 10**18 - 1)
            if tensorboard is not None and output is None:
                raise InvalidInputError("tensorboard shows the results of a folder; also pass output.")
            tasks = _flags(task_options).read()
            for task in tasks:
                task.prepare(model.tokenizer, core.intake.controller_for(lora).vocab_size)
            if ranks.me == 0 and output is not None:
                settings = {"source": "a running engine", "max_length": engine.max_length}
                settings["lora"] = None if lora is None else os.fspath(lora.path)
                store = stack.enter_context(closing(Store(Path(output), settings, tasks)))
            if ranks.me == 0 and wandb is not None:
                log = stack.enter_context(closing(WandbLog(wandb, folder=None if store is None else store.folder)))
        records = []
        for task in tasks:
            with ranks.together(ranks.world):
                outcome = task.run(model)
                records.append(Record(iteration, task.name, "", outcome.figures))
                if store is not None:
                    store.save(iteration, task.name, "", outcome)
        with ranks.together(ranks.world):
            if store is not None:
                store.publish(Report(store).html())
            if store is not None and tensorboard is not None:
                stack.enter_context(closing(Scalars.of(Path(tensorboard), store.folder))).update(store.ordered())
            if log is not None:
                log.update(records)
    return {f"{figure.task}/{figure.metric}": figure.value for record in records for figure in record.figures}


def _flags(options: dict[str, Any]) -> TaskFlags:
    names = {field.name for field in dataclasses.fields(TaskFlags)} - {*_RENAMED.values(), "no_add_special_tokens"}
    checks.known_names("option", options, sorted({*names, *_RENAMED, "add_special_tokens"}))
    given = {_RENAMED.get(name, name): value for name, value in options.items() if value is not None}
    for name in given.keys() & _LISTS:
        given[name] = list(map(_LISTS[name], given[name] if isinstance(given[name], list | tuple) else [given[name]]))
    if "match" in given:
        checks.one_of("match", given["match"], ("exact", "numeric", "math"))
    return TaskFlags(no_add_special_tokens=not given.pop("add_special_tokens", True), **given)


@contextlib.contextmanager
def _seeds_kept(core: EngineCore) -> Iterator[None]:
    """lm-eval seeds the global generators, and an engine's calls are counted into its seeds."""
    python_state, numpy_state, num_calls = random.getstate(), np.random.get_state(), core.intake.num_calls
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        core.intake.num_calls = num_calls
