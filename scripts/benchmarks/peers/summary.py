"""Turns measurements into the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.peers import roofline
from benchmarks.peers.entries import Entry, Precision, Role
from benchmarks.peers.measure import Measurements, Trial
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Figures:
    """One engine on one workload."""

    tokens_per_second: float  # The median of `runs`.
    runs: list[float]
    over_best_peer: float | None  # Of its own precision.
    roofline_share: float
    peak_bytes: int
    greedy_agreement: float | None


@dataclass(frozen=True)
class Lead:
    """One entry of ours over one of a peer."""

    ours: str
    theirs: str
    ratio: float


@dataclass(frozen=True)
class WorkloadSummary:
    workload: Workload
    roofline_tokens_per_second: float
    best_peers: dict[Precision, str]
    unquantized_leads: dict[str, Lead]  # By the peer's engine.
    engines: dict[str, Figures]


def best_limits(samples: Sequence[Limits]) -> Limits:
    """The highest of each, so that a slow moment cannot raise anyone's share of the roofline."""
    return Limits(max(each.flops_per_second for each in samples), max(each.bytes_per_second for each in samples))


def reference(entries: Sequence[Entry]) -> str:
    """The engine whose greedy tokens the others are compared with."""
    names = [entry.name for entry in entries]
    return "transformers" if "transformers" in names else names[0]


def agreement(trials: Sequence[Trial], references: Sequence[Trial]) -> float:
    """The share of tokens that come before their sequence's first difference."""
    same = total = 0
    for trial, wanted in zip(trials, references, strict=True):
        for ours, theirs in zip(trial.tokens, wanted.tokens, strict=True):
            same += next((at for at, token in enumerate(ours) if token != theirs[at]), len(ours))
            total += len(ours)
    return same / total


def unquantized_leads(entries: Sequence[Entry], speeds: dict[str, float]) -> dict[str, Lead]:
    """Our fastest unquantized mode over each peer's. Speculation is left out, since the peers run without it."""
    modes = [each for each in entries if each.precision != Precision.INT8 and not each.settings.get("speculation")]
    slowest_first = sorted(modes, key=lambda entry: speeds[entry.name])
    ours = [entry.name for entry in slowest_first if entry.role == Role.OURS]
    if not ours:
        return {}
    theirs = {entry.environment.name: entry.name for entry in slowest_first if entry.role == Role.PEER}
    return {engine: Lead(ours[-1], name, speeds[ours[-1]] / speeds[name]) for engine, name in sorted(theirs.items())}


def summarize(workload: Workload, entries: Sequence[Entry], shape: Shape, measured: Measurements) -> WorkloadSummary:
    trials = {entry.name: measured.trials[entry.name, workload.name] for entry in entries}
    runs = {name: [workload.counted_tokens / trial.seconds for trial in each] for name, each in trials.items()}
    medians = {name: median(speeds) for name, speeds in runs.items()}
    slowest_first = sorted(entries, key=lambda entry: medians[entry.name])
    best_peers = {entry.precision: entry.name for entry in slowest_first if entry.role == Role.PEER}
    rivals = {entry.name: best_peers[entry.precision] for entry in entries if entry.precision in best_peers}
    ceiling = roofline.tokens_per_second(workload, shape, best_limits(measured.limits))
    engines = {
        name: Figures(
            tokens_per_second=speed,
            runs=runs[name],
            over_best_peer=speed / medians[rivals[name]] if name in rivals else None,
            roofline_share=speed / ceiling,
            peak_bytes=max(trial.peak_bytes for trial in trials[name]),
            greedy_agreement=agreement(trials[name], trials[reference(entries)]) if workload.greedy else None,
        )
        for name, speed in medians.items()
    }
    return WorkloadSummary(workload, ceiling, best_peers, unquantized_leads(entries, medians), engines)
