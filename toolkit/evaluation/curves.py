"""Each metric over the iterations, and the best checkpoint."""

import bisect
import functools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from megaroll.evaluation.iterations import Iteration, order
from megaroll.evaluation.store import Record


class Point(NamedTuple):
    value: float
    stderr: float | None


@dataclass
class Curve:
    task: str
    metric: str
    higher_is_better: bool | None
    group: str | None
    points: dict[Iteration, Point] = field(default_factory=dict)  # oldest first

    def merit(self, iteration: Iteration) -> float:
        return self.points[iteration].value * (1 if self.higher_is_better else -1)

    def is_best(self, iteration: Iteration) -> bool:
        """Whether the iteration has the best value. In a tie, the earliest wins."""
        return self.higher_is_better is not None and len(self.points) > 1 and iteration == self._best

    @functools.cached_property
    def _best(self) -> Iteration:
        """`by_task` has added all points before anyone asks."""
        return max(self.points, key=self.merit)

    def text(self, iteration: Iteration) -> str:
        if (point := self.points.get(iteration)) is None:
            return "-"
        return number(point.value) + ("" if point.stderr is None else f" ± {number(point.stderr)}")


def by_task(records: Iterable[Record]) -> dict[str, list[Curve]]:
    """Each task's curves. `records` must be in the order of their iterations."""
    tasks: dict[str, dict[str, Curve]] = {}
    for record in records:
        for figure in record.figures:
            new = Curve(figure.task, figure.metric, figure.higher_is_better, figure.group)
            curve = tasks.setdefault(figure.task, {}).setdefault(figure.metric, new)
            if figure.value is not None:
                curve.points[record.iteration] = Point(figure.value, figure.stderr)
    return {task: list(curves.values()) for task, curves in tasks.items()}


def iterations_of(curves: Iterable[Curve]) -> list[Iteration]:
    return sorted({iteration for curve in curves for iteration in curve.points}, key=order)


def best_iteration(tasks: dict[str, list[Curve]]) -> Iteration:
    """The iteration with the best mean rank, among those that have every figure. All tasks have equal weight.

    None if there are fewer than two to choose from.
    """
    ranked = [
        [curve for curve in curves if curve.group is None and curve.higher_is_better is not None and curve.points]
        for curves in tasks.values()
    ]
    every = [curve for curves in ranked for curve in curves]
    candidates = [each for each in iterations_of(every) if all(each in curve.points for curve in every)]

    def ranks(curve: Curve) -> dict[Iteration, int]:
        """How many candidates are better than each."""
        merits = sorted(map(curve.merit, candidates))
        return {each: len(merits) - bisect.bisect_right(merits, curve.merit(each)) for each in candidates}

    task_ranks = [list(map(ranks, curves)) for curves in ranked if curves]

    def mean_rank(iteration: Iteration) -> float:
        return sum(statistics.fmean(ranks[iteration] for ranks in task) for task in task_ranks)

    return min(candidates, key=mean_rank) if len(candidates) > 1 else None


def number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}" if abs(value) < 1e7 else f"{value:.3e}"
