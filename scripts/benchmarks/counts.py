"""Counts what the CUDA path would do on an H100, with no GPU, and fails if a count passes its budget.

    scripts/benchmark counts

It runs steps of Llama 3 8B's and Qwen3-30B-A3B's shapes on meta tensors, as one rank of torch's fake process group,
and compiles their kernels for sm_90. A count is not a time.

A count's budget is its target. Where the design cannot meet one, the miss is listed here with its figure and cause, and
printed. The command fails if that figure is passed, and also if the miss is gone and still listed.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
from megaroll.controllers import sampling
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
from megaroll.ops.sampler_types import LOGITS_EDIT, NO_EDIT, LogitsEdits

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


class Miss(NamedTuple):
    """A count that is known to pass its target."""

    count: str
    figure: float
    cause: str


class Case(NamedTuple):
    model: str
    layout: Layout
    steps: dict[int, list[Miss]]  # by the step's tokens on each replica

    @property
    def targets(self) -> Counts:
        """A layer has two sums over TP ranks, each to take one collective and twice an all-reduce's bytes.

        With EP, it is to send no more than Megatron's all-to-all dispatcher: each token to its experts, and back.
        """
        experts = MODELS[self.model].experts
        is_spread = experts is not None and self.layout.expert_parallel > 1
        return Counts(12, 0, 2, experts.topk / 2 if experts and is_spread else 2)


def all_parts(traffic: float) -> Miss:
    return Miss("traffic", traffic, "in one collective, an ordered sum needs every rank's float32 part")


TWO_STEPS = Miss("collectives", 4, "a large sum takes two, to send fewer bytes")
EACH_OUTPUT = "each of a token's 8 expert outputs is summed over the ranks"
SPLIT_K = Miss("launches", 13, "split-K parts are added before they are sent")
CASES = [
    Case("Llama 3 8B", Layout(), {1: [], 64: [], 256: [], PREFILL: []}),
    Case("Llama 3 8B", Layout(tensor_parallel=2), {1: [], 64: [], GRAPH_TOKENS: [], PREFILL: [TWO_STEPS]}),
    Case("Llama 3 8B", Layout(tensor_parallel=4), {1: [all_parts(4)], 256: [TWO_STEPS], PREFILL: [TWO_STEPS]}),
    Case("Llama 3 8B", Layout(tensor_parallel=8), {1: [all_parts(8)], 64: [TWO_STEPS], PREFILL: [TWO_STEPS]}),
    Case("Qwen3-30B-A3B", Layout(), {1: [], 64: [], 256: [], PREFILL: []}),
    Case(
        "Qwen3-30B-A3B",
        Layout(tensor_parallel=4),
        {1: [SPLIT_K, Miss("traffic", 18, EACH_OUTPUT)], PREFILL: [TWO_STEPS, Miss("traffic", 5, EACH_OUTPUT)]},
    ),
    Case("Qwen3-30B-A3B", Layout(expert_parallel=8), {1: [], 64: [], GRAPH_TOKENS: [], PREFILL: []}),
]


class Sampling(NamedTuple):
    """Of Llama 3 8B at TP 8."""

    name: str
    rows: int
    fields: dict[str, Any]
    has_penalty: bool = False
    misses: Sequence[Miss] = ()


SAMPLING_TARGETS = {"waits": 0, "traffic": 1}  # a rank sends its shard of the logits no more than once
SAMPLINGS = [
    Sampling("plain", 256, {}),
    Sampling("top-p, top-k, top_logprobs", 256, {"top_p": 0.9, "top_k": 20, "num_top": 5}),
    Sampling("penalties", 256, {}, has_penalty=True),
    Sampling(
        "plain", 1, {}, misses=[Miss("traffic", 7, "for a few rows, one gather is quicker than three small ones")]
    ),
]


class Load(NamedTuple):
    """Sequences that decode, as (number of prompts, samples of each, tokens of the prompt, tokens after it)."""

    name: str
    prompts: list[tuple[int, int, int, int]]
    misses: Sequence[Miss] = ()


# The positions of the busiest program over the mean, and the positions read over those that the cache holds.
LOAD_TARGETS = {"imbalance": 1.1, "reads": 1}
LOADS = [
    Load("256 x 1k", [(256, 1, 1000, 0)]),
    Load("255 x 1k, 1 x 32k", [(255, 1, 1000, 0), (1, 1, 32000, 0)]),
    Load("1 x 32k", [(1, 1, 32000, 0)], [Miss("imbalance", 1.35, "its splits are too few to share evenly")]),
    Load("32 x 8 samples, 4k + 200", [(32, 8, 4096, 200)]),
    Load(
        "32 x 8 samples, 1,000 + 200",
        [(32, 8, 1000, 200)],
        [Miss("reads", 1.6, "each sample reads the split in which its prompt ends")],
    ),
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
        # A copy to the device waits for the kernels before it, unless it is told not to.
        is_upload = name in ("copy_", "_to_copy") and not tensors[-1].is_meta and tensors[-1].ndim > 0
        is_upload &= any(tensor.is_meta for tensor in tensors) or str((kwargs or {}).get("device")) == "meta"
        if is_upload and not (args[2:] == (True,) or (kwargs or {}).get("non_blocking")):
            self.counts["waits"] += 1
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
    if layout.expert_parallel > 1:  # all replicas have the same step
        ranks.stage_peers = list(range(layout.num_ranks))
        ranks.exchange = lambda peers, value: [value] * len(peers)  # type: ignore[method-assign,assignment]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.num_ranks)
    try:
        config = transformer_config(architecture, layout, torch.bfloat16)
        model = LanguageModel(architecture, config, new_groups(layout, "fake")[0], ranks, META)
        weights.load(model, read, torch.bfloat16)
        blocks = GRAPH_TOKENS * CONTEXT // BLOCK_SIZE
        yield CudaStage(model, StageOptions(blocks, BLOCK_SIZE, max_sequences=GRAPH_TOKENS, max_length=PREFILL))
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
            totals.append([tally_step(stage, tokens, ranks) for tokens in case.steps])
    found = {}
    for tokens, one, two in zip(case.steps, *totals, strict=True):
        added = two - one
        all_reduces = 2 * 2 * (ranks - 1) / ranks * tokens * architecture.hidden_size * torch.bfloat16.itemsize
        traffic = added["bytes"] / all_reduces if ranks > 1 else 0
        found[tokens] = Counts(added["launches"], two["waits"], added["collectives"], round(traffic, 2))
    return found


def count_sampling(stage: CudaStage, case: Sampling, ranks: int) -> dict[str, float]:
    architecture = stage.model.architecture
    hidden = torch.empty(case.rows, architecture.hidden_size, dtype=torch.bfloat16, device=META)
    metadata = sampling.as_array(
        [sampling.new_metadata(row=row, temperature=1.0, **case.fields) for row in range(case.rows)]
    )
    with Tally(ranks) as tally, torch.no_grad():
        if case.has_penalty:
            entries = np.array([NO_EDIT] * case.rows, LOGITS_EDIT)
            entries["slot"] = 0
            stage.edit_and_sample(hidden, metadata, LogitsEdits(entries, [], []), None)
        else:
            stage.sample(hidden, metadata)
    shard_bytes = case.rows * architecture.padded_vocab_size // ranks * torch.float32.itemsize
    return {"waits": tally.counts["waits"], "traffic": round(tally.counts["bytes"] / shard_bytes, 3)}


def measure_load(load: Load) -> dict[str, float]:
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
    return {"imbalance": round(busy.max() / busy.mean(), 3), "reads": round(lengths.sum() / shape.groups / held, 3)}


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


class Row(NamedTuple):
    cells: Sequence[object]
    failures: Sequence[str]
    misses: Sequence[Miss] = ()


def judged(
    labels: Sequence[object], counts: Mapping[str, float], targets: Mapping[str, float], misses: Sequence[Miss]
) -> Row:
    known = {miss.count: miss.figure for miss in misses}
    failures = [f"OVER BUDGET: {name}" for name, count in counts.items() if count > known.get(name, targets[name])]
    failures += [f"NO LONGER A MISS: {name}" for name in known if counts[name] <= targets[name]]
    return Row([*labels, *(f"{count:g} ({targets[name]:g})" for name, count in counts.items())], failures, misses)


def show(title: str, header: Sequence[str], rows: Sequence[Row]) -> int:
    """Print a table, and return how many of its rows fail."""
    notes = [row.failures or [f"misses {miss.count}: {miss.cause}" for miss in row.misses] for row in rows]
    cells = [[*header, ""], *([*map(str, row.cells), "; ".join(note)] for row, note in zip(rows, notes, strict=True))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), "", sep="\n", flush=True)
    return sum(bool(row.failures) for row in rows)


def layer_rows(case: Case) -> Iterator[Row]:
    layout = f"TP {case.layout.tensor_parallel}, EP {case.layout.expert_parallel}"
    for tokens, counts in count_layer(case).items():
        yield judged((case.model, layout, tokens), counts._asdict(), case.targets._asdict(), case.steps[tokens])


def sampling_rows(cases: Sequence[Sampling]) -> Iterator[Row]:
    layout = Layout(tensor_parallel=8)
    with stage_of(MODELS["Llama 3 8B"], layout, 1) as stage:
        for case in cases:
            counts = count_sampling(stage, case, layout.num_ranks)
            yield judged((case.name, case.rows), counts, SAMPLING_TARGETS, case.misses)


def kernel_row(kernel: Resources) -> Row:
    faults = {"spills": kernel.spilled_bytes > 0, "serialized": kernel.serialized}
    return Row(kernel, [f"OVER BUDGET: {name}" for name, is_found in faults.items() if is_found])


def run(cases: Sequence[Case], samplings: Sequence[Sampling], compiles: bool) -> int:
    """Returns the number of rows that fail."""
    with compiling_for(CAPABILITY, compile=compiles) as kernels:
        layers = [row for case in cases for row in layer_rows(case)]
        sampled = list(sampling_rows(samplings)) if samplings else []
    with compiling_for(CAPABILITY, compile=False):
        loads = [judged([load.name], measure_load(load), LOAD_TARGETS, load.misses) for load in LOADS]
    title = "A layer, with targets in parentheses. Traffic is in units of its two bfloat16 all-reduces."
    failures = show(title, ("model", "layout", "tokens", *Counts._fields), layers)
    title = "Sampling at TP 8. Traffic is in units of a rank's shard of the logits."
    failures += show(title, ("kind", "rows", *SAMPLING_TARGETS), sampled)
    title = "Attention's work lists, for sequences that decode."
    failures += show(title, ("sequences", "busiest program / mean", "KV read / held"), loads)
    if kernels:
        title = f"Kernels, by Triton {triton.__version__}. None may spill, be serialized, or pass the shared memory."
        found = sorted(set(map(resources_of, kernels.values())))
        failures += show(title, Resources._fields, list(map(kernel_row, found)))
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark counts", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out the kernels, which take a few minutes")
    if num_failed := run(CASES, SAMPLINGS, not parser.parse_args().no_compile):
        raise SystemExit(f"Error: {num_failed} of the rows above fail.")
