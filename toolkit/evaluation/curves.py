"""Each metric over the checkpoints of one run or of several, and the best checkpoint."""

import bisect
import functools
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megaroll.evaluation import paired
from megaroll.evaluation.iterations import Iteration, label, order
from megaroll.evaluation.paired import Difference, PerSample, Point
from megaroll.evaluation.store import Record, Results


class Checkpoint(NamedTuple):
    iteration: Iteration
    run: str = ""  # its name, where runs are compared

    def __str__(self) -> str:
        return self.run if self.run and self.iteration is None else f"{self.run} {label(self.iteration)}".lstrip()


@dataclass
class Curve:
    task: str
    metric: str
    higher_is_better: bool | None
    group: str | None
    points: dict[Checkpoint, Point] = field(default_factory=dict)  # run by run, oldest first

    def merit(self, checkpoint: Checkpoint) -> float:
        return self.points[checkpoint].value * (1 if self.higher_is_better else -1)

    def difference(self, checkpoint: Checkpoint, baseline: Checkpoint | None) -> Difference | None:
        if baseline is None or checkpoint == baseline or not {checkpoint, baseline} <= self.points.keys():
            return None
        return paired.difference(self.points[checkpoint], self.points[baseline])

    def beats(self, checkpoint: Checkpoint, other: Checkpoint) -> bool:
        """Whether it is better by more than the noise."""
        gap = self.difference(checkpoint, other)
        is_clear = gap is not None and gap.is_clear and self.higher_is_better is not None
        return is_clear and self.merit(checkpoint) > self.merit(other)

    def is_best(self, checkpoint: Checkpoint) -> bool:
        return checkpoint == self._best

    @functools.cached_property
    def _best(self) -> Checkpoint | None:
        """The one that beats all others. All points have been added before anyone asks."""
        if len(self.points) < 2:
            return None
        leader = max(self.points, key=self.merit)
        return leader if all(self.beats(leader, other) for other in self.points if other != leader) else None

    def text(self, checkpoint: Checkpoint) -> str:
        if (point := self.points.get(checkpoint)) is None:
            return "-"
        return number(point.value) + ("" if point.stderr is None else f" ± {number(point.stderr)}")


class Curves:
    """Reads each file of samples once, however often it is asked."""

    def __init__(self, *runs: Results) -> None:
        self.runs = runs
        self._read: dict[tuple[str, Iteration, str, str], list[PerSample | None]] = {}

    def by_task(self) -> dict[str, list[Curve]]:
        tasks: dict[str, dict[str, Curve]] = {}
        for run, record in records_of(self.runs):
            for figure, values in zip(record.figures, self._per_sample(run, record), strict=True):
                new = Curve(figure.task, figure.metric, figure.higher_is_better, figure.group)
                curve = tasks.setdefault(figure.task, {}).setdefault(figure.metric, new)
                if figure.value is not None:
                    curve.points[Checkpoint(record.iteration, run.name)] = Point(figure.value, figure.stderr, values)
        return {task: list(curves.values()) for task, curves in tasks.items()}

    def checkpoints(self) -> list[Checkpoint]:
        return list({Checkpoint(each.iteration, run.name): None for run, each in records_of(self.runs)})

    def baselines(self) -> dict[Checkpoint, Checkpoint]:
        """In one run, its first checkpoint. Among several, the first run's at the same iteration, or else its last."""
        checkpoints = self.checkpoints()
        if len(self.runs) == 1:
            return dict.fromkeys(checkpoints[1:], *checkpoints[:1])
        first = {each.iteration: each for each in checkpoints if each.run == self.runs[0].name}
        last = first[max(first, key=order)]
        return {each: first.get(each.iteration, last) for each in checkpoints if each.run != last.run}

    def _per_sample(self, run: Results, record: Record) -> list[PerSample | None]:
        if (key := (run.name, record.iteration, record.name, record.stamp)) not in self._read:
            self._read[key] = paired.per_sample(record.figures, run.samples(record))
        return self._read[key]


class Verdict(NamedTuple):
    leader: Checkpoint  # by its mean rank
    rivals: Sequence[Checkpoint]  # that it does not clearly beat

    def __str__(self) -> str:
        if not self.rivals:
            return f"Best checkpoint: {self.leader}."
        more = f" and {len(self.rivals) - 5} more" if len(self.rivals) > 5 else ""
        rivals = ", ".join(map(str, self.rivals[:5])) + more
        return (
            f"No checkpoint is clearly the best: {self.leader} has the best mean rank, but no clear lead over {rivals}."
        )


def verdict(tasks: dict[str, list[Curve]]) -> Verdict | None:
    """Among the checkpoints that have every figure, if there are two. All tasks have equal weight.

    A lead is clear if it is so on some task's first metric, and the rival's is on none.
    """
    ranked = [
        [curve for curve in curves if curve.group is None and curve.higher_is_better is not None and curve.points]
        for curves in tasks.values()
    ]
    every = [curve for curves in ranked for curve in curves]
    candidates = [each for each in checkpoints_of(every) if all(each in curve.points for curve in every)]
    if len(candidates) < 2:
        return None

    def ranks(curve: Curve) -> dict[Checkpoint, int]:
        """How many candidates are better than each."""
        merits = sorted(map(curve.merit, candidates))
        return {each: len(merits) - bisect.bisect_right(merits, curve.merit(each)) for each in candidates}

    task_ranks = [list(map(ranks, curves)) for curves in ranked if curves]
    leader = min(candidates, key=lambda each: sum(statistics.fmean(of[each] for of in task) for task in task_ranks))
    main = [curves[0] for curves in ranked if curves]

    def is_beaten(other: Checkpoint) -> bool:
        return any(curve.beats(leader, other) for curve in main) and not any(each.beats(other, leader) for each in main)

    return Verdict(leader, [each for each in candidates if each != leader and not is_beaten(each)])


def records_of(runs: Iterable[Results]) -> list[tuple[Results, Record]]:
    return [(run, record) for run in runs for record in run.ordered()]


def checkpoints_of(curves: Iterable[Curve]) -> list[Checkpoint]:
    return in_order({checkpoint: None for curve in curves for checkpoint in curve.points})


def in_order(checkpoints: Collection[Checkpoint]) -> list[Checkpoint]:
    runs = list({each.run: None for each in checkpoints})
    return sorted(checkpoints, key=lambda each: (runs.index(each.run), order(each.iteration)))


def number(value: float) -> str:
    return f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}" if abs(value) < 1e7 else f"{value:.3e}"


def difference_text(gap: Difference) -> str:
    def signed(value: float) -> str:
        return ("+" if value >= 0 else "-") + (f"{abs(value):.1e}" if 0 < abs(value) < 1e-4 else number(abs(value)))

    if gap.margin is None:
        return signed(gap.value)
    interval = f"[{signed(gap.value - gap.margin)}, {signed(gap.value + gap.margin)}]"
    return f"{signed(gap.value)} {interval}{'' if gap.is_paired else ' unpaired'}"
