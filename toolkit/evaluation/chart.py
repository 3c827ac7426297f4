"""Where a curve's points, error bars and ticks go in the report's charts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megaroll.evaluation.curves import Curve
from megaroll.evaluation.iterations import Iteration, label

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


@dataclass(frozen=True)
class Chart:
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(curve: Curve, iterations: list[Iteration]) -> Chart:
    """All charts of a report have the same `iterations`, and so the same horizontal axis."""
    steps = [each for each in iterations if isinstance(each, int)]
    first = min(steps, default=0)
    last = max(steps, default=0)
    before = first - max(1, last - first) / min(len(steps) or 1, _MAX_X_TICKS - 1)  # where `release` goes
    low_x = first if len(steps) == len(iterations) or not steps else before

    def x_of(iteration: Iteration) -> float:
        step = iteration if isinstance(iteration, int) else low_x
        share = (step - low_x) / (last - low_x) if last > low_x else 0.5
        return round(LEFT + _INSET + share * (RIGHT - LEFT - 2 * _INSET), 1)

    ends = [point.value + sign * (point.stderr or 0) for point in curve.points.values() for sign in (-1, 1)]
    levels = _round_numbers(max(min(ends), -_LARGEST), min(max(ends), _LARGEST))

    def y_of(value: float) -> float:
        return round(BOTTOM - (value - levels[0]) / (levels[-1] - levels[0]) * (BOTTOM - TOP), 1)

    marks = [
        Mark(
            x_of(iteration),
            y_of(value),
            (y_of(value - stderr), y_of(value + stderr)) if stderr else None,
            curve.is_best(iteration),
            f"{label(iteration)}: {curve.text(iteration)}",
        )
        for iteration, (value, stderr) in curve.points.items()
    ]
    x_ticks: list[tuple[float, str]] = []
    for iteration in iterations:
        if not x_ticks or x_of(iteration) - x_ticks[-1][0] >= (RIGHT - LEFT) / (_MAX_X_TICKS + 1):
            x_ticks.append((x_of(iteration), label(iteration)))
    return Chart(marks, x_ticks, [(y_of(level), f"{level:.6g}") for level in levels])


def _round_numbers(low: float, high: float) -> list[float]:
    """About five evenly spaced round numbers that span `low` to `high`."""
    if high - low <= 1e-5 * abs(high):
        margin = abs(high) / 10 or 1
        low = low - margin * (low != 0)
        high = high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
