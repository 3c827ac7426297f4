"""The difference between two checkpoints' figures, with a 95% interval.

Checkpoints answer the same questions, so most of the noise is common to both. Pairing the samples takes that out.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megaroll.evaluation.tasks import Figure

_Z = 1.959964
_MIN_PAIRS = 5  # below this, the series for Student's t is too short


class PerSample(NamedTuple):
    """A figure is the weighted mean of `values`, or a function of it with this `slope`."""

    values: np.ndarray
    weights: np.ndarray
    slope: float = 1.0


class Point(NamedTuple):
    value: float
    stderr: float | None
    per_sample: PerSample | None = None


class Difference(NamedTuple):
    value: float
    margin: float | None  # half of the interval; None if nothing is known of the noise
    is_paired: bool = False

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin


def difference(point: Point, baseline: Point) -> Difference:
    value = point.value - baseline.value
    ours, theirs = point.per_sample, baseline.per_sample
    if ours is None or theirs is None or not np.array_equal(ours.weights, theirs.weights):
        if point.stderr is None or baseline.stderr is None:
            return Difference(value, None)
        return Difference(value, _Z * math.hypot(point.stderr, baseline.stderr))
    if len(ours.values) < _MIN_PAIRS:
        return Difference(value, None)
    gaps, weights = ours.values - theirs.values, ours.weights
    if np.isin(ours.values, (0, 1)).all() and np.isin(theirs.values, (0, 1)).all():
        # A few answers that all flip have no variance. One more flip each way mends that (Bonett and Price, 2012).
        gaps, weights = np.append(gaps, (1, -1)), np.append(weights, (1, 1))
    freedom = len(gaps) - 1
    residuals = weights * (gaps - np.average(gaps, weights=weights))
    stderr = math.sqrt(float(np.square(residuals).sum()) * len(gaps) / freedom) / float(weights.sum())
    quantile = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return Difference(value, quantile * stderr * (ours.slope + theirs.slope) / 2, is_paired=True)


def per_sample(figures: Sequence[Figure], samples: Iterable[Mapping[str, Any]]) -> list[PerSample | None]:
    """For each figure of a task or a group. None for one that is no mean of its samples, such as BLEU."""
    columns: dict[tuple[str | None, str], list[float]] = {}
    lengths = []
    for sample in samples:
        details = sample["details"]
        scores = details.get("scores") if isinstance(details.get("scores"), dict) else {"loss": details.get("loss")}
        lengths.append(details.get("tokens") if "scores" not in details else 1)
        for metric, score in scores.items():
            if isinstance(score, int | float):
                for task in (sample["task"], None):  # None is a group of all of them
                    columns.setdefault((task, metric), []).append(score)

    def of(figure: Figure) -> PerSample | None:
        values = np.array(columns.get((figure.task, figure.metric)) or columns.get((None, figure.metric), []), float)
        is_loss = figure.metric == "loss" and len(values) == len(lengths) and all(type(each) is int for each in lengths)
        weights = np.array(lengths, float) if is_loss else np.broadcast_to(1.0, len(values))
        if figure.value is None or not weights.sum() > 0:
            return None
        is_mean = math.isclose(np.average(values, weights=weights), figure.value, abs_tol=1e-12)
        return PerSample(values, weights) if is_mean else None

    found = list(map(of, figures))
    if figures and figures[0].metric == "loss" and (loss := found[0]) is not None and (unit := figures[0].stderr):
        found = [
            own or (loss._replace(slope=each.stderr / unit) if each.stderr else None)
            for own, each in zip(found, figures, strict=True)
        ]
    return found
