"""What a sweep asks of a task, and what it gets back."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from megaroll.evaluation.model import Model


@dataclass(frozen=True, kw_only=True)
class Figure:
    task: str
    metric: str
    value: float | None  # None where it is not finite
    stderr: float | None
    higher_is_better: bool | None
    group: str | None = None  # the task group that aggregates this figure


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One question, or one stretch of text. Only those with an `answer` are compared between checkpoints."""

    task: str
    id: int
    prompt: str | None = None
    target: str | None = None
    answer: str | None = None
    score: float | None = None  # on the task's first metric; higher is better
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    figures: list[Figure]
    samples: list[Sample]


class Task(Protocol):
    """Construction reads and checks the data. A task's results at one checkpoint are stored atomically."""

    name: str
    parts: list[str]  # the names that its figures go under
    settings: dict[str, Any]  # all that the figures depend on, apart from the model
    needs_tokenizer: bool

    def prepare(self, tokenizer: Any, vocab_size: int) -> None:
        """Do all that needs no weights, before they load."""

    def run(self, model: "Model") -> Outcome: ...


def finite(value: Any) -> float | None:
    try:
        return float(value) if not isinstance(value, str) and math.isfinite(value) else None
    except (TypeError, ValueError):
        return None


def mean_figure(task: str, metric: str, values: Sequence[float]) -> Figure:
    stderr = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Figure(task=task, metric=metric, value=statistics.fmean(values), stderr=stderr, higher_is_better=True)


def digest(values: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(json.dumps(value, default=str).encode() + b"\n")
    return hasher.hexdigest()
