"""The command line."""

import argparse
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import models
from benchmarks.peers import gpu, gpu_models
from benchmarks.peers.entries import ENTRIES, Precision
from benchmarks.peers.roofline import SHAPES
from benchmarks.workloads import LONG, STANDARD


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    devices = argparse.ArgumentParser(prog="scripts/benchmark", add_help=False)
    devices.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda has its own --help (cpu)")
    on_gpu = devices.parse_known_args(argv)[0].device == "cuda"
    engines = list(gpu.CONTENDERS) if on_gpu else [entry.name for entry in ENTRIES]
    workloads = [workload.name for workload in (gpu.WORKLOADS if on_gpu else STANDARD)]
    all_workloads = workloads if on_gpu else workloads + [workload.name for workload in LONG]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megaroll" / "benchmark"

    parser = argparse.ArgumentParser(
        prog="scripts/benchmark",
        description="Times megaroll beside other engines, on Linux. Keep the machine idle meanwhile.",
        parents=[devices],
    )
    add = parser.add_argument
    if on_gpu:
        add(
            "--model",
            default=",".join(gpu_models.SHAPES),
            metavar="A,B",
            help="these, or Llamas' folders (%(default)s)",
        )
        add(
            "--engines",
            type=_names_from(engines),
            default=engines,
            metavar="A,B",
            help=f"from {', '.join(engines)} (all)",
        )
    else:
        add(
            "--model",
            default=models.DEFAULT,
            help=f"a folder or hub name of a {', '.join(SHAPES)} model, or {', '.join(models.RANDOM)} (%(default)s)",
        )
        add(
            "--engines",
            type=_names_from(engines),
            default=[entry.name for entry in ENTRIES if entry.precision == Precision.FLOAT32],
            metavar="A,B",
            help=f"from {', '.join(engines)} (all that compute in float32)",
        )
        add("--reduced-precision", action="store_true", help="add the bfloat16 and 8-bit modes of the chosen engines")
        add("--small", action=argparse.BooleanOptionalAction, help="use smaller workloads (from 1B parameters on)")
        add(
            "--interleave",
            action=argparse.BooleanOptionalAction,
            help="keep all engines loaded, and let them take turns (if they are likely to fit in memory)",
        )
        add("--threads", type=_positive, default=2, help="threads of each engine (%(default)s)")
    add(
        "--workloads",
        type=_names_from(all_workloads),
        default=workloads,
        metavar="A,B",
        help=f"from {', '.join(all_workloads)} ({','.join(workloads)})",
    )
    add("--runs", type=_positive, default=3, help="timed runs of each workload on each engine (%(default)s)")
    add("--seed", type=int, default=secrets.randbits(32), help="of the prompts' token ids (a fresh one)")
    add("--output", type=Path, help="folder for results.md, results.json and results.svg (a new one in the cache)")
    add("--cache", type=Path, default=cache, help="folder for the peers, their exports and logs (%(default)s)")
    add("--prepare", action="store_true", help="install the peers and export the model, and time nothing")
    return parser.parse_args(argv)


def _names_from(known: list[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = [name.strip().lower() for name in text.split(",")]
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return chosen

    return names


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
