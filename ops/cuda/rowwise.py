"""Embedding, activations, and the sums and norms between a layer's products."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda.functions import applied, gated, normalized, rounded, tree_sum
from megaroll.ops.cuda.runtime import launch
from megaroll.ops.interface import Activation, Norm
from megaroll.ops.reference import PlainMatrix

_ELEMENTS = 2048  # a program, where rows are shorter than that


def embed(table: PlainMatrix, ids: Tensor, first_id: int = 0) -> Tensor:
    weight = table.weight
    size = weight.shape[1]
    out = weight.new_empty(*ids.shape, weight.shape[1])
    grid, tile = _tiles(ids.numel(), size)
    launch(
        _embed, grid, weight, ids.contiguous(), out, ids.numel(), first_id, len(weight), weight.stride(0), size, **tile
    )
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    size = x.shape[-1] // (2 if activation.gated else 1)
    rows = x.numel() // x.shape[-1]
    out = x.new_empty(*x.shape[:-1], size)
    grid, tile = _tiles(rows, size)
    launch(_activate, grid, x.contiguous(), out, rows, size, **activation_settings(activation), **tile)
    return out


def normalize(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    add_and_normalize(x.reshape(1, -1, x.shape[-1]).contiguous(), norm=norm, normed=out)
    return out


def add_and_normalize(
    parts: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    norm: Norm | None = None,
    normed: Tensor | None = None,
) -> None:
    """Write the balanced sum of `parts` [parts, rows, size], plus `bias` and `residual`, to `total`.

    Its norm goes to `normed`. All are contiguous. With a residual, each of the three sums is rounded, as by Megatron.
    """
    count, rows, size = parts.shape
    columns = power_of_two(size)
    tile_rows = max(1, _ELEMENTS // columns)
    launch(
        _add_and_normalize,
        (cdiv(rows, tile_rows),),
        *(parts, bias, residual, total, normed, rows, size),
        *norm_arguments(norm),
        CENTERED=norm is not None and norm.centered,
        PARTS=count,
        ROWS=tile_rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float | None, float | None]:
    return (None,) * 4 if norm is None else (norm.weight, norm.bias, float(norm.epsilon), float(norm.weight_offset))


def activation_settings(activation: Activation | None) -> dict[str, object]:
    if activation is None:
        return {"clamp": None, "offset": None, "FUNCTION": None, "GATED": False}
    clamp = None if activation.clamp is None else float(activation.clamp)
    offset = float(activation.linear_offset)
    return {"clamp": clamp, "offset": offset, "FUNCTION": activation.function, "GATED": activation.gated}


def _tiles(rows: int, size: int) -> tuple[tuple[int, int], dict[str, int]]:
    columns = min(_ELEMENTS, power_of_two(size))
    return (cdiv(rows, _ELEMENTS // columns), cdiv(size, columns)), {"ROWS": _ELEMENTS // columns, "COLUMNS": columns}


@triton.jit
def _tile(count: tensor, size: tensor, ROWS: constexpr, COLUMNS: constexpr) -> tuple[tensor, tensor, tensor]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < size)


@triton.jit(do_not_specialize=["count", "first_id", "table_rows"], do_not_specialize_on_alignment=["ids"])
def _embed(
    table: tensor,
    ids: tensor,
    out: tensor,
    count: tensor,
    first_id: tensor,
    table_rows: tensor,
    stride: tensor,
    size: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    rows, columns, inside = _tile(count, size, ROWS, COLUMNS)
    source = tl.load(ids + rows, rows < count, 0).to(tl.int64) - first_id
    values = tl.load(table + source * stride + columns, inside & (source >= 0) & (source < table_rows), 0.0)
    tl.store(out + rows * size + columns, values, inside)


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: tensor,
    out: tensor,
    count: tensor,
    size: tensor,
    clamp: tensor,
    offset: tensor,
    FUNCTION: constexpr,
    GATED: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    rows, columns, inside = _tile(count, size, ROWS, COLUMNS)
    if GATED:
        gate = tl.load(x + rows * 2 * size + columns, inside, 0.0).to(tl.float32)
        up = tl.load(x + rows * 2 * size + size + columns, inside, 0.0).to(tl.float32)
        values = gated(gate, up, clamp, offset, FUNCTION, out.dtype.element_ty)
    else:
        values = applied(tl.load(x + rows * size + columns, inside, 0.0).to(tl.float32), FUNCTION)
    tl.store(out + rows * size + columns, values, inside)


@triton.jit(do_not_specialize=["count"])
def _add_and_normalize(
    parts: tensor,
    bias: tensor,
    residual: tensor,
    total: tensor,
    normed: tensor,
    count: tensor,
    size: tensor,
    norm_weight: tensor,
    norm_bias: tensor,
    epsilon: tensor,
    weight_offset: tensor,
    CENTERED: constexpr,
    PARTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    rows, columns, inside = _tile(count, size, ROWS, COLUMNS)
    places = rows * size + columns
    x = tree_sum(parts + places, count.to(tl.int64) * size, inside, PARTS)
    if bias is not None:
        if residual is not None:
            x = rounded(x, residual.dtype.element_ty)
        x += tl.load(bias + columns, columns < size, 0.0).to(tl.float32)
    if residual is not None:
        x = rounded(x, residual.dtype.element_ty) + tl.load(residual + places, inside, 0.0).to(tl.float32)
        x = rounded(x, residual.dtype.element_ty)
    if total is not None:
        tl.store(total + places, x, inside)
    if normed is not None:
        tl.store(normed + places, normalized(x, size, norm_weight, norm_bias, epsilon, weight_offset, CENTERED), inside)
