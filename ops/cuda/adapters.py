"""LoRA's two products in float32, a program for each group of rows that share an adapter and each tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.ops import adapters
from megaroll.ops.adapters import Bank, Groups
from megaroll.ops.cuda import products, runtime

TILE = 64  # outputs
_ROWS = constexpr(adapters.GROUP_ROWS)
_RANKS = constexpr(adapters.RANK_TILE)
_INPUTS = constexpr(64)
_WORDS = constexpr(adapters.FACTORS_WORDS)
_PARTS = constexpr(adapters.MAX_PARTS)


def shrink(x: Tensor, bank: Bank, groups: Groups, leaves: int = 1) -> Tensor:
    parts = x.new_zeros(leaves, len(x), bank.width, dtype=torch.float32)
    grid = (groups.count.value, bank.width // adapters.RANK_TILE, leaves)
    sizes = (len(x), bank.inputs, bank.inputs // leaves, bank.width)
    runtime.launch(_shrink, grid, x.contiguous(), groups.table, bank.table, parts, *sizes)
    return products.add_parts(parts, torch.float32)


def expand(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    assert x.dtype == torch.float32 and x.is_contiguous() and out.stride(1) == 1
    tensors = (x, groups.table, bank.table, bank.tiles, out)
    grid = (groups.count.value, len(bank.tiles))  # only the first axis may pass 65,535
    runtime.launch(_expand, grid, *tensors, bank.width, out.stride(0), TILE=bank.tile)


@triton.jit
def _group(groups: tensor, table: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """The factors of a group's slot, its size, its rows as a column, and which of those are real."""
    group, lanes = groups + index * (2 + _ROWS), tl.arange(0, _ROWS)[:, None]
    count = tl.load(group + 1)
    return table + tl.load(group) * _WORDS, count, tl.load(group + 2 + lanes).to(tl.int64), lanes < count


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    x: tensor,
    groups: tensor,
    table: tensor,
    out: tensor,
    num_rows: tensor,
    inputs: tensor,
    leaf_size: tensor,
    width: tensor,
) -> None:
    factors, count, rows, real = _group(groups, table, tl.program_id(0))
    tile, leaf = tl.program_id(1), tl.program_id(2)
    if (count == 0) | (tile >= tl.load(factors + 2)):
        return
    a = tl.load(factors).to(tl.pointer_type(tl.float32)) + tile * inputs * _RANKS
    ranks, sums = tl.arange(0, _RANKS)[None, :], tl.zeros((_ROWS, _RANKS), tl.float32)
    for first in range(0, leaf_size, _INPUTS):
        within = first + tl.arange(0, _INPUTS)
        at = leaf * leaf_size + within
        values = tl.load(x + rows * inputs + at[None, :], real & (within < leaf_size)[None, :], 0.0)
        weights = tl.load(a + at[:, None] * _RANKS + ranks, (within < leaf_size)[:, None], 0.0)
        sums = tl.dot(values.to(tl.float32), weights, sums, input_precision="ieee")
    tl.store(out + (leaf * num_rows + rows) * width + tile * _RANKS + ranks, sums, real)


@triton.jit
def _expand(
    x: tensor, groups: tensor, table: tensor, tiles: tensor, out: tensor, width: tensor, stride: tensor, TILE: constexpr
) -> None:
    factors, count, rows, real = _group(groups, table, tl.program_id(0))
    tile = tiles + 3 * tl.program_id(1)
    part = tl.load(tile + 2)
    first_rank, rank = tl.load(factors + 4 + part), tl.load(factors + 4 + _PARTS + part).to(tl.int32)
    if (count == 0) | (rank == 0):
        return
    b = tl.load(factors + 1).to(tl.pointer_type(tl.float32)) + tl.program_id(1) * tl.load(factors + 3) * TILE
    columns, sums = tl.arange(0, TILE)[None, :], tl.zeros((_ROWS, TILE), tl.float32)
    for first in range(0, rank, _RANKS):
        at = first + tl.arange(0, _RANKS)
        values = tl.load(x + rows * width + first_rank + at[None, :], real & (at < rank)[None, :], 0.0)
        weights = tl.load(b + at[:, None] * TILE + columns, (at < rank)[:, None], 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    places, inside = out + rows * stride + tl.load(tile) + columns, real & (columns < tl.load(tile + 1))
    tl.store(places, tl.load(places, inside, 0.0).to(tl.float32) + sums, inside)
