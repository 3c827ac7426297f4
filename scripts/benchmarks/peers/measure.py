"""Times the engines in turn on the same prompts."""

import random
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.peers import machine
from benchmarks.peers.entries import Entry
from benchmarks.peers.exports import export
from benchmarks.peers.process import WorkerProcess
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.workloads import Prompts, Workload


@dataclass(frozen=True)
class Trial:
    """One engine's run of one workload."""

    seconds: float
    peak_bytes: int
    tokens: list[list[int]]
    log_probs: list[list[float]]


@dataclass
class Measurements:
    limits: list[Limits] = field(default_factory=list)
    loads: dict[str, dict[str, Any]] = field(default_factory=dict)  # By entry.
    trials: dict[tuple[str, str], list[Trial]] = field(default_factory=dict)  # By entry and workload.


def prepare(entry: Entry, model: Path, cache: Path) -> dict[str, str]:
    """Installs the entry's engine, and returns the folders of its exports by weight format."""
    entry.environment.python(cache)
    return {name: str(export(model, entry.environment, name, cache)) for name in entry.weight_formats}


def measure(
    entries: Sequence[Entry],
    workloads: Sequence[Workload],
    model: Path,
    *,
    runs: int,
    threads: int,
    seed: int,
    cache: Path,
    interleave: bool,
) -> Measurements:
    """Loads and warms every engine, then interleaves the runs. The limits are measured first, and after each run.

    Without `interleave`, one engine is loaded at a time and does all its runs, and the limits are measured after those.
    """
    rng = random.Random(seed)
    vocab_size = Shape.read(model).vocab_size
    exports = {entry.name: prepare(entry, model, cache) for entry in entries}
    limits_program = machine.compile_limits(cache)
    prompts = [[workload.draw_prompts(rng, vocab_size) for workload in workloads] for _ in range(runs)]
    measured = Measurements()

    def loaded(entry: Entry, stack: ExitStack) -> WorkerProcess:
        print(f"Loading {entry.name}", file=sys.stderr)
        worker = stack.enter_context(_start(entry, threads, cache))
        measured.loads[entry.name] = worker.ask(
            "load",
            model=str(model),
            exports=exports[entry.name],
            threads=threads,
            settings=entry.settings,
            packages=entry.environment.reported_packages,
        )
        for workload in map(Workload.warm_up, workloads):
            run_once(worker, workload, workload.draw_prompts(rng, vocab_size))
        return worker

    def time_run(run: int, workers: list[WorkerProcess]) -> None:
        for workload, drawn in zip(workloads, prompts[run], strict=True):
            for worker in _rotated(workers, run):
                trial = run_once(worker, workload, drawn)
                measured.trials.setdefault((worker.name, workload.name), []).append(trial)
                speed = workload.counted_tokens / trial.seconds
                progress = f"Run {run + 1}/{runs} {workload.name:9} {worker.name:22}"
                print(f"{progress} {speed:8.1f} tokens/s {trial.seconds:6.1f} s", file=sys.stderr)

    measured.limits.append(machine.measure_limits(limits_program, threads))
    for group in [entries] if interleave else [[entry] for entry in entries]:
        with ExitStack() as stack:
            workers = [loaded(entry, stack) for entry in group]
            for run in range(runs):
                time_run(run, workers)
                if interleave or run == runs - 1:
                    measured.limits.append(machine.measure_limits(limits_program, threads))
    return measured


def _start(entry: Entry, threads: int, cache: Path) -> WorkerProcess:
    environment = entry.environment
    variables = entry.variables | {"OMP_NUM_THREADS": str(threads), "RAYON_NUM_THREADS": str(threads)}
    log = cache / "logs" / f"{entry.name}.log"
    return WorkerProcess(entry.name, environment.python(cache), environment.adapter, log, variables)


def _rotated(workers: list[WorkerProcess], run: int) -> list[WorkerProcess]:
    """No engine always goes first."""
    first = run % len(workers)
    return workers[first:] + workers[:first]


def run_once(worker: WorkerProcess, workload: Workload, prompts: Prompts) -> Trial:
    trial = Trial(**worker.ask("run", workload=asdict(workload), prompts=prompts))
    check_counts(worker.name, workload, trial)
    return trial


def check_counts(name: str, workload: Workload, trial: Trial) -> None:
    """An engine that did less work than the others has no figure."""
    asked = {"tokens": trial.tokens} | ({} if workload.greedy else {"log-probabilities": trial.log_probs})
    for what, rows in asked.items():
        if [len(row) for row in rows] != [workload.new_tokens] * workload.num_sequences:
            raise BenchmarkError(
                f"{name} gave {sum(map(len, rows))} {what} in {len(rows)} sequences on {workload.name}, "
                f"not {workload.new_tokens} in each of {workload.num_sequences}."
            )
