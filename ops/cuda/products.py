"""Matrix products whose rows do not depend on the batch, on weights that are read where they lie.

An output is one chain of multiply-adds through each leaf of the inputs, and the leaves meet in a balanced tree.
Tile sizes decide only which program works on a chain. The weights are the left operand, so that a single token and a
full tile use the same tensor-core instruction: Hopper's needs 64 rows, but takes few columns.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.functions import applied, gated, rounded
from megaroll.ops.cuda.rowwise import activation_settings, add_and_normalize
from megaroll.ops.interface import Activation
from megaroll.ops.reference import PlainMatrix

_MOST_LEAVES = 4  # in one program of a full tile: a deeper tree would need more registers than a multiprocessor has
SHORT_SUM = 2048  # inputs. Up to here, a large product on tensor cores has one part


class Stack:
    """Tensors of one shape, one for each expert, as a table of their addresses. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        first = tensors[0]
        self.like = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
        assert all(
            (each.shape, each.stride(), each.dtype) == (first.shape, first.stride(), first.dtype) for each in tensors
        )
        addresses = [each.data_ptr() for each in tensors]
        self.aligned = not any(address % 16 for address in addresses)
        self.addresses = runtime.upload(np.array(addresses, np.int64), first.device)


class Routed(NamedTuple):
    """Expert e has `counts[e]` of the rows. Unless `members` lists them, the rows are sorted by expert."""

    counts: Tensor
    scales: Tensor | None = None  # [rows]: multiplies each row after the activation
    members: Tensor | None = None  # int32 [experts, capacity]. A row that no expert has stays unwritten
    copies: int = 1  # consecutive rows that read the same row of the input
    ranks: int = 1  # about one in so many rows is for these experts


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    parts: int


def linear(x: Tensor, matrix: PlainMatrix, bias: Tensor | None = None, leaves: int = 1, wide: bool = False) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    dtype = torch.float32 if wide else x.dtype
    if leaves == 1:
        out = multiply(rows, matrix.weight, bias, dtype=dtype)[0]
    else:
        out = add_parts(multiply(rows, matrix.weight, leaves=leaves, dtype=torch.float32), dtype, bias)
    return out.view(*x.shape[:-1], out.shape[1])


def add_parts(parts: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    if len(parts) == 1 and bias is None:
        return parts[0].to(dtype)
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    add_and_normalize(parts, bias, total=out)
    return out


def multiply(
    x: Tensor,
    weight: Tensor | Stack,
    bias: Tensor | Stack | None = None,
    *,
    dtype: torch.dtype,
    leaves: int = 1,
    activation: Activation | None = None,
    routed: Routed | None = None,
) -> Tensor:
    """[rows, inputs] to [parts, rows, outputs]: subtrees of the sum, which `add_parts` finishes. One leaf is one part.

    Several parts are float32, whatever `dtype` is.
    With an activation, the product is rounded to `dtype` before and after the bias, as in Megatron's MLP.
    """
    matrix = weight.like if isinstance(weight, Stack) else weight
    rows = len(x) * (1 if routed is None else routed.copies)
    inputs = x.shape[1]
    is_gated = activation is not None and activation.gated
    assert matrix.shape[1] == inputs > 0 and inputs % leaves == 0 and (matrix.stride(1) == 1 or inputs == 1)
    assert leaves == 1 or (bias is None and activation is None)
    assert all(part.like.dtype == x.dtype for part in (weight, bias) if isinstance(part, Stack))
    outputs = len(matrix) // (2 if is_gated else 1)
    experts = 1 if routed is None else len(routed.counts)
    members = None if routed is None else routed.members
    tile = _tile_for(x, matrix, leaves, is_gated, routed)
    # A program with no tile still holds up a multiprocessor. So there are enough for twice this rank's share of the
    # rows, and they repeat if it gets more.
    repeats = routed is not None and routed.ranks > 2
    likely = cdiv(2 * rows, routed.ranks) if routed is not None and repeats else rows
    token_tiles = cdiv(rows, tile.tokens) if routed is None else min(rows, likely // tile.tokens + experts)
    unit = math.gcd(inputs // leaves, tile.inputs)  # tells the compiler how well the leaves are aligned
    out = x.new_empty(tile.parts, rows, outputs, dtype=dtype if tile.parts == 1 else torch.float32)
    runtime.launch(
        _multiply,
        (token_tiles * cdiv(outputs, tile.outputs), tile.parts),
        x.contiguous(),
        *(part.addresses if isinstance(part, Stack) else part for part in (weight, bias)),
        *((None, None) if routed is None else (routed.counts, routed.scales)),
        *(members, 0 if members is None else members.stride(0)),
        *(out, rows, token_tiles, experts, outputs, inputs, matrix.stride(0), inputs // leaves // unit),
        **activation_settings(activation),
        COPIES=1 if routed is None else routed.copies,
        REPEATS=repeats,
        LEAVES=leaves // tile.parts,
        UNIT=unit,
        EXPERTS=power_of_two(experts),
        ALIGNED=isinstance(weight, Stack) and weight.aligned,
        TOKENS=tile.tokens,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _tile_for(x: Tensor, matrix: Tensor, leaves: int, is_gated: bool, routed: Routed | None) -> _Tile:
    rows = len(x)
    outputs = len(matrix) // (2 if is_gated else 1)
    if routed is not None:
        experts = len(routed.counts)
        ours = cdiv(rows * routed.copies, routed.ranks)
        rows = cdiv(2 * ours, experts)  # twice the mean, since routing is uneven
        outputs *= min(experts, ours)
    on_tensor_cores = x.dtype == matrix.dtype != torch.float32
    return _choose_tile(power_of_two(rows), outputs, x.shape[1], leaves, is_gated, on_tensor_cores, x.device)


@functools.lru_cache(maxsize=4096)
def _choose_tile(
    rows: int, outputs: int, inputs: int, leaves: int, is_gated: bool, on_tensor_cores: bool, device: torch.device
) -> _Tile:
    multiprocessors, shared_bytes = runtime.limits(device)
    if not on_tensor_cores:
        tokens = 16 if rows <= 32 else 64
        width = 64
        depth = 32
        stages = 3
    elif rows <= 64:  # bound by memory: narrow tiles, with many loads under way
        tokens = max(16, rows)
        width = 64
        depth = 64 if is_gated else 128
        stages = 5 if rows <= 16 else 4
    elif rows * outputs * leaves < 128 * 128 * multiprocessors * 3 // 4:
        tokens = 64
        width = 64
        depth = 64
        stages = 4
    else:
        roomy = not is_gated and leaves == 1 and rows >= 256 and rows * outputs >= 4 * 256 * 128 * multiprocessors
        tokens = 256 if roomy else 128
        width = 128
        depth = 64
        stages = 4
    parts = cdiv(leaves, _MOST_LEAVES)
    # Float32 parts of a short sum take longer to write than to compute. Half a tile has the registers for all leaves.
    if parts > 1 and on_tensor_cores and inputs <= SHORT_SUM:
        tokens = min(tokens, 64)
        parts = 1
    if (whole := math.gcd(inputs // leaves, depth)) >= 32:  # so that no leaf ends in a half-empty step
        stages = min(8, stages * depth // whole)
        depth = whole
    programs = cdiv(rows, tokens) * cdiv(outputs, width)
    resident = 1 if width == 128 else 2  # programs on a multiprocessor
    while parts < leaves and 2 * parts * programs <= multiprocessors * resident:
        parts *= 2
    stage_bytes = (tokens + width * (2 if is_gated else 1)) * depth * (2 if on_tensor_cores else 4)
    stages = min(stages, max(2, (shared_bytes - 1024) // resident // stage_bytes))
    return _Tile(tokens, width, depth, 8 if width == 128 else 4, stages, parts)


@triton.jit
def _expert_rows(sizes: tensor, tile: tensor, TOKENS: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """The expert of a tile, the tile's first sorted row, and the start and the end of that expert's."""
    each = tl.arange(0, sizes.shape[0])
    tiles = (sizes + TOKENS - 1) // TOKENS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    first = tl.sum(tl.where(before, sizes - tiles * TOKENS, 0), 0) + tile * TOKENS
    return expert, first, tl.sum(tl.where(before, sizes, 0), 0), tl.sum(tl.where(each <= expert, sizes, 0), 0)


@triton.jit
def accumulate(weights: tensor, x: tensor, sums: tensor) -> tensor:
    if weights.dtype == x.dtype and x.dtype != tl.float32:
        sums = tl.dot(weights, x, sums)
    else:
        sums = tl.dot(weights.to(tl.float32), x.to(tl.float32), sums, input_precision="ieee")
    return sums


@triton.jit
def _biased(sums: tensor, bias: tensor, columns: tensor, inside: tensor, DTYPE: constexpr) -> tensor:
    sums = rounded(sums, DTYPE)
    if bias is not None:
        sums = rounded(sums + tl.load(bias + columns, inside, 0.0).to(tl.float32), DTYPE)
    return sums


# With the leaf's size unknown, no loop is ever folded away, which would let the compiler merge a leaf into its sibling.
@triton.jit(
    do_not_specialize=["capacity", "rows", "token_tiles", "experts", "leaf_units"],
    do_not_specialize_on_alignment=["counts"],
)
def _multiply(
    x: tensor,
    weight: tensor,
    bias: tensor,
    counts: tensor,
    scales: tensor,
    members: tensor,
    capacity: tensor,
    out: tensor,
    rows: tensor,
    token_tiles: tensor,
    experts: tensor,
    outputs: tensor,
    inputs: tensor,
    weight_stride: tensor,
    leaf_units: tensor,
    clamp: tensor,
    offset: tensor,
    FUNCTION: constexpr,
    GATED: constexpr,
    COPIES: constexpr,
    REPEATS: constexpr,
    LEAVES: constexpr,
    UNIT: constexpr,
    EXPERTS: constexpr,
    ALIGNED: constexpr,
    TOKENS: constexpr,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
) -> None:
    # Programs go through bands of 8 token tiles, so that those that run together share operands in the L2 cache.
    band_programs = 8 * ((outputs + OUTPUTS - 1) // OUTPUTS)
    band, place = tl.program_id(0) // band_programs * 8, tl.program_id(0) % band_programs
    height = tl.minimum(token_tiles - band, 8)
    first_tile = band + place % height
    turns = 1  # as a constant, it leaves no loop
    if counts is not None:
        sizes = tl.load(counts + tl.arange(0, EXPERTS), tl.arange(0, EXPERTS) < experts, 0).to(tl.int32)
        num_tiles = tl.sum((sizes + TOKENS - 1) // TOKENS, 0)
        if first_tile >= num_tiles:
            return
        if REPEATS:
            turns = (num_tiles - first_tile + token_tiles - 1) // token_tiles

    DTYPE: constexpr = out.dtype.element_ty
    for turn in range(turns):
        first_row, end_row, matrix, biases = first_tile * TOKENS, rows, weight, bias
        if counts is not None:
            expert, first_row, start_row, end_row = _expert_rows(sizes, first_tile + turn * token_tiles, TOKENS)
            matrix = tl.load(weight + expert).to(x.dtype)
            if ALIGNED:
                matrix = tl.multiple_of(matrix, 16)
            if bias is not None:
                biases = tl.load(bias + expert).to(x.dtype)

        tokens = first_row + tl.arange(0, TOKENS)[None, :]
        columns = place // height * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        real_tokens, real_columns = tokens < end_row, columns < outputs
        if members is not None:
            tokens = tl.load(members + expert.to(tl.int64) * capacity + (tokens - start_row), real_tokens, 0)
        depths, leaf_size = tl.arange(0, INPUTS), leaf_units * UNIT
        first_input = tl.program_id(1) * LEAVES * leaf_size
        x_tile = x + (tokens // COPIES).to(tl.int64) * inputs + first_input + depths[:, None]
        weight_tile = matrix + columns.to(tl.int64) * weight_stride + first_input + depths[None, :]
        up_offset = tl.cast(outputs, tl.int64) * weight_stride

        sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        ups, pair, quad, half = sums, sums, sums, sums
        # If the loop might not run, ptxas under Triton 3.6 waits for each tensor-core instruction of a float32 result.
        steps = tl.maximum((leaf_size + INPUTS - 1) // INPUTS, 1)
        # One loop over all the leaves, so that the loads run ahead across their borders.
        for step in range(LEAVES * steps):
            if UNIT == INPUTS:
                at, x_mask, weight_mask = step * INPUTS, real_tokens, real_columns
            else:
                at = step // steps * leaf_size + step % steps * INPUTS
                within = step % steps * INPUTS + depths < leaf_size
                x_mask, weight_mask = real_tokens & within[:, None], real_columns & within[None, :]
            values = tl.load(x_tile + at, x_mask, 0.0)
            sums = accumulate(tl.load(weight_tile + at, weight_mask, 0.0), values, sums)
            if GATED:
                ups = accumulate(tl.load(weight_tile + up_offset + at, weight_mask, 0.0), values, ups)
            if LEAVES > 1:  # noqa: SIM102 (this one is decided when compiling)
                if (step + 1) % steps == 0:
                    pair += sums
                    # Plain zeros would become a select, which the compiler puts before its wait for the product.
                    sums *= 0.0
                    if LEAVES > 2:  # noqa: SIM102
                        if (step + 1) % (2 * steps) == 0:
                            quad += pair
                            pair = tl.zeros((OUTPUTS, TOKENS), tl.float32)
                            if LEAVES > 4:  # noqa: SIM102
                                if step + 1 == 4 * steps:
                                    half = quad
                                    quad = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        if LEAVES > 4:
            sums = half + quad
        elif LEAVES > 2:
            sums = quad
        elif LEAVES > 1:
            sums = pair

        if FUNCTION is not None:
            sums = _biased(sums, biases, columns, real_columns, DTYPE)
            if GATED:
                sums = gated(
                    sums, _biased(ups, biases, outputs + columns, real_columns, DTYPE), clamp, offset, FUNCTION, DTYPE
                )
            else:
                sums = applied(sums, FUNCTION)
        elif bias is not None:
            sums += tl.load(biases + columns, real_columns, 0.0).to(tl.float32)
        if scales is not None:
            sums = rounded(sums, DTYPE) * tl.load(scales + tokens, real_tokens, 0.0).to(tl.float32)
        out_rows = tl.program_id(1).to(tl.int64) * rows + tokens
        tl.store(out + out_rows * outputs + columns, sums, real_tokens & real_columns)
