"""Paged attention, in one kernel and one tile shape for prefill and decode.

A token's softmax is taken over splits of SPLIT absolute positions, which are then folded together in order. One program
may do them all, or each may have a program of its own when tokens are too few to fill the GPU: the bits are the same.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.cache import PagedCache, key_offsets, store
from megaroll.ops.cuda.functions import row_sums
from megaroll.ops.interface import AttentionMetadata, CosSin, Softmax

SPLIT = 256
_SCRATCH_BYTES = 256 << 20
_LOG2_E = constexpr(math.log2(math.e))
_NO_SCORE = constexpr(-1e30)  # finite, so that a split with nothing to see folds in without a NaN


class Hints(NamedTuple):
    """What the host knows of a step. It saves time, and changes no result."""

    tiles: Tensor | None = None  # int32: includes every token that `first_tokens` gives
    length: int | None = None  # no position reaches it


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    cache: PagedCache,
    layer: int,
    metadata: AttentionMetadata,
    softmax: Softmax,
) -> Tensor:
    rotated = store(queries.unflatten(1, (cache.groups, -1)), keys, values, cos_sin, cache, layer, metadata)
    return attend_stored(rotated, cache, layer, metadata, softmax, Hints()).flatten(1, 2)


def first_tokens(positions: np.ndarray, table_starts: np.ndarray, heads: int, dtype: torch.dtype) -> np.ndarray:
    """The tokens that start a tile, with `heads` query heads a group."""
    starts = positions % max(1, _tile_rows(dtype) // heads) == 0
    starts[0] = True
    starts[1:] |= (table_starts[1:] != table_starts[:-1]) | (positions[1:] != positions[:-1] + 1)
    return np.flatnonzero(starts).astype(np.int32)


def worth_splitting(programs: int, device: torch.device) -> bool:
    return programs < 4 * runtime.limits(device).multiprocessors


def attend_stored(
    queries: Tensor, cache: PagedCache, layer: int, metadata: AttentionMetadata, softmax: Softmax, hints: Hints
) -> Tensor:
    """`queries`, as `store` returns them, and the result are [tokens, groups, heads, size]."""
    tokens, groups, heads, size = queries.shape
    device = queries.device
    tiles = torch.arange(tokens, dtype=torch.int32, device=device) if hints.tiles is None else hints.tiles
    rows = _tile_rows(queries.dtype)
    columns = max(16, power_of_two(size))
    limits = runtime.limits(device)
    programs = groups * cdiv(heads, rows)
    splits = 1 if softmax.length else cdiv(hints.length or 1, SPLIT)
    scratch_floats = tokens * groups * heads * splits * (columns + 4)
    if not worth_splitting(len(tiles) * programs, device) or 4 * scratch_floats > _SCRATCH_BYTES:
        splits = 1
    out = torch.empty_like(queries)
    scratch = queries.new_empty(scratch_floats if splits > 1 else 4, dtype=torch.float32)
    window = min(softmax.window or 1 << 30, 1 << 30)
    positions = 64 if columns * queries.itemsize <= 256 else 32
    # Keys are found through the block table, so five stages hold three tiles of keys and values, and three hold two.
    tiles_fitting = (limits.shared_bytes // (columns * queries.itemsize) - 2 * rows) // (2 * positions)
    shared = (out, scratch, softmax.sinks, metadata.positions, splits, window)
    runtime.launch(
        _attend,
        (len(tiles), programs, splits),
        *shared,
        *(queries, cache.addresses, layer, tiles, metadata.table_starts, metadata.tables, tokens),
        float(softmax.scale) * _LOG2_E.value,
        GROUPS=groups,
        HEADS=heads,
        SIZE=size,
        BLOCK_SIZE=cache.block_size,
        ROWS=rows,
        POSITIONS=positions,
        COLUMNS=columns,
        SPLIT=SPLIT,
        LENGTH=softmax.length or 0,
        num_stages=5 if tiles_fitting >= 3 else 3 if tiles_fitting == 2 else 1,
    )
    if splits > 1:
        grid = (tokens, cdiv(groups * heads, 4))
        runtime.launch(_fold_splits, grid, *shared, HEADS=groups * heads, SIZE=size, COLUMNS=columns, SPLIT=SPLIT)
    return out


def _tile_rows(dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else 64


@triton.jit
def _fold(
    peak: tensor, mass: tensor, total: tensor, other_peak: tensor, other_mass: tensor, other_total: tensor
) -> tuple[tensor, tensor, tensor]:
    """Join two softmaxes. An empty one leaves the other's bits as they are."""
    joint = tl.maximum(peak, other_peak)
    ours, theirs = tl.exp2(peak - joint), tl.exp2(other_peak - joint)
    return joint, mass * ours + other_mass * theirs, total * ours[:, None] + other_total * theirs[:, None]


@triton.jit
def _finish(peak: tensor, mass: tensor, total: tensor, sinks: tensor, heads: tensor, real: tensor) -> tensor:
    if sinks is not None:
        sink = tl.load(sinks + heads, real, 0.0).to(tl.float32) * _LOG2_E
        peak, mass, total = _fold(peak, mass, total, sink, 1.0, tl.zeros(total.shape, tl.float32))
    return total * (1 / tl.where(real, mass, 1.0))[:, None]


@triton.jit(
    do_not_specialize=["splits", "window", "layer", "count"],
    do_not_specialize_on_alignment=["sinks", "positions", "tiles", "table_starts", "tables"],
)
def _attend(
    out: tensor,
    scratch: tensor,
    sinks: tensor,
    positions: tensor,
    splits: tensor,
    window: tensor,
    queries: tensor,
    addresses: tensor,
    layer: tensor,
    tiles: tensor,
    table_starts: tensor,
    tables: tensor,
    count: tensor,
    scale: tensor,
    GROUPS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    BLOCK_SIZE: constexpr,
    ROWS: constexpr,
    POSITIONS: constexpr,
    COLUMNS: constexpr,
    SPLIT: constexpr,
    LENGTH: constexpr,
) -> None:
    """A tile's rows are the heads of one group, for some consecutive tokens of one sequence."""
    TILE_HEADS: constexpr = HEADS if HEADS < ROWS else ROWS
    TILE_TOKENS: constexpr = ROWS // TILE_HEADS
    token = tl.load(tiles + tl.program_id(0))
    first, table_start = tl.load(positions + token), tl.load(table_starts + token)
    follows = tl.load(table_starts + token - 1, token > 0, -1) == table_start
    if follows & (tl.load(positions + token - 1, token > 0, -1) == first - 1) & (first % TILE_TOKENS != 0):
        return

    lanes, group = tl.arange(0, ROWS), tl.program_id(1) % GROUPS
    later, heads = lanes // TILE_HEADS, tl.program_id(1) // GROUPS * TILE_HEADS + lanes % TILE_HEADS
    real = (later < TILE_TOKENS - first % TILE_TOKENS) & (token + later < count) & (heads < HEADS)
    real &= tl.load(table_starts + token + later, real, -1) == table_start
    real &= tl.load(positions + token + later, real, -1) == first + later
    own = tl.where(real, first + later, -1)
    if LENGTH > 0:  # every token sees what the last one does
        own = tl.where(real, LENGTH - 1, -1)
    start, end = tl.maximum(first + 1 - window, 0), tl.max(own, 0) + 1
    if splits > 1:
        start, end = tl.maximum(start, tl.program_id(2) * SPLIT), tl.minimum(end, tl.program_id(2) * SPLIT + SPLIT)
    if start >= end:
        return

    columns, heads = tl.arange(0, COLUMNS)[None, :], group * HEADS + heads
    rows = (token + later).to(tl.int64) * (GROUPS * HEADS) + heads
    inside = real[:, None] & (columns < SIZE)
    query = tl.load(queries + rows[:, None] * SIZE + columns, inside, 0.0)
    cache = tl.multiple_of(tl.load(addresses + layer).to(queries.dtype), 16)
    no_peak, no_mass = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    peak, mass, total = no_peak, no_mass, tl.zeros((ROWS, COLUMNS), tl.float32)
    for split in range(start // SPLIT * SPLIT, end, SPLIT):
        split_peak, split_mass, split_total = no_peak, no_mass, tl.zeros((ROWS, COLUMNS), tl.float32)
        for at in range(tl.maximum(split, start // POSITIONS * POSITIONS), tl.minimum(split + SPLIT, end), POSITIONS):
            seen = at + tl.arange(0, POSITIONS)
            # Slots past the end may hold anything, and a weight of zero would not hide a NaN.
            stored = (seen >= start) & (seen < end)
            slots = key_offsets(tables + table_start, seen, group, stored, GROUPS, SIZE, BLOCK_SIZE)
            keys, wanted = cache + slots[:, None] + columns, stored[:, None] & (columns < SIZE)
            scores = tl.dot(query, tl.trans(tl.load(keys, wanted, 0.0)), input_precision="ieee") * scale
            visible = (seen[None, :] <= own[:, None]) & (seen[None, :] > own[:, None] - window)
            scores = tl.where(visible, scores, float("-inf"))
            joint = tl.maximum(split_peak, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - joint[:, None]), tl.exp2(split_peak - joint)
            # On tensor cores the tile's shape alone fixes the order of a row's sum.
            added = tl.sum(row_sums(weights) if query.dtype == tl.float32 else weights, 1)
            split_peak, split_mass = joint, split_mass * kept + added
            values = tl.load(keys + BLOCK_SIZE * SIZE, wanted, 0.0)
            split_total = tl.dot(weights.to(values.dtype), values, split_total * kept[:, None], input_precision="ieee")
        peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)

    if splits > 1:
        records = scratch + (rows * splits + tl.program_id(2)) * (COLUMNS + 4)
        tl.store(records[:, None] + columns, total, real[:, None])
        tl.store(records + COLUMNS, peak, real)
        tl.store(records + COLUMNS + 1, mass, real)
    else:
        tl.store(out + rows[:, None] * SIZE + columns, _finish(peak, mass, total, sinks, heads, real), inside)


@triton.jit(do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["sinks", "positions"])
def _fold_splits(
    out: tensor,
    scratch: tensor,
    sinks: tensor,
    positions: tensor,
    splits: tensor,
    window: tensor,
    HEADS: constexpr,
    SIZE: constexpr,
    COLUMNS: constexpr,
    SPLIT: constexpr,
) -> None:
    heads, columns = tl.program_id(1) * 4 + tl.arange(0, 4), tl.arange(0, COLUMNS)[None, :]
    real, rows = heads < HEADS, tl.program_id(0).to(tl.int64) * HEADS + heads
    own = tl.load(positions + tl.program_id(0))
    peak, mass = tl.full((4,), _NO_SCORE, tl.float32), tl.zeros((4,), tl.float32)
    total = tl.zeros((4, COLUMNS), tl.float32)
    for split in tl.range(tl.maximum(own + 1 - window, 0) // SPLIT, own // SPLIT + 1, num_stages=4):
        records = scratch + (rows * splits + split) * (COLUMNS + 4)
        split_peak, split_mass = tl.load(records + COLUMNS, real, 0.0), tl.load(records + COLUMNS + 1, real, 0.0)
        split_total = tl.load(records[:, None] + columns, real[:, None], 0.0)
        peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)
    result = _finish(peak, mass, total, sinks, heads, real)
    tl.store(out + rows[:, None] * SIZE + columns, result, real[:, None] & (columns < SIZE))
