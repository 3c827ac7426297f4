"""`interface.TrainingKernels` on a GPU: cuBLAS for dense products, and Triton for the rest. Nothing here waits."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops import reference
from megaroll.ops.cuda import products, runtime
from megaroll.ops.cuda.functions import row_sums
from megaroll.ops.interface import Norm
from megaroll.ops.reference import PlainMatrix
from megaroll.ops.training import cuda_attention, cuda_recurrence

attention_plan = cuda_attention.attention_plan
attention_grads = cuda_attention.attention_grads
scan_grads = cuda_recurrence.scan_grads

_BLOCK = 2048  # columns of a row that a program takes at a time


def input_grad(grad: Tensor, weight: Tensor) -> Tensor:
    return grad @ weight.to(grad.dtype)


def weight_grad(grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor | None:
    if total is None:
        return grad.T @ x
    if x.dtype == torch.float32 or x.is_cpu:  # under Triton's interpreter, torch has no `out_dtype`
        total.add_(grad.T.float() @ x.float())
    else:
        total.add_(torch.mm(grad.T, x, out_dtype=torch.float32))
    return None


def grouped_linear(x: Tensor, matrices: Sequence[PlainMatrix], counts: Tensor, leaves: int, wide: bool) -> Tensor:
    dtype = torch.float32 if wide else x.dtype
    if not len(x):
        return x.new_empty(0, len(matrices[0].weight), dtype=dtype)
    stack = products.Stack([matrix.weight for matrix in matrices])
    summed = dtype if leaves == 1 else torch.float32
    parts = products.multiply(x, stack, dtype=summed, leaves=leaves, routed=products.Routed(counts))
    return products.add_parts(parts, dtype)


def grouped_input_grad(grad: Tensor, weights: Sequence[Tensor], counts: Tensor) -> Tensor:
    weights = [weight.to(grad.dtype).contiguous() for weight in weights]
    stack = products.Stack(weights)
    outputs, inputs = weights[0].shape
    out = grad.new_empty(len(grad), inputs)
    tile = _tile(grad.dtype)
    row_tiles = min(len(grad), len(grad) // tile["ROWS"] + len(counts))
    runtime.launch(
        _times_weights,
        (row_tiles * cdiv(inputs, tile["COLUMNS"]),),
        *(grad.contiguous(), stack.addresses, counts, out, len(counts), outputs, inputs),
        EXPERTS=power_of_two(len(counts)),
        ALIGNED=stack.aligned,
        **tile,
    )
    return out


def grouped_weight_grads(grad: Tensor, x: Tensor, counts: Tensor, totals: Sequence[Tensor] | None) -> Tensor | None:
    outputs, inputs = grad.shape[1], x.shape[1]
    out = x.new_empty(len(counts), outputs, inputs) if totals is None else None
    tile = _tile(x.dtype)
    runtime.launch(
        _times_inputs,
        (cdiv(outputs, tile["ROWS"]) * cdiv(inputs, tile["COLUMNS"]), len(counts)),
        *(grad.contiguous(), x.contiguous(), counts, counts.cumsum(0)),
        *(out, None if totals is None else products.Stack(totals).addresses, outputs, inputs),
        **tile,
    )
    return out


def norm_grads(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
    inputs = [each.detach().requires_grad_() for each in (x, norm.weight) if each is not None]
    with torch.enable_grad():
        out = reference.normalize(inputs[0], norm._replace(weight=inputs[1] if inputs[1:] else None, bias=None))
    of_x, *of_weight = torch.autograd.grad(out, inputs, grad)
    return of_x, of_weight[0] if of_weight else None


def swiglu_grad(grad: Tensor, x: Tensor) -> Tensor:
    width = grad.shape[-1]
    out = x.new_empty(x.shape)
    grid = (grad.numel() // width, cdiv(width, _BLOCK))
    runtime.launch(_swiglu_grad, grid, grad.contiguous(), x.contiguous(), out, width, BLOCK=_BLOCK)
    return out


def softmax_statistics(logits: Tensor, vocab_size: int, scale: float) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(rows, 3)
    block = min(_BLOCK, power_of_two(vocab_size))
    runtime.launch(_softmax_statistics, (rows,), logits.contiguous(), out, width, vocab_size, scale, BLOCK=block)
    return out


def softmax_grad(logits: Tensor, terms: Tensor, vocab_size: int, scale: float) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(rows, width)
    inputs = logits.contiguous(), terms.contiguous()
    runtime.launch(_softmax_grad, (rows, cdiv(width, _BLOCK)), *inputs, out, width, vocab_size, scale, BLOCK=_BLOCK)
    return out


def _tile(dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:
        return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}


@triton.jit
def _times_weights(
    grad: tensor,
    addresses: tensor,
    counts: tensor,
    out: tensor,
    experts: tensor,
    outputs: tensor,
    inputs: tensor,
    EXPERTS: constexpr,
    ALIGNED: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    column_tiles = (inputs + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // column_tiles
    each = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + each, each < experts, 0).to(tl.int32)
    tiles = (sizes + ROWS - 1) // ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= experts:
        return
    rows = tl.sum(tl.where(before, sizes - tiles * ROWS, 0), 0) + tile * ROWS + tl.arange(0, ROWS)[:, None]
    real_rows = rows < tl.sum(tl.where(each <= expert, sizes, 0), 0)
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(addresses + expert).to(grad.dtype)
    if ALIGNED:
        weight = tl.multiple_of(weight, 16)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, outputs, DEPTH):
        terms = first + tl.arange(0, DEPTH)
        left = tl.load(grad + rows.to(tl.int64) * outputs + terms[None, :], real_rows & (terms[None, :] < outputs), 0.0)
        right = tl.load(
            weight + terms[:, None] * inputs + columns, (terms[:, None] < outputs) & (columns < inputs), 0.0
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + rows.to(tl.int64) * inputs + columns, sums, real_rows & (columns < inputs))


@triton.jit
def _times_inputs(
    grad: tensor,
    x: tensor,
    counts: tensor,
    ends: tensor,
    out: tensor,
    totals: tensor,
    outputs: tensor,
    inputs: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    column_tiles = (inputs + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(1)
    rows = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end = tl.load(ends + expert).to(tl.int32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(end - tl.load(counts + expert).to(tl.int32), end, DEPTH):
        terms = (first + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(grad + terms[None, :] * outputs + rows, (terms[None, :] < end) & (rows < outputs), 0.0)
        right = tl.load(x + terms[:, None] * inputs + columns, (terms[:, None] < end) & (columns < inputs), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    inside = (rows < outputs) & (columns < inputs)
    if totals is None:
        tl.store(out + expert.to(tl.int64) * outputs * inputs + rows * inputs + columns, sums, inside)
    else:
        total = tl.load(totals + expert).to(tl.pointer_type(tl.float32)) + rows * inputs + columns
        tl.store(total, tl.load(total, inside, 0.0) + sums, inside)


@triton.jit
def _swiglu_grad(grad: tensor, x: tensor, out: tensor, width: tensor, BLOCK: constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    start = tl.program_id(0).to(tl.int64) * width
    gate = tl.load(x + 2 * start + columns, inside, 0.0).to(tl.float32)
    up = tl.load(x + 2 * start + width + columns, inside, 0.0).to(tl.float32)
    sigmoid = 1 / (1 + tl.exp(-gate))
    scaled = tl.load(grad + start + columns, inside, 0.0).to(tl.float32) * sigmoid
    tl.store(out + 2 * start + columns, scaled * up * (1 + gate * (1 - sigmoid)), inside)
    tl.store(out + 2 * start + width + columns, scaled * gate, inside)


@triton.jit
def _gaps(row: tensor, ids: tensor, vocab_size: tensor, peak: tensor, scale: tensor) -> tensor:
    """Scaled logits below the peak. The floor has a weight of 0, and keeps 0 times infinity out of the entropy."""
    gaps = (tl.load(row + ids, ids < vocab_size, float("-inf")) - peak) * scale
    return tl.where(gaps < -200, -200.0, gaps)


@triton.jit
def _softmax_statistics(
    logits: tensor, out: tensor, width: tensor, vocab_size: tensor, scale: tensor, BLOCK: constexpr
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * width
    lanes = tl.arange(0, BLOCK)[None, :]
    peaks = tl.full((1, BLOCK), float("-inf"), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        peaks = tl.maximum(peaks, tl.load(row + first + lanes, first + lanes < vocab_size, float("-inf")))
    peak = tl.max(peaks)
    masses = tl.zeros((1, BLOCK), tl.float32)
    moments = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        gaps = _gaps(row, first + lanes, vocab_size, peak, scale)
        weights = tl.exp(gaps)
        masses += weights
        moments += weights * gaps
    mass = tl.sum(row_sums(masses))
    result = out + 3 * tl.program_id(0)
    tl.store(result, peak)
    tl.store(result + 1, tl.log(mass))
    tl.store(result + 2, tl.log(mass) - tl.sum(row_sums(moments)) / mass)


@triton.jit
def _softmax_grad(
    logits: tensor, terms: tensor, out: tensor, width: tensor, vocab_size: tensor, scale: tensor, BLOCK: constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * width
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ours = terms + 4 * tl.program_id(0)
    log_probs = _gaps(logits + start, ids, vocab_size, tl.load(ours), scale) - tl.load(ours + 1)
    tl.store(out + start + ids, tl.exp(log_probs) * (tl.load(ours + 2) + tl.load(ours + 3) * log_probs), ids < width)
