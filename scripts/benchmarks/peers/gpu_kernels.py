"""Each kernel on a GPU beside cuBLAS, SDPA or plain torch, at the shapes of Llama 3 8B and Qwen3-30B-A3B.

Latent attention has DeepSeek V3's shapes at TP 8, and the delta net Qwen3.5's.

Both sides replay a CUDA graph after the L2 cache has been cleared. Where they compute the same thing, their results are
compared too. On Triton's interpreter it runs at tiny sizes, and its times mean nothing.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing
from torch import Tensor

from benchmarks.interpreter import allow_new_numpy
from benchmarks.peers import gpu_models
from benchmarks.peers.gpu import write_atomically
from benchmarks.peers.table import as_table
from megaroll.controllers.sampling import as_array, new_metadata
from megaroll.models.executors.cuda_experts import FusedExperts
from megaroll.ops.cuda import attention, cache, checksums, products, recurrence, rowwise, runtime, sampling, work_lists
from megaroll.ops.interface import Activation, AttentionMetadata, Norm, Softmax
from megaroll.ops.recurrence import NO_STATE, Recurrence, RecurrentShape, RecurrentWeights, StateMetadata
from megaroll.ops.reference import PlainMatrix
from megaroll.ops.training import cuda_attention

TINY = gpu_models.is_rehearsal()
DEVICE = torch.device("cpu") if TINY else torch.device("cuda", 0)
DTYPE = gpu_models.precision()
HIDDEN, FFN, VOCABULARY, GROUPS, HEADS, HEAD_SIZE = (
    (32, 128, 64, 1, 2, 16) if TINY else (4096, 14336, 128256, 8, 4, 128)
)
ROWS = (2,) if TINY else (1, 64, 256, 8192)
# Sequences, their length, how many of their last tokens are in the step, and the length of a prefix that they share.
STEPS = (
    [(2, 20, 1, 16), (1, 5, 5, 0)]
    if TINY
    else [
        (1, 32768, 1, 0),
        (64, 1024, 1, 0),
        (256, 1024, 1, 0),
        (64, 4352, 1, 4096),
        (8, 1024, 1024, 0),
        (1, 8192, 8192, 0),
    ]
)
BLOCK_SIZE = 16
TOLERANCE = 0.03  # of the largest value


class Pair(NamedTuple):
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    baseline: str
    is_same_result: bool = True
    in_graph: bool = True


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE) * scale


def product(rows: int, inputs: int, outputs: int, leaves: int = 1) -> Pair:
    x = normal(rows, inputs)
    weight = normal(outputs, inputs, scale=inputs**-0.5)
    return Pair(lambda: products.linear(x, PlainMatrix(weight), None, leaves), lambda: F.linear(x, weight), "cuBLAS")


def gated_product(rows: int) -> Pair:
    x = normal(rows, HIDDEN)
    weight = normal(2 * FFN, HIDDEN, scale=HIDDEN**-0.5)

    def theirs() -> Tensor:
        gate, up = F.linear(x, weight).chunk(2, dim=1)
        return F.silu(gate) * up

    swiglu = Activation("silu", True)
    return Pair(lambda: products.multiply(x, weight, dtype=DTYPE, activation=swiglu)[0], theirs, "cuBLAS, torch")


def norm(rows: int) -> Pair:
    x = normal(rows, HIDDEN)
    weight = normal(HIDDEN)
    settings = Norm(weight, None, 1e-5)
    return Pair(lambda: rowwise.normalize(x, settings), lambda: F.rms_norm(x, (HIDDEN,), weight, 1e-5), "torch")


def paged_attention(count: int, length: int, new: int, shared: int) -> Pair:
    """SDPA gets the same keys and values in one dense tensor."""
    width = -(-length // BLOCK_SIZE)
    tables = np.arange(count * width, dtype=np.int32).reshape(count, width)
    tables[:, : shared // BLOCK_SIZE] = tables[0, : shared // BLOCK_SIZE]
    stored = cache.PagedCache(1, GROUPS, HEAD_SIZE, tables.size, BLOCK_SIZE, DTYPE, DEVICE)
    assert stored.blocks is not None
    blocks = stored.blocks.normal_()[0, torch.from_numpy(tables).to(DEVICE)]  # [sequence, block, group, 2, slot, size]
    keys, values = blocks.permute(3, 0, 2, 1, 4, 5).flatten(3, 4)[:, :, :, :length].contiguous()
    queries = normal(count * new, GROUPS, HEADS, HEAD_SIZE)
    by_head = queries.view(count, new, -1, HEAD_SIZE).transpose(1, 2)

    positions = np.tile(np.arange(length - new, length, dtype=np.int32), count)
    step = work_lists.Step(positions, np.arange(count, dtype=np.int32).repeat(new) * width, tables.ravel(), BLOCK_SIZE)
    metadata = AttentionMetadata(*(runtime.upload(each, DEVICE) for each in step[:3]))
    shapes = {work_lists.Shape(GROUPS, HEADS, HEAD_SIZE, None, DTYPE)}
    if new == 1:
        lists = work_lists.GraphWorkLists(shapes, count, DEVICE)
        lists.write(step)
        work = lists.for_graph(count)
    else:
        work = work_lists.for_one_step(shapes, step, DEVICE)

    def theirs() -> Tensor:
        out = F.scaled_dot_product_attention(by_head, keys, values, is_causal=new > 1, enable_gqa=True)
        return out.transpose(1, 2)

    softmax = Softmax(HEAD_SIZE**-0.5)
    return Pair(lambda: attention.attend_stored(queries, stored, 0, metadata, softmax, work), theirs, "SDPA")


def latent_attention(count: int, length: int) -> Pair:
    heads, latent, size = (2, 16, 32) if TINY else (16, 512, 576)
    tables = np.arange(count * length // BLOCK_SIZE, dtype=np.int32)
    stored = cache.PagedCache(1, 1, size, len(tables), BLOCK_SIZE, DTYPE, DEVICE, latent)
    assert stored.blocks is not None
    keys = stored.blocks.normal_().view(count, length, size)
    queries = normal(count, 1, heads, size)
    starts = tables[:: length // BLOCK_SIZE].copy()
    step = work_lists.Step(np.full(count, length - 1, np.int32), starts, tables, BLOCK_SIZE)
    metadata = AttentionMetadata(*(runtime.upload(each, DEVICE) for each in step[:3]))
    lists = work_lists.GraphWorkLists({work_lists.Shape(1, heads, latent, None, DTYPE, size - latent)}, count, DEVICE)
    lists.write(step)
    softmax = Softmax(size**-0.5)
    return Pair(
        lambda: attention.attend_stored(queries, stored, 0, metadata, softmax, lists.for_graph(count)),
        lambda: (queries[:, 0] @ keys.mT * softmax.scale).softmax(-1) @ keys[..., :latent],
        "cuBLAS, torch",
    )


def attention_grads(length: int) -> Pair:
    """The queries' gradients are compared."""
    grad, *inputs = (normal(length, GROUPS * heads, HEAD_SIZE) for heads in (HEADS, HEADS, 1, 1))
    plan = cuda_attention.attention_plan([np.arange(length)], [0], DEVICE)
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        by_head = (each.transpose(0, 1)[None] for each in leaves)
        out = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    queries, keys, values = inputs
    return Pair(
        lambda: cuda_attention.attention_grads(grad, queries, keys, values, None, Softmax(HEAD_SIZE**-0.5), plan)[0],
        lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)[0],
        "SDPA",
        in_graph=False,
    )


def delta_net(count: int, new: int) -> Pair:
    """Torch has none, so the baseline only copies the inputs and the states."""
    shape = RecurrentShape(True, 1, 2, 4, 4, 4) if TINY else RecurrentShape(True, 16, 32, 128, 128, 4)
    rates = normal(shape.heads)
    weights = RecurrentWeights(
        normal(shape.channels, 1, shape.taps), None, rates, rates, None, normal(shape.value_size)
    )
    slots = recurrence.StateSlots(1, shape, count, DEVICE)
    assert slots.floats is not None
    states = slots.floats.zero_()
    projected = normal(count * new, shape.width)
    reads, writes = np.full((2, count * new), NO_STATE, np.int32)
    reads[::new] = writes[new - 1 :: new] = np.arange(count)
    starts = np.arange(count, dtype=np.int32) * new
    metadata = StateMetadata(*(runtime.upload(each, DEVICE) for each in (reads, writes, starts)))
    ours = functools.partial(recurrence.scan, projected, Recurrence(shape, weights, 1e-6, 0.0), slots, 0, metadata)
    return Pair(ours, lambda: (projected.clone(), states.clone()), "torch's copy", is_same_result=False)


@functools.cache
def expert_layer() -> Any:
    shape = gpu_models.SHAPES["random-qwen3-moe"] | {"num_hidden_layers": 1, "vocab_size": 512}
    with tempfile.TemporaryDirectory() as folder:
        gpu_models.write(gpu_models.shrunk(shape) if TINY else shape, Path(folder))
        return gpu_models.megaroll_model(Path(folder), DEVICE.type).decoder.layers[0].mlp


def experts(rows: int) -> Pair:
    """cuBLAS has an easier job: no routing and no sum, and the rows spread evenly over the experts that get any."""
    layer = expert_layer()
    fused = FusedExperts(layer, 0, 0)
    copies = rows * layer.router.settings.topk
    used = layer.experts.local_experts[:copies]
    fc1, fc2 = (
        torch.stack([getattr(each, name).matrix.weight for each in used]) for name in ("linear_fc1", "linear_fc2")
    )
    x = normal(rows, fc1.shape[2]).to(fc1.dtype)
    spread = normal(len(used), copies // len(used), fc1.shape[2]).to(fc1.dtype)

    def theirs() -> Tensor:
        gate, up = torch.bmm(spread, fc1.mT).chunk(2, dim=2)
        return torch.bmm(F.silu(gate) * up, fc2.mT)

    def ours() -> object:
        return fused.run(x, None, x.new_zeros(layer.num_local_experts, dtype=torch.int32), [rows], False)

    return Pair(ours, theirs, "cuBLAS, even rows", is_same_result=False)


def sampler(rows: int, **filters: Any) -> Pair:
    """Both sides include their launches, as they do in a step."""
    logits = normal(rows, VOCABULARY, scale=4).float()
    metadata = as_array([new_metadata(row=row, seed=row, temperature=1.0, **filters) for row in range(rows)])

    def theirs() -> Tensor:
        log_probs = logits.log_softmax(-1)
        probs = log_probs.exp()
        if "top_k" in filters:
            probs = probs.topk(filters["top_k"]).values
        if "top_p" in filters:
            probs = probs.sort(descending=True).values
            probs = probs * (probs.cumsum(-1) - probs < filters["top_p"])
        return log_probs.gather(1, (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True))

    ours = functools.partial(sampling.PendingSamplerOutput, logits, metadata, VOCABULARY, VOCABULARY)
    return Pair(ours, theirs, "torch", is_same_result=False, in_graph=False)


def checksum() -> Pair:
    weights = normal(8, 2 * FFN, HIDDEN)
    table = checksums.ChecksumTable(weights.unbind())
    return Pair(lambda: table.launch(checksums.PIECE_WORDS), weights.sum, "torch's sum", False, in_graph=False)


def cases() -> Iterator[tuple[str, Callable[[], Pair]]]:
    partial = functools.partial
    for rows in ROWS:
        yield f"qkv, {rows} rows", partial(product, rows, HIDDEN, GROUPS * (HEADS + 2) * HEAD_SIZE)
        yield f"proj, {rows} rows", partial(product, rows, HIDDEN, HIDDEN, 2 if TINY else 8)
        yield f"fc1 and SwiGLU, {rows} rows", partial(gated_product, rows)
        yield f"fc2, {rows} rows", partial(product, rows, FFN, HIDDEN, 8)
        yield f"norm, {rows} rows", partial(norm, rows)
    for count, length, new, shared in STEPS:
        name = f"attention, {'decode' if new == 1 else 'prefill'} {count} x {length}"
        yield name + f", {shared} shared" * bool(shared), partial(paged_attention, count, length, new, shared)
    for rows in ROWS:
        yield f"experts, {rows} rows", partial(experts, rows)
    for rows in ROWS[:3]:
        yield f"logits, {rows} rows", partial(product, rows, HIDDEN, VOCABULARY)
        yield f"sampling, {rows} rows", partial(sampler, rows)
        yield f"top-p 0.9, {rows} rows", partial(sampler, rows, top_p=0.9)
        yield f"top-k 20 and top-p 0.9, {rows} rows", partial(sampler, rows, top_k=20, top_p=0.9)
    yield "checksums", checksum
    for count, length in [(2, 16)] if TINY else [(1, 32768), (64, 4096)]:
        yield f"latent attention, decode {count} x {length}", partial(latent_attention, count, length)
    for count, new in [(2, 2)] if TINY else [(256, 1), (8, 1024)]:
        yield f"delta net, {count} x {new} new tokens", partial(delta_net, count, new)
    length = 5 if TINY else 4096
    yield f"attention's gradients, 1 x {length}", partial(attention_grads, length)


def microseconds(function: Callable[[], Any], in_graph: bool) -> float:
    run = runtime.Recorder(DEVICE).record(function) if in_graph else function
    if not TINY:
        return 1e3 * triton.testing.do_bench(run, warmup=5, rep=50, return_mode="median")
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)


def measure(pair: Pair) -> dict[str, Any]:
    difference = None
    if pair.is_same_result:
        expected = pair.theirs().float().flatten()
        difference = ((pair.ours().float().flatten() - expected).abs().max() / expected.abs().max()).item()
    ours, theirs = (microseconds(side, pair.in_graph) for side in (pair.ours, pair.theirs))
    return {"microseconds": ours, "baseline": pair.baseline, "baseline_microseconds": theirs, "difference": difference}


def markdown(figures: dict[str, dict[str, Any]]) -> str:
    rows = [["Kernel", "µs", "Baseline", "Its µs", "Our speed over it", "Largest difference"]]
    for name, figure in figures.items():
        if "error" in figure:
            rows.append([name, "failed", *["-"] * 4])
            continue
        ours, baseline, theirs, difference = figure.values()
        shown = "-" if difference is None else f"{difference:.1e}"
        rows.append([name, f"{ours:.1f}", baseline, f"{theirs:.1f}", f"{theirs / ours:.2f}x", shown])
    machine = "A rehearsal on Triton's interpreter" if TINY else torch.cuda.get_device_name(DEVICE)
    return f"{machine}, torch {torch.__version__}, Triton {triton.__version__}.\n\n{as_table(rows)}\n"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check kernels", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="folder for kernels.md and kernels.json")
    parser.add_argument("--only", default="", metavar="TEXT", help="the kernels whose names contain it (all)")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    if TINY:
        allow_new_numpy()
    torch.manual_seed(0)
    figures: dict[str, dict[str, Any]] = {}
    for name, make in cases():
        if args.only not in name:
            continue
        try:
            figures[name] = measure(make())
        except Exception as error:
            traceback.print_exc()
            figures[name] = {"error": repr(error)}
        write_atomically(args.output / "kernels.md", markdown(figures))
        write_atomically(args.output / "kernels.json", json.dumps({"format_version": 1, "kernels": figures}, indent=1))
    print(markdown(figures))
    if wrong := [
        name for name, each in figures.items() if "error" in each or not (each["difference"] or 0) < TOLERANCE
    ]:
        sys.exit(f"Error: These failed, or differ from their baseline: {'; '.join(wrong)}.")


if __name__ == "__main__":
    main()
