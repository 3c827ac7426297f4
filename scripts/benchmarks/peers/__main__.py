"""Text generation on a CPU: megaroll beside OpenVINO GenAI, llama.cpp and transformers.

Each engine is a long-lived process in its own environment, and is stopped while another is timed. A run draws
fresh random token ids for each workload and gives them to every engine in turn. The time covers prefill,
sampling and detokenizing, but not loading. The figures are medians over the runs.
"""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import models
from benchmarks.errors import BenchmarkError
from benchmarks.peers import arguments, chart, gpu, machine, summary, table
from benchmarks.peers.entries import ENTRIES, Entry, Precision
from benchmarks.peers.measure import measure, prepare
from benchmarks.peers.report import Report
from benchmarks.peers.roofline import Shape
from benchmarks.workloads import LONG, SMALL, STANDARD

LARGE_MODEL_WEIGHTS = 900_000_000  # A model of 1B parameters, less an untied embedding table.
RESIDENT_BYTES_PER_WEIGHT = 6  # For an average engine. Most take 2 to 4, and OpenVINO 10 on experts in float32.


def choose_entries(args: argparse.Namespace, cpu_features: set[str]) -> tuple[list[Entry], dict[str, str]]:
    """The entries to time, and why the other chosen ones are skipped."""
    chosen = [entry for entry in ENTRIES if entry.name in args.engines]
    if args.reduced_precision:
        engines = [entry.environment for entry in chosen]
        reduced = [entry for entry in ENTRIES if entry.precision != Precision.FLOAT32]
        chosen += [entry for entry in reduced if entry.environment in engines and entry not in chosen]
    skipped = {entry.name: reason for entry in chosen if (reason := entry.reason_to_skip(cpu_features))}
    if len(skipped) == len(chosen):
        raise BenchmarkError(f"Nothing to time: {skipped[chosen[0].name]}. Choose other --engines.")
    return [entry for entry in chosen if entry.name not in skipped], skipped


def benchmark(args: argparse.Namespace, entries: list[Entry], skipped: dict[str, str], model: Path) -> Report:
    shape = Shape.read(model)
    weights = shape.layer_weights + shape.output_weights
    all_fit = len(entries) * weights * RESIDENT_BYTES_PER_WEIGHT < machine.available_memory_bytes()
    interleave = all_fit if args.interleave is None else args.interleave
    small = weights >= LARGE_MODEL_WEIGHTS if args.small is None else args.small
    sized = SMALL if small else STANDARD + LONG
    workloads = [workload for workload in sized if workload.name in args.workloads]
    measured = measure(
        entries,
        workloads,
        model,
        runs=args.runs,
        threads=args.threads,
        seed=args.seed,
        cache=args.cache,
        interleave=interleave,
    )
    return Report(
        model=args.model,
        shape=shape,
        processor=machine.processor(),
        threads=args.threads,
        runs=args.runs,
        seed=args.seed,
        interleaved=interleave,
        limits=summary.best_limits(measured.limits),
        limit_samples=measured.limits,
        entries=entries,
        skipped=skipped,
        loads=measured.loads,
        agreement_reference=summary.reference(entries),
        workloads=[summary.summarize(workload, entries, shape, measured) for workload in workloads],
    )


def save(report: Report, folder: Path) -> None:
    texts = {"md": table.markdown(report), "json": json.dumps(asdict(report), indent=1), "svg": chart.svg(report)}
    for suffix, text in texts.items():
        partial = folder / f"results.{suffix}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(folder / f"results.{suffix}")


def main(args: argparse.Namespace) -> None:
    if sys.platform != "linux":
        raise BenchmarkError("The benchmark reads /proc, so it runs only on Linux.")
    args.cache = args.cache.resolve()
    args.cache.mkdir(parents=True, exist_ok=True)
    if args.device == "cuda":
        return gpu.main(args)
    entries, skipped = choose_entries(args, machine.features())
    model = models.find(args.model, args.cache)
    if args.prepare:
        for entry in entries:
            prepare(entry, model, args.cache)
        return
    output = args.output or args.cache / "results" / time.strftime("%Y%m%d-%H%M%S")
    output.mkdir(parents=True, exist_ok=True)
    report = benchmark(args, entries, skipped, model)
    print(table.markdown(report))
    save(report, output)
    print(f"Wrote results.md, results.json and results.svg to {output}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main(arguments.parse())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
