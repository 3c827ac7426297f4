"""Measures the seconds from a fresh interpreter to the first token, beside the imports that any Megatron program has.

    scripts/benchmark startup [SOURCE] [--runs N]

Each row is a process of its own, and the rows take turns. An untimed first run fills the page cache.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

from benchmarks import models
from benchmarks.peers.table import as_table

DONE = "startup: done"
MEGAROLL = """
from megaroll import SamplingParams, load
engine = load(sys.argv[1], device="cpu")
(result,) = engine.generate([[1, 2, 3]], sampling_params=SamplingParams(max_tokens=1, ignore_eos=True))
assert len(result.generated_tokens) == 1, result.error
"""


class Program(NamedTuple):
    name: str
    code: str
    variables: tuple[tuple[str, str], ...] = ()


PROGRAMS = (
    Program("`import torch`", "import torch"),
    Program("`import megatron.core`, which imports torch", "import megatron.core"),
    Program("That, and transformers' tokenizers", "import megatron.core; from transformers import AutoTokenizer"),
    Program("megaroll's first token", MEGAROLL),
    Program("The same with `TORCHDYNAMO_DISABLE=1`", MEGAROLL, (("TORCHDYNAMO_DISABLE", "1"),)),
)


def seconds(program: Program, source: str) -> float:
    """Until the program's last line. The interpreter's shutdown is left out."""
    code = f"import os, sys\n{program.code}\nprint({DONE!r}, flush=True)\nos._exit(0)"
    environment = os.environ | dict(program.variables)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-P", "-c", code, source], env=environment, capture_output=True, text=True)
    if DONE not in done.stdout:
        sys.exit(f"Error: {program.name} failed.\n{done.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark startup", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?", default=models.DEFAULT)
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    seconds(Program("The first run", MEGAROLL), arguments.source)
    runs = [[seconds(program, arguments.source) for program in PROGRAMS] for _ in range(arguments.runs)]
    rows = [["From a fresh interpreter to", "Seconds: median (range)"]]
    for program, times in zip(PROGRAMS, zip(*runs, strict=True), strict=True):
        rows.append([program.name, f"{median(times):.1f} ({min(times):.1f}-{max(times):.1f})"])
    print(as_table(rows))


if __name__ == "__main__":
    main()
