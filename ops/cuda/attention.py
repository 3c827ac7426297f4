"""Paged attention, in one kernel for prefill and decode, which works through a list of items (see `work_lists`).

A token's softmax is taken over splits of absolute positions, which are then folded together in order. One program
may do them all, or each may have a program of its own, which other tokens may share: the bits are the same.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import latent, runtime, work_lists
from megaroll.ops.cuda.cache import PagedCache, key_offsets, store
from megaroll.ops.cuda.functions import tanh
from megaroll.ops.cuda.work_lists import Shape, WorkList, WorkLists
from megaroll.ops.interface import AttentionMetadata, CosSin, Softmax

_LOG2_E = constexpr(math.log2(math.e))
_NO_SCORE = constexpr(-1e30)  # finite, so that a split with nothing to see folds in without a NaN
_SHORT_SPLIT = constexpr(work_lists.SHORT_SPLIT)
_LONG_SPLIT = constexpr(work_lists.LONG_SPLIT)
_LONG_FROM = constexpr(work_lists.LONG_FROM)
_HEADER = constexpr(work_lists.HEADER)
_DIRECT = constexpr(work_lists.DIRECT)
_MASSES = constexpr(8)  # running sums of a row's weights: a thread's columns of a tensor-core tile repeat every 8
_LISTED_TOKENS = constexpr(32)  # by one program
_FOLDED_HEADS = constexpr(4)  # by one program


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
    if cache.latent_size:
        rotated = queries.clone(memory_format=torch.contiguous_format)
        latent.store(rotated, keys.flatten(1).contiguous(), cos_sin, cache, layer, metadata)
        return attend_stored(rotated[:, None], cache, layer, metadata, softmax, {}).flatten(1, 2)
    rotated = store(queries.unflatten(1, (cache.groups, -1)), keys, values, cos_sin, cache, layer, metadata)
    return attend_stored(rotated, cache, layer, metadata, softmax, {}).flatten(1, 2)


def attend_stored(
    queries: Tensor, cache: PagedCache, layer: int, metadata: AttentionMetadata, softmax: Softmax, lists: WorkLists
) -> Tensor:
    """`queries`, as `store` returns them, and the result are [tokens, groups, heads, size].

    If `lists` has none for this layer, the device makes a plain one.
    """
    tokens, groups, heads, key_size = queries.shape
    size = cache.latent_size or key_size
    shape = Shape(groups, heads, size, softmax.window, queries.dtype, key_size - size)
    rest_columns = max(16, power_of_two(shape.rest)) if shape.rest else 0
    work = lists.get(shape) or _whole_tiles(shape, tokens, metadata, softmax.length)
    assert softmax.scale > 0 and (softmax.length is None or shape not in lists)
    out = queries.new_empty(tokens, groups, heads, size)
    records = queries.new_empty(max(1, work.records) * shape.record_floats, dtype=torch.float32)
    row_bytes = (shape.columns + rest_columns) * queries.itemsize
    positions = 64 if row_bytes <= 256 else 32 if row_bytes <= 2048 else 16
    # Keys are found through the block table, so five stages hold three tiles of keys and values, and three hold two.
    tiles_fitting = (runtime.limits(queries.device).shared_bytes // row_bytes - 2 * work.rows) // (2 * positions)
    shared = (out, records, softmax.sinks, work.table)
    runtime.launch(
        _attend,
        (work.programs,),
        *shared,
        *(queries, cache.addresses, layer, *metadata),
        min(softmax.window or work_lists.NO_WINDOW, work_lists.NO_WINDOW),
        float(softmax.softcap or softmax.scale) * _LOG2_E.value,
        softmax.scale / softmax.softcap if softmax.softcap else None,
        GROUPS=groups,
        HEADS=heads,
        SIZE=size,
        BLOCK_SIZE=cache.block_size,
        ROWS=work.rows,
        POSITIONS=positions,
        COLUMNS=shape.columns,
        REST=shape.rest,
        REST_COLUMNS=rest_columns,
        CAUSAL=softmax.length is None,
        num_warps=8 if shape.columns > 256 else max(4, work.rows // 16),
        num_stages=5 if tiles_fitting >= 3 else 3 if tiles_fitting == 2 else 1,
    )
    grid = (work.folds, cdiv(groups * heads, _FOLDED_HEADS.value))
    runtime.launch(_fold_records, grid, *shared, HEADS=groups * heads, SIZE=size, COLUMNS=shape.columns)
    return out


def _whole_tiles(shape: Shape, tokens: int, metadata: AttentionMetadata, length: int | Tensor | None) -> WorkList:
    """An item for each tile, as suits whole sequences. The host need not know where they start."""
    rows = shape.tile_rows(is_prefill=True)
    tile_tokens = shape.tile_tokens(rows)
    table = metadata.positions.new_zeros(work_lists.HEADER + 6 * tokens)
    runtime.launch(
        _list_tiles,
        (cdiv(tokens, _LISTED_TOKENS.value),),
        *(table, metadata.positions, metadata.table_starts, tokens),
        min(shape.window or work_lists.NO_WINDOW, work_lists.NO_WINDOW),
        None if length is None else torch.zeros_like(metadata.positions) + length,
        TILE_TOKENS=tile_tokens,
        LANES=power_of_two(tile_tokens),
    )
    programs = min(tokens * shape.programs_per_item(rows), work_lists.resident_programs(rows, table.device))
    return WorkList(table, rows, programs, records=0, folds=0)


@triton.jit
def _starts_tile(
    positions: tensor, table_starts: tensor, tokens: tensor, count: tensor, TILE_TOKENS: constexpr
) -> tensor:
    """Tokens past the end count as starting one."""
    inside = (tokens > 0) & (tokens < count)
    own = tl.load(positions + tokens, inside, 0)
    same_table = tl.load(table_starts + tokens, inside, 0) == tl.load(table_starts + tokens - 1, inside, 0)
    return (own % TILE_TOKENS == 0) | (own != tl.load(positions + tokens - 1, inside, 0) + 1) | ~same_table


@triton.jit(do_not_specialize=["count", "window"], do_not_specialize_on_alignment=["positions", "table_starts"])
def _list_tiles(
    work: tensor,
    positions: tensor,
    table_starts: tensor,
    count: tensor,
    window: tensor,
    lengths: tensor,
    TILE_TOKENS: constexpr,
    LANES: constexpr,
) -> None:
    tokens = tl.program_id(0) * _LISTED_TOKENS + tl.arange(0, _LISTED_TOKENS)
    real = tokens < count
    members_start = _HEADER + 4 * count
    if tl.program_id(0) == 0:
        tl.store(work + 2, members_start)
    tl.store(work + members_start + 2 * tokens, tokens, real)
    tl.store(work + members_start + 2 * tokens + 1, _DIRECT, real)

    later = 1 + tl.arange(0, LANES)[None, :]
    is_next = _starts_tile(positions, table_starts, tokens[:, None] + later, count, TILE_TOKENS)
    sizes = tl.min(tl.where(is_next, later, TILE_TOKENS), 1)
    starts = real & _starts_tile(positions, table_starts, tokens, count, TILE_TOKENS)
    first_item = tl.atomic_add(work, tl.sum(starts.to(tl.int32), 0), sem="relaxed")
    items = work + _HEADER + 4 * (first_item + tl.cumsum(starts.to(tl.int32), 0) - 1)
    own = tl.load(positions + tokens, real, 0)
    tl.store(items, tokens, starts)
    tl.store(items + 1, sizes, starts)
    tl.store(items + 2, tl.maximum(own + 1 - window, 0), starts)
    tl.store(items + 3, own + sizes if lengths is None else tl.load(lengths + tokens, real, 0), starts)


@triton.jit
def _halved(x: tensor, COLUMNS: constexpr) -> tensor:
    """Add the second half of each row to the first until COLUMNS are left. The order of `tl.sum` is not ours to fix."""
    for _ in tl.static_range(8):
        if x.shape[1] > COLUMNS:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return x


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


@triton.jit
def _softmax_over(
    query: tensor,
    query_rest: tensor,
    own: tensor,
    cache: tensor,
    table: tensor,
    group: tensor,
    start: tensor,
    end: tensor,
    window: tensor,
    scale: tensor,
    tanh_scale: tensor,
    GROUPS: constexpr,
    SIZE: constexpr,
    BLOCK_SIZE: constexpr,
    POSITIONS: constexpr,
    REST: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """The peak, mass and weighted values of each row, over the positions from `start` to `end` that it can see."""
    ROWS: constexpr = query.shape[0]
    columns = tl.arange(0, query.shape[1])[None, :]
    all_see_from, all_see_to = tl.max(own, 0) + 1 - window, tl.min(own, 0) + 1
    peak, mass = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros(query.shape, tl.float32)
    split_peak, split_masses, split_total = peak, tl.zeros((ROWS, _MASSES), tl.float32), total
    lanes = tl.arange(0, POSITIONS)
    # One loop over all the splits, so that the loads run ahead across their borders.
    for at in tl.range(start // POSITIONS * POSITIONS, end, POSITIONS, disable_licm=True):
        # Slots past the end may hold anything, and a weight of zero would not hide a NaN.
        stored = (lanes >= start - at) & (lanes < end - at)
        if POSITIONS % BLOCK_SIZE == 0:  # a lane then keeps its place in the blocks
            slots = key_offsets(table + at // BLOCK_SIZE, lanes, group, stored, GROUPS, SIZE, BLOCK_SIZE, REST)
        else:
            slots = key_offsets(table, at + lanes, group, stored, GROUPS, SIZE, BLOCK_SIZE, REST)
        keys, wanted = cache + slots[:, None] + columns, stored[:, None] & (columns < SIZE)
        key = tl.load(keys, wanted, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if REST > 0:  # apart, since a tile's width is a power of two
            rest = tl.arange(0, query_rest.shape[1])[None, :]
            key_rest = tl.load(cache + slots[:, None] + SIZE + rest, stored[:, None] & (rest < REST), 0.0)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        # Here, and not at the end of the loop, where the compiler would have to wait for each tensor-core instruction.
        if at & (tl.where(at < _LONG_FROM, _SHORT_SPLIT, _LONG_SPLIT) - 1) == 0:
            peak, mass, total = _fold(peak, mass, total, split_peak, tl.sum(_halved(split_masses, 2), 1), split_total)
            split_peak = tl.full((ROWS,), _NO_SCORE, tl.float32)  # which scales the split's sums to zero below
        if tanh_scale is not None:  # `scale` is then the cap
            scores = tanh(scores * tanh_scale)
        if (at < all_see_from) | (at + POSITIONS > all_see_to):
            behind = (own - at)[:, None] - lanes[None, :]
            scores = tl.where(behind.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
        joint = tl.maximum(split_peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -joint[:, None]))
        kept = tl.where(split_peak == _NO_SCORE, 0.0, tl.exp2(split_peak - joint))[:, None]
        split_peak, split_masses = joint, tl.fma(split_masses, kept, _halved(weights, _MASSES))
        values = key if REST > 0 else tl.load(keys + BLOCK_SIZE * SIZE, wanted, 0.0)
        split_total = tl.dot(weights.to(values.dtype), values, split_total * kept, input_precision="ieee")
    return _fold(peak, mass, total, split_peak, tl.sum(_halved(split_masses, 2), 1), split_total)


@triton.jit
def _place_in_turn(turn: tensor) -> tensor:
    """The programs take items back and forth, so that the one with the longest gets a short one next."""
    return tl.where(turn % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))


@triton.jit
def _rows_of(
    first_member: tensor, count: tensor, part: tensor, GROUPS: constexpr, HEADS: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Each row's member and head, and whether it is real. A row that is not repeats the last member."""
    TILE_HEADS: constexpr = HEADS if HEADS < ROWS else ROWS
    lanes = tl.arange(0, ROWS)
    heads = part // GROUPS * TILE_HEADS + lanes % TILE_HEADS
    members = first_member + 2 * tl.minimum(lanes // TILE_HEADS, count - 1)
    return members, part % GROUPS * HEADS + heads, (lanes // TILE_HEADS < count) & (heads < HEADS)


@triton.jit(
    do_not_specialize=["window", "layer"],
    do_not_specialize_on_alignment=["sinks", "positions", "table_starts", "tables"],
)
def _attend(
    out: tensor,
    records: tensor,
    sinks: tensor,
    work: tensor,
    queries: tensor,
    addresses: tensor,
    layer: tensor,
    positions: tensor,
    table_starts: tensor,
    tables: tensor,
    window: tensor,
    scale: tensor,
    tanh_scale: tensor,
    GROUPS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    BLOCK_SIZE: constexpr,
    ROWS: constexpr,
    POSITIONS: constexpr,
    COLUMNS: constexpr,
    REST: constexpr,
    REST_COLUMNS: constexpr,
    CAUSAL: constexpr,
) -> None:
    """A tile's rows are the heads of one group, for each of an item's tokens."""
    PARTS: constexpr = GROUPS * ((HEADS + ROWS - 1) // ROWS)
    programs, columns = tl.num_programs(0), tl.arange(0, COLUMNS)[None, :]
    cache = tl.multiple_of(tl.load(addresses + layer).to(queries.dtype), 16)
    count = tl.load(work) * PARTS
    turns = count // programs
    turns += (_place_in_turn(turns) < count % programs).to(tl.int32)
    # What the compiler moves out of the loops takes registers that the two softmaxes need.
    for turn in tl.range(turns, disable_licm=True):
        index = turn * programs + _place_in_turn(turn)
        item, part = work + _HEADER + 4 * (index // PARTS), index % PARTS
        first_member, size = work + tl.load(work + 2) + 2 * tl.load(item), tl.load(item + 1)
        members, heads, real = _rows_of(first_member, size, part, GROUPS, HEADS, ROWS)
        tokens = tl.load(members)
        own = tl.load(positions + tokens)
        if not CAUSAL:  # every token sees what the last one does
            own = tl.full((ROWS,), -1, tl.int32) + tl.load(item + 3)
        rows = tokens.to(tl.int64) * (GROUPS * HEADS) + heads
        sources = queries + rows[:, None] * (SIZE + REST)
        query = tl.load(sources + columns, real[:, None] & (columns < SIZE), 0.0)
        query_rest = query
        if REST > 0:
            rest = tl.arange(0, REST_COLUMNS)[None, :]
            query_rest = tl.load(sources + SIZE + rest, real[:, None] & (rest < REST), 0.0)
        table = tables + tl.load(table_starts + tl.load(first_member))
        start, end = tl.load(item + 2), tl.load(item + 3)
        group = part % GROUPS
        peak, mass, total = _softmax_over(
            query,
            query_rest,
            own,
            cache,
            table,
            group,
            start,
            end,
            window,
            scale,
            tanh_scale,
            GROUPS,
            SIZE,
            BLOCK_SIZE,
            POSITIONS,
            REST,
        )

        # Found again, for the same reason.
        members, heads, real = _rows_of(first_member, tl.load(item + 1, volatile=True), part, GROUPS, HEADS, ROWS)
        if tl.load(first_member + 1) == _DIRECT:
            rows = tl.load(members).to(tl.int64) * (GROUPS * HEADS) + heads
            result = _finish(peak, mass, total, sinks, heads, real)
            tl.store(out + rows[:, None] * SIZE + columns, result, real[:, None] & (columns < SIZE))
        else:
            record = records + (tl.load(members + 1) * (GROUPS * HEADS) + heads) * (COLUMNS + 4)
            tl.store(record[:, None] + columns, total, real[:, None])
            tl.store(record + COLUMNS, peak, real)
            tl.store(record + COLUMNS + 1, mass, real)


@triton.jit(do_not_specialize_on_alignment=["sinks"])
def _fold_records(
    out: tensor, records: tensor, sinks: tensor, work: tensor, HEADS: constexpr, SIZE: constexpr, COLUMNS: constexpr
) -> None:
    if tl.program_id(0) >= tl.load(work + 1):
        return
    fold = work + tl.load(work + 3) + 3 * tl.program_id(0)
    heads, columns = tl.program_id(1) * _FOLDED_HEADS + tl.arange(0, _FOLDED_HEADS), tl.arange(0, COLUMNS)[None, :]
    real, first = heads < HEADS, tl.load(fold + 1)
    peak, mass = tl.full((_FOLDED_HEADS,), _NO_SCORE, tl.float32), tl.zeros((_FOLDED_HEADS,), tl.float32)
    total = tl.zeros((_FOLDED_HEADS, COLUMNS), tl.float32)
    for index in tl.range(first, first + tl.load(fold + 2), num_stages=4):
        record = records + (index * HEADS + heads) * (COLUMNS + 4)
        split_peak, split_mass = tl.load(record + COLUMNS, real, 0.0), tl.load(record + COLUMNS + 1, real, 0.0)
        split_total = tl.load(record[:, None] + columns, real[:, None], 0.0)
        peak, mass, total = _fold(peak, mass, total, split_peak, split_mass, split_total)
    places = (tl.load(fold).to(tl.int64) * HEADS + heads)[:, None] * SIZE + columns
    tl.store(out + places, _finish(peak, mass, total, sinks, heads, real), real[:, None] & (columns < SIZE))
