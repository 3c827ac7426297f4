"""All that one benchmark found. As a dictionary, it is the JSON file."""

from dataclasses import dataclass
from typing import Any

from benchmarks.peers.entries import Entry
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.peers.summary import WorkloadSummary


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = 2
    model: str
    shape: Shape
    processor: str
    threads: int
    runs: int
    seed: int
    interleaved: bool
    limits: Limits
    limit_samples: list[Limits]
    entries: list[Entry]
    skipped: dict[str, str]  # The reason, by entry.
    loads: dict[str, dict[str, Any]]  # Versions, and memory after the imports and while loading, by entry.
    agreement_reference: str
    workloads: list[WorkloadSummary]

    @property
    def title(self) -> str:
        order = "" if self.interleaved else ", not interleaved"
        return f"{self.model} on {self.processor}, threads: {self.threads}, runs: {self.runs}{order}"
