"""Where a curve's points, error bars and ticks go in the report's charts."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from megaroll.evaluation.curves import Checkpoint, Curve
from megaroll.evaluation.iterations import Iteration, label, order

WIDTH = 480
HEIGHT = 250
LEFT, RIGHT, TOP, BOTTOM = 58, 462, 12, 208  # of the plotted area
_INSET = 12
_MAX_X_TICKS = 7
_LARGEST = 1e307  # so that an axis's length is finite


class Mark(NamedTuple):
    x: float
    y: float
    bar: tuple[float, float] | None
    is_best: bool
    title: str


class Line(NamedTuple):
    name: str  # empty if the chart needs no legend
    marks: list[Mark]
    level: float | None  # of a run that is a single model, which is drawn across the chart


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def grouped(curves: Iterable[Curve]) -> list[tuple[str, list[Curve]]]:
    """Each chart's metric and curves. A task's pass@k share one."""
    charts: dict[tuple[str, str], list[Curve]] = {}
    for curve in curves:
        if curve.points:
            metric = "pass@k" if curve.metric.startswith("pass@") else curve.metric
            charts.setdefault((curve.task, metric), []).append(curve)
    return [(metric, each) for (_, metric), each in charts.items()]


def lay_out(curves: list[Curve], checkpoints: list[Checkpoint]) -> Chart:
    """All charts of a report have the same `checkpoints`, and so the same horizontal axis."""
    iterations = sorted({each.iteration for each in checkpoints}, key=order)
    iterations = [each for each in iterations if each is not None] or iterations
    steps = [each for each in iterations if isinstance(each, int)]
    first = min(steps, default=0)
    last = max(steps, default=0)
    before = first - max(1, last - first) / min(len(steps) or 1, _MAX_X_TICKS - 1)  # where `release` goes
    low_x = first if len(steps) == len(iterations) or not steps else before

    def x_of(iteration: Iteration) -> float:
        step = iteration if isinstance(iteration, int) else low_x
        share = (step - low_x) / (last - low_x) if last > low_x else 0.5
        return round(LEFT + _INSET + share * (RIGHT - LEFT - 2 * _INSET), 1)

    points = [point for curve in curves for point in curve.points.values()]
    ends = [point.value + sign * (point.stderr or 0) for point in points for sign in (-1, 1)]
    is_share = curves[0].higher_is_better is not False and all(0 <= point.value <= 1 for point in points)
    if is_share:
        levels = _round_numbers(min(max(0.0, min(ends)), 0.9), 1)
    else:
        levels = _round_numbers(max(min(ends), -_LARGEST), min(max(ends), _LARGEST))

    def y_of(value: float) -> float:
        value = min(max(value, levels[0]), levels[-1])
        return round(BOTTOM - (value - levels[0]) / (levels[-1] - levels[0]) * (BOTTOM - TOP), 1)

    def mark(curve: Curve, checkpoint: Checkpoint) -> Mark:
        value, stderr, _ = curve.points[checkpoint]
        bar = (y_of(value - stderr), y_of(value + stderr)) if stderr else None
        title = f"{checkpoint}: {curve.text(checkpoint)}"
        return Mark(x_of(checkpoint.iteration), y_of(value), bar, curve.is_best(checkpoint), title)

    lines = []
    for curve in curves:
        for run, own in itertools.groupby(curve.points, lambda each: each.run):
            marks = [mark(curve, each) for each in own]
            name = f"{run} {curve.metric if len(curves) > 1 else ''}".strip()
            lines.append(Line(name, marks, marks[0].y if run and len(marks) == 1 else None))
    x_ticks: list[tuple[float, str]] = []
    for iteration in iterations:
        if not x_ticks or x_of(iteration) - x_ticks[-1][0] >= (RIGHT - LEFT) / (_MAX_X_TICKS + 1):
            x_ticks.append((x_of(iteration), label(iteration)))
    return Chart(lines, x_ticks, [(y_of(level), f"{level:.6g}") for level in levels])


def _round_numbers(low: float, high: float) -> list[float]:
    """About five evenly spaced round numbers that span `low` to `high`."""
    if high - low <= 1e-5 * abs(high):
        margin = abs(high) / 10 or 1
        low = low - margin * (low != 0)
        high = high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
