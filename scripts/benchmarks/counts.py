"""Counts what the CUDA path would do on an H100, with no GPU, and fails if a count passes its budget.

    scripts/benchmark counts

It runs steps of Llama 3 8B's and Qwen3-30B-A3B's shapes on meta tensors, as one rank of torch's fake process group,
and compiles their kernels for sm_90. A count is not a time.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # lets collectives take meta tensors
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.compiler import compiling_for
from megaroll.base.options import Layout
from megaroll.base.rounding import cdiv
from megaroll.models import weights
from megaroll.models.architecture import Architecture, Experts
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.groups import new_groups
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import tensor_shapes
from megaroll.models.stages.batch import Batch
from megaroll.models.stages.cuda import CudaStage
from megaroll.models.stages.cuda_graphs import GRAPH_TOKENS
from megaroll.models.stages.stage import StageOptions
from megaroll.ops.cuda import work_lists

META = torch.device("meta")
CAPABILITY = 90
BLOCK_SIZE = 16
CONTEXT = 1024  # of a sequence that decodes
PREFILL = 8192  # tokens of one sequence; any other number in a case is of sequences that decode
_SHARED: dict[str, Any] = {"num_layers": 1, "num_attention_heads": 32, "kv_channels": 128, "max_positions": PREFILL}
MODELS = {
    "Llama 3 8B": Architecture(
        hidden_size=4096,
        ffn_hidden_size=14336,
        num_query_groups=8,
        vocab_size=128256,
        padded_vocab_size=128256,
        **_SHARED,
    ),
    "Qwen3-30B-A3B": Architecture(
        hidden_size=2048,
        ffn_hidden_size=6144,
        num_query_groups=4,
        vocab_size=151936,
        padded_vocab_size=151936,
        qk_layernorm=True,
        experts=Experts(num_experts=128, topk=8, ffn_hidden_size=768, layers=()),
        **_SHARED,
    ),
}


class Counts(NamedTuple):
    """Of one layer."""

    launches: int  # Triton's kernels and torch's
    waits: int  # of the host for the device
    collectives: int
    traffic: float  # the bytes that a rank sends, over those of a layer's two bfloat16 ring all-reduces


class Case(NamedTuple):
    model: str
    layout: Layout
    budgets: dict[int, Counts]  # by the step's tokens


# The aim is 12 launches and, with TP, two collectives and a traffic of 2. A budget above that records a miss.
CASES = [
    Case("Llama 3 8B", Layout(), dict.fromkeys([1, 64, 256, PREFILL], Counts(9, 0, 0, 0))),
    Case("Llama 3 8B", Layout(tensor_parallel=2), {1: Counts(11, 0, 2, 2), PREFILL: Counts(9, 0, 4, 1.5)}),
    Case(
        "Llama 3 8B",
        Layout(tensor_parallel=8),
        {1: Counts(9, 0, 2, 8), 64: Counts(9, 0, 4, 1.5), PREFILL: Counts(9, 0, 4, 1.5)},
    ),
    Case("Qwen3-30B-A3B", Layout(), dict.fromkeys([1, 64, 256, PREFILL], Counts(12, 0, 0, 0))),
    Case("Qwen3-30B-A3B", Layout(tensor_parallel=4), {1: Counts(13, 0, 2, 18), PREFILL: Counts(12, 0, 4, 5)}),
    Case("Qwen3-30B-A3B", Layout(expert_parallel=8), dict.fromkeys([1, 64, GRAPH_TOKENS], Counts(12, 0, 2, 18))),
]


class Load(NamedTuple):
    """Sequences that decode, as (number of prompts, samples of each, tokens of the prompt, tokens after it)."""

    name: str
    prompts: list[tuple[int, int, int, int]]
    most_imbalance: float  # the positions of the busiest program, over the mean
    most_reads: float  # the positions read, over those that the cache holds


LOADS = [
    Load("256 x 1k", [(256, 1, 1000, 0)], 1.1, 1),
    Load("255 x 1k, 1 x 32k", [(255, 1, 1000, 0), (1, 1, 32000, 0)], 1.1, 1),
    Load("1 x 32k", [(1, 1, 32000, 0)], 1.35, 1),
    Load("32 x 8 samples, 4k + 200", [(32, 8, 4096, 200)], 1.1, 1),
    Load("32 x 8 samples, 1,000 + 200", [(32, 8, 1000, 200)], 1.1, 1.65),
]


class Tally(TorchDispatchMode):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks
        self.counts = Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        to_host = str((kwargs or {}).get("device")) == "cpu" or (name == "copy_" and not args[0].is_meta)
        if op.namespace == "c10d":
            others = self.ranks - 1
            factors = {"allgather": others, "alltoall": others / self.ranks, "allreduce": 2 * others / self.ranks}
            (factor,) = (factor for kind, factor in factors.items() if kind in name)
            self.counts.update(collectives=1, bytes=round(factor * tensors[-1].nbytes))
        elif any(tensor.is_meta for tensor in tensors):
            if name == "_local_scalar_dense" or to_host:  # a meta tensor has no values, so any will do
                self.counts["waits"] += 1
                return torch.zeros(tensors[-1].shape, dtype=tensors[-1].dtype) if to_host else 0
            self.counts["launches"] += not (op.is_view or "empty" in name or name == "_unsafe_view")
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def stage_of(architecture: Architecture, layout: Layout, num_layers: int) -> Iterator[CudaStage]:
    experts = architecture.experts and replace(architecture.experts, layers=tuple(range(num_layers)))
    architecture = replace(architecture, num_layers=num_layers, experts=experts)
    shapes = tensor_shapes(architecture)

    def read(name: str, rows: slice, columns: slice) -> torch.Tensor:
        return torch.empty(shapes[name], dtype=torch.bfloat16, device=META)[(rows, columns)[: len(shapes[name])]]

    ranks = Ranks()  # before there is a world, so that it looks for no other process
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.num_ranks)
    try:
        config = transformer_config(architecture, layout, torch.bfloat16)
        model = LanguageModel(architecture, config, new_groups(layout, "fake")[0], ranks, META)
        weights.load(model, read, torch.bfloat16)
        yield CudaStage(model, StageOptions(GRAPH_TOKENS * CONTEXT // BLOCK_SIZE, BLOCK_SIZE, max_length=PREFILL))
    finally:
        dist.destroy_process_group()


def batch_of(tokens: int) -> Batch:
    blocks = CONTEXT // BLOCK_SIZE
    is_prefill = tokens == PREFILL
    positions = array("i", range(tokens) if is_prefill else [CONTEXT - 1] * tokens)
    return Batch(
        tokens=array("i", [0] * tokens),
        position_ids=positions,
        positions=positions,
        table_starts=array("i", [0] * tokens if is_prefill else range(0, tokens * blocks, blocks)),
        tables=array("i", range(tokens // BLOCK_SIZE if is_prefill else tokens * blocks)),
        outputs=array("i", [tokens - 1] if is_prefill else range(tokens)),
    )


def tally_step(stage: CudaStage, tokens: int, ranks: int) -> Counter[str]:
    run = triton.JITFunction.run
    with Tally(ranks) as tally, torch.no_grad():

        def counted(*args: Any, **settings: Any) -> Any:
            tally.counts["launches"] += 1
            return run(*args, **settings)

        with mock.patch.object(triton.JITFunction, "run", counted):
            stage.forward(batch_of(tokens), None)
    return tally.counts


def count_layer(case: Case) -> dict[int, Counts]:
    """What a second layer adds to each of the case's steps."""
    architecture, ranks = MODELS[case.model], case.layout.num_ranks
    totals = []
    for num_layers in (1, 2):
        with stage_of(architecture, case.layout, num_layers) as stage:
            totals.append([tally_step(stage, tokens, ranks) for tokens in case.budgets])
    found = {}
    for tokens, one, two in zip(case.budgets, *totals, strict=True):
        added = two - one
        all_reduces = 2 * 2 * (ranks - 1) / ranks * tokens * architecture.hidden_size * torch.bfloat16.itemsize
        traffic = added["bytes"] / all_reduces if ranks > 1 else 0
        found[tokens] = Counts(added["launches"], two["waits"], added["collectives"], round(traffic, 2))
    return found


def measure_load(load: Load) -> tuple[float, float]:
    """The imbalance and the reads of Llama 3 8B's attention, in a graph."""
    positions: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    held = 0
    for num_prompts, samples, prompt, later in load.prompts:
        shared, blocks = prompt // BLOCK_SIZE, cdiv(prompt + later, BLOCK_SIZE)
        for _ in range(num_prompts):
            first = len(tables)
            held += shared * BLOCK_SIZE + samples * (prompt + later - shared * BLOCK_SIZE)
            for _ in range(samples):
                positions.append(prompt + later - 1)
                table_starts.append(len(tables))
                tables += [*range(first, first + shared), *range(len(tables) + shared, len(tables) + blocks)]
    step = work_lists.Step(np.array(positions), np.array(table_starts), np.array(tables), BLOCK_SIZE)
    shape = work_lists.Shape(8, 4, 128, None, torch.bfloat16)
    work = work_lists.GraphWorkLists([shape], GRAPH_TOKENS, META).for_graph(len(positions))[shape]
    items = work_lists.plan(shape, step, work.rows, work.programs, work.records).items
    lengths = np.repeat(items[:, 3] - items[:, 2], shape.programs_per_item(work.rows))
    turns, places = np.divmod(np.arange(len(lengths)), work.programs)
    busy = np.bincount(np.where(turns % 2, work.programs - 1 - places, places), lengths, work.programs)
    return busy.max() / busy.mean(), lengths.sum() / shape.groups / held


class Resources(NamedTuple):
    kernel: str
    tile: str  # its tensor-core instructions
    warps: int
    registers: int
    spilled_bytes: int
    shared_kib: float
    serialized: bool  # whether it waits for each tensor-core instruction before it starts the next


def resources_of(kernel: Any) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", dump)[0])
    products = re.findall(r"HGMMA\.(\d+x\d+)(.*)", dump)
    serialized = len(products) > 1 and all("gsb0" in rest for _, rest in products)
    tile = " ".join(sorted({shape for shape, _ in products}))
    shared_kib = round(kernel.metadata.shared / 1024, 1)
    return Resources(kernel.name, tile, kernel.metadata.num_warps, registers, stack, shared_kib, serialized)


def show(header: Sequence[str], rows: Iterable[tuple[Sequence[object], bool]]) -> int:
    """Print a table of rows and whether each is over its budget. Returns how many are."""
    cells = [[*header, ""], *([*map(str, row), "OVER BUDGET" if is_over else ""] for row, is_over in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), "", sep="\n", flush=True)
    return sum(bool(row[-1]) for row in cells)


def layer_rows(case: Case) -> Iterator[tuple[Sequence[object], bool]]:
    layout = f"TP {case.layout.tensor_parallel}, EP {case.layout.expert_parallel}"
    for tokens, counts in count_layer(case).items():
        pairs = list(zip(counts, case.budgets[tokens], strict=True))
        cells = (f"{count:g} ({budget:g})" for count, budget in pairs)
        yield (case.model, layout, tokens, *cells), any(count > budget for count, budget in pairs)


def load_row(load: Load) -> tuple[Sequence[object], bool]:
    imbalance, reads = measure_load(load)
    cells = load.name, f"{imbalance:.2f} ({load.most_imbalance:g})", f"{reads:.2f} ({load.most_reads:g})"
    return cells, imbalance > load.most_imbalance or reads > load.most_reads


def run(cases: Sequence[Case], compiles: bool) -> int:
    """Returns the number of rows that are over their budget."""
    rows: list[tuple[Sequence[object], bool]] = []
    kernels = {}
    for case in cases:
        with compiling_for(CAPABILITY, compile=compiles and case.layout.num_ranks == 1) as compiled:
            rows += layer_rows(case)
        kernels |= compiled
    print("A layer, with budgets in parentheses. Traffic is in units of its two bfloat16 all-reduces.")
    failures = show(("model", "layout", "tokens", *Counts._fields), rows)
    print("Attention's work lists, for sequences that decode.")
    with compiling_for(CAPABILITY, compile=False):
        failures += show(("sequences", "busiest program / mean", "KV read / held"), map(load_row, LOADS))
    if kernels:
        print(f"Kernels, by Triton {triton.__version__}. None may spill, be serialized, or pass the shared memory.")
        found = sorted(set(map(resources_of, kernels.values())))
        failures += show(Resources._fields, ((each, each.spilled_bytes > 0 or each.serialized) for each in found))
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark counts", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out the kernels, which take a minute or two")
    if num_over := run(CASES, not parser.parse_args().no_compile):
        raise SystemExit(f"Error: {num_over} of the rows above are over their budgets.")
