"""The hook by which Megatron-LM's `pretrain` evaluates or rolls out from its live model."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from megaroll.attaching import attach
from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.models import compat

Figures = Mapping[str, float | Iterable[float]]


def pretrain_hooks(
    evaluate: Callable[[TextEngine], Figures | None],
    *,
    tokenizer: Any = None,
    vocab_size: int | None = None,
    **options: Any,
) -> dict[str, Callable[..., Any]]:
    """Keyword arguments for Megatron-LM's `pretrain`, with which each validation also calls `evaluate(engine)`.

    It runs on every rank, with an engine that is attached for that call alone. It may return figures: a number or a
    list of numbers for each name. Their means over all replicas are printed, and logged beside the validation loss.
    """
    if not callable(evaluate):
        raise InvalidInputError(f"evaluate must be a function of an engine, not {evaluate!r:.60}.")
    EngineOptions.from_keywords(options)  # now, rather than hours later at the first validation

    def collect(model: Any) -> dict[str, float]:
        chosen = compat.trainer_global("tokenizer") if tokenizer is None else tokenizer
        with attach(model, tokenizer=chosen, vocab_size=vocab_size, **options) as engine:
            ranks = EngineCore.of(engine).ranks
            figures = evaluate(engine)
            with ranks.together(ranks.world):
                values = _as_lists(figures)
            by_replica = ranks.exchange(ranks.world, values if ranks.is_leader else {})
            engine.sleep(level=2)  # the packed copies of the matrices would outlive the engine
        merged: dict[str, list[float]] = {}
        for each in by_replica:
            for name, numbers_of_replica in each.items():
                merged.setdefault(name, []).extend(numbers_of_replica)
        means = {name: sum(each) / len(each) for name, each in merged.items() if each}
        if means and ranks.me == ranks.world[-1]:  # the rank that prints Megatron's own figures
            print(" megaroll | " + " | ".join(f"{name}: {mean:.6g}" for name, mean in means.items()), flush=True)
        return means

    def log(means: Mapping[str, float], iteration: int, writer: Any) -> None:
        for name, mean in means.items():
            writer.add_scalar(f"{name} validation", mean, iteration)
        wandb: Any = compat.trainer_global("wandb_writer")
        if means and wandb is not None:
            wandb.log({f"{name} validation": mean for name, mean in means.items()}, iteration)

    return {"non_loss_data_func": collect, "process_non_loss_data_func": log}


def _as_lists(figures: object) -> dict[str, list[float]]:
    if not isinstance(figures, Mapping | None):
        raise InvalidInputError(f"evaluate must return a dict of figures or None, not {figures!r:.60}.")
    lists = {}
    for name, value in (figures or {}).items():
        value = value.tolist() if hasattr(value, "tolist") else value
        values = list(value) if isinstance(value, Iterable) else [value]
        if not all(isinstance(each, numbers.Real) for each in values):
            raise InvalidInputError(f"The figure {name!r} must be a number or a list of numbers, not {value!r:.60}.")
        lists[str(name)] = list(map(float, values))
    return lists
