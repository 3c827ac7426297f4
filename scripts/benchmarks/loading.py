"""Measures the time and each rank's peak memory in `megaroll.load`, on Linux: one process, TP 2 and PP 2.

    scripts/benchmark loading [SOURCE]

Without a SOURCE it writes a torch_dist checkpoint of 1.1B random bfloat16 parameters (2.2 GB) to a
temporary folder. It fails if a rank's peak, less its imports, passes 1.3 times its share of the weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.peers.worker import memory_bytes
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import open_checkpoint
from megaroll.checkpoints.tokenizers import NullTokenizer
from megaroll.models.architecture import Architecture
from megaroll.models.shapes import tensor_shapes

LIMIT = 1.3
LAYOUTS = {"one process": (1, 1), "TP 2": (2, 1), "PP 2": (1, 2)}
MODEL = Architecture(
    num_layers=22,
    hidden_size=2048,
    ffn_hidden_size=5632,
    num_attention_heads=32,
    num_query_groups=4,
    kv_channels=64,
    vocab_size=32000,
    padded_vocab_size=32000,
    max_positions=2048,
)


def write_checkpoint(run: Path) -> Path:
    shapes, noise = tensor_shapes(MODEL), (0.02 * torch.randn(8 << 20)).bfloat16()

    def read(name: str, rows: slice) -> torch.Tensor:
        shape = torch.Size((rows.stop - rows.start, *shapes[name][1:]))
        return noise[: shape.numel()].view(shape)

    return save_iteration(MODEL, read, run, 1, NullTokenizer(MODEL.vocab_size, MODEL.vocab_size - 1))


def forget_cached_pages(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_rank(source: str, layout: str, results: Path) -> None:
    """Loads twice: from the disk, then from the page cache."""
    from megaroll import load

    tp, pp = LAYOUTS[layout]
    imports, seconds = memory_bytes("VmRSS"), []
    for _ in range(2):
        start = time.perf_counter()
        with load(source, device="cpu", tensor_parallel=tp, pipeline_parallel=pp):
            seconds.append(time.perf_counter() - start)
            if len(seconds) == 1:
                peak = memory_bytes("VmHWM") - imports
    (results / os.environ["RANK"]).write_text(json.dumps([imports, peak, *seconds]))


def measure(source: str | Path) -> bool:
    """Prints a Markdown table, and returns whether every rank kept to the limit."""
    checkpoint, worst = open_checkpoint(source), 0.0
    print("| Layout | Rank | Imports | Share of weights | Peak above imports | Ratio | From disk | From page cache |")
    print("|---" * 8 + "|")
    for layout, (tp, pp) in LAYOUTS.items():
        share = sum(tensor.num_bytes for tensor in checkpoint.tensors.values()) / (tp * pp)
        forget_cached_pages(checkpoint.path)
        with tempfile.TemporaryDirectory() as results:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            ranks = [
                f"--nproc-per-node={tp * pp}",
                "-m",
                __spec__.name,
                str(checkpoint.path),
                "--as-rank",
                layout,
                results,
            ]
            subprocess.run(torchrun + ranks, check=True)
            for rank in range(tp * pp):
                imports, peak, cold, warm = json.loads(Path(results, str(rank)).read_text())
                sizes = " | ".join(f"{size / 1e6:,.0f} MB" for size in (imports, share, peak))
                print(f"| {layout} | {rank} | {sizes} | {peak / share:.2f} | {cold:.1f} s | {warm:.1f} s |", flush=True)
                worst = max(worst, peak / share)
    return worst < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark loading", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return run_rank(arguments.source, arguments.as_rank[0], Path(arguments.as_rank[1]))
    with tempfile.TemporaryDirectory() as run:
        if not measure(arguments.source or write_checkpoint(Path(run))):
            sys.exit(f"A rank's peak passed {LIMIT} times its share of the weights.")


if __name__ == "__main__":
    main()
