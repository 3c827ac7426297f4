"""How a step's attention is divided among the GPU's programs. A work list saves time, and changes no result.

An item is a tile of tokens and a run of positions. A token's softmax is taken over splits that depend on absolute
positions alone, and folded from left to right. So a token's first item may hold any number of splits, and each later
one holds one. The items of a token that has several leave records, which a second kernel folds.

A list is one int32 table:

    header    the number of items and of folds, and where the members and the folds start
    items     first member, number of members, first position, end position; the longest item comes first
    members   token, and its record, or DIRECT if the item gives the token's result
    folds     token, first record, number of records
"""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import runtime

# Short splits spread a short sequence over the GPU, and let samples share a short prompt. Long ones cost fewer folds.
SHORT_SPLIT = 256
LONG_SPLIT = 1024
LONG_FROM = 2048
NO_WINDOW = 1 << 30
HEADER = 4
DIRECT = -1
_RECORD_BYTES = 256 << 20  # of a step
_MOST_RECORDS = 256  # a token, on average
_RECORD_COST = 64  # positions that a tile could attend to while one of its tokens' records is written and read


class Shape(NamedTuple):
    """All that a work list needs to know of a layer."""

    groups: int
    heads: int  # a group
    size: int
    window: int | None
    dtype: torch.dtype
    rest: int = 0  # channels of a key after the `size` that are its value, in a latent cache

    @property
    def columns(self) -> int:
        return max(16, power_of_two(self.size))

    @property
    def record_floats(self) -> int:
        """For each head: the weighted values, then the peak and the mass, padded to 16 bytes."""
        return self.groups * self.heads * (self.columns + 4)

    def tile_rows(self, is_prefill: bool) -> int:
        """A row is one head of one token. Twice the rows halve the loads, but only one such program is resident."""
        if self.dtype == torch.float32:
            return 16
        if self.columns > 256:  # two sums of outputs must fit the registers
            return 32
        return 128 if is_prefill and self.columns <= 128 else 64

    def tile_tokens(self, rows: int) -> int:
        return max(1, rows // self.heads)

    def programs_per_item(self, rows: int) -> int:
        return self.groups * cdiv(self.heads, rows)

    def most_records(self, tokens: int) -> int:
        return min(_RECORD_BYTES // (4 * self.record_floats), _MOST_RECORDS * tokens)


class WorkList(NamedTuple):
    table: Tensor
    rows: int  # of a tile
    programs: int  # they take the items in turns, so any number will do
    records: int  # at most
    folds: int  # at most


WorkLists = Mapping[Shape, WorkList]


class Step(NamedTuple):
    """`AttentionMetadata` on the host. Sequences that share a block must also share all tokens before it."""

    positions: np.ndarray
    table_starts: np.ndarray
    tables: np.ndarray
    block_size: int
    window_tables: np.ndarray | None = None  # if layers with a window have their own

    def tables_for(self, shape: Shape) -> np.ndarray:
        return self.window_tables if shape.window and self.window_tables is not None else self.tables


class Plan(NamedTuple):
    items: np.ndarray
    members: np.ndarray
    folds: np.ndarray

    def table(self) -> np.ndarray:
        members_start = HEADER + self.items.size
        header = len(self.items), len(self.folds), members_start, members_start + self.members.size
        return np.concatenate([header, *(part.ravel() for part in self)], dtype=np.int32)


def resident_programs(rows: int, device: torch.device) -> int:
    return runtime.limits(device).multiprocessors * (1 if rows > 64 else 2)


def for_one_step(shapes: Iterable[Shape], step: Step, device: torch.device) -> WorkLists:
    """A program for each item, which the GPU hands out as others finish."""
    tokens = len(step.positions)
    is_prefill = 2 * int(_run_starts(step).sum()) <= tokens
    lists = {}
    for shape in shapes:
        rows = shape.tile_rows(is_prefill)
        made = plan(shape, step, rows, resident_programs(rows, device), shape.most_records(tokens))
        programs = len(made.items) * shape.programs_per_item(rows)
        records = int(made.folds[:, 2].sum())
        lists[shape] = WorkList(runtime.upload(made.table(), device), rows, programs, records, len(made.folds))
    return lists


class GraphWorkLists:
    """Lists at a fixed address, whose launches depend on the number of tokens alone."""

    def __init__(self, shapes: Iterable[Shape], max_tokens: int, device: torch.device) -> None:
        self._device = device
        self._tables = {
            shape: torch.zeros(
                HEADER + 9 * max_tokens + 6 * shape.most_records(max_tokens), dtype=torch.int32, device=device
            )
            for shape in shapes
        }
        self._kept: dict[Shape, KeptPlan] = {}

    def for_graph(self, size: int) -> WorkLists:
        lists = {}
        for shape, table in self._tables.items():
            rows = shape.tile_rows(is_prefill=False)
            lists[shape] = WorkList(table, rows, resident_programs(rows, self._device), shape.most_records(size), size)
        return lists

    def write(self, step: Step) -> None:
        """Before a replay of the graph that has as many tokens."""
        for shape, on_device in self._tables.items():
            kept = self._kept.get(shape)
            if kept is None or not kept.advance_to(step):
                work = self.for_graph(len(step.positions))[shape]
                made = plan(shape, step, work.rows, work.programs, work.records)
                kept = self._kept[shape] = KeptPlan(shape, step, made)
            runtime.upload(kept.table, self._device, on_device[: len(kept.table)])


class _Leeway(NamedTuple):
    lowest: np.ndarray  # the positions that each token may have
    highest: np.ndarray
    ends: np.ndarray  # the places in the table where an item ends with a token...
    tokens: np.ndarray  # ...and those tokens
    shared: np.ndarray  # [2, any]: places in the block tables that must have equal blocks


class KeptPlan:
    """A decode step's plan also serves later steps, until a token enters another split. Only the items' ends move."""

    def __init__(self, shape: Shape, step: Step, made: Plan) -> None:
        self.table = made.table()
        self._shape = shape
        self._step = step
        self._plan = made

    def advance_to(self, step: Step) -> bool:
        """Make `table` that of `step`, if the plan allows it."""
        if step.table_starts.tobytes() != self._step.table_starts.tobytes() or (leeway := self._leeway) is None:
            return False
        if np.count_nonzero((step.positions < leeway.lowest) | (step.positions > leeway.highest)):
            return False
        if leeway.shared.size:  # other sequences may have taken the same slots
            ours, theirs = step.tables_for(self._shape)[leeway.shared]
            if np.count_nonzero(ours != theirs):
                return False
        self.table[leeway.ends] = step.positions[leeway.tokens] + 1
        return True

    @functools.cached_property
    def _leeway(self) -> _Leeway | None:
        """None if a tile has several tokens of a sequence, or a window has begun to move."""
        step = self._step
        window = self._shape.window or NO_WINDOW
        tokens = self._plan.members[:, 0]
        first_members, sizes, _, ends = self._plan.items.T
        last_items = np.flatnonzero(ends > step.positions[tokens[first_members]])
        if sizes[last_items].max() > 1 or step.positions.max() >= window:
            return None
        splits = split_of(step.positions)
        items, lanes = _expand(sizes - 1)
        pairs = tokens[np.array([first_members[items], first_members[items] + lanes + 1])]
        return _Leeway(
            lowest=split_start(splits),
            highest=np.minimum(split_start(splits + 1), window) - 1,
            ends=HEADER + 4 * last_items + 3,
            tokens=tokens[first_members[last_items]],
            shared=step.table_starts[pairs] + (ends[items] - 1) // step.block_size,
        )


def split_of(positions: np.ndarray) -> np.ndarray:
    return np.minimum(positions, LONG_FROM) // SHORT_SPLIT + np.maximum(positions - LONG_FROM, 0) // LONG_SPLIT


def split_start(splits: np.ndarray) -> np.ndarray:
    return splits * SHORT_SPLIT + np.maximum(splits - LONG_FROM // SHORT_SPLIT, 0) * (LONG_SPLIT - SHORT_SPLIT)


def plan(shape: Shape, step: Step, rows: int, programs: int, most_records: int) -> Plan:
    """Items for `programs` that run at once, with tiles of `rows`."""
    step = step._replace(tables=step.tables_for(shape))
    tile_tokens = shape.tile_tokens(rows)
    (firsts,) = (_run_starts(step) | (step.positions % tile_tokens == 0)).nonzero()
    counts = _lengths(firsts, len(step.positions))
    positions = step.positions[firsts].astype(np.int64)
    starts = np.maximum(positions + 1 - (shape.window or NO_WINDOW), 0)
    ends = positions + counts
    shares = _shares_prefix(step, firsts, (counts == 1) & (tile_tokens > 1))

    # No item should hold up the others. A single token's records are cheap, so it is divided more finely, and most
    # finely if it is much longer than the rest, since programs take equal numbers of items.
    lengths = ends - starts
    fair_share = int(lengths.sum()) * shape.programs_per_item(rows) // programs
    usual = int(np.sort(lengths)[len(ends) * 7 // 8])
    of_single = min(fair_share // 2, max(fair_share // 8, usual))
    longest = np.maximum(np.where(counts == 1, of_single, fair_share), _RECORD_COST * counts)
    if not np.count_nonzero(shares | (lengths > longest)):  # as in most large batches
        return _undivided(firsts, counts, starts, ends)
    last_splits = split_of(ends - 1)
    while True:
        heads = np.where(lengths <= longest, last_splits, split_of(starts + longest) - 1)
        heads = np.maximum(np.where(shares, 0, heads), split_of(starts))  # the last split of each tile's first piece
        pieces = last_splits - heads + 1
        records = np.where(pieces > 1, pieces * counts, 0)
        if records.sum() <= most_records:
            break
        if shares.any():  # those with the most records go first
            shares &= 2 * pieces < pieces[shares].max()
        else:
            longest = 2 * longest

    tiles, ordinals = _expand(pieces)
    splits = heads[tiles] + ordinals
    piece_starts = np.where(ordinals == 0, starts[tiles], split_start(splits))
    piece_ends = np.minimum(ends[tiles], split_start(splits + 1))
    leaders = np.arange(len(tiles))  # the pieces that start an item
    if shares.any():
        is_shared = shares[tiles] & (splits < last_splits[tiles])
        order, leaders = _join_shared(step, firsts[tiles], splits, piece_starts, is_shared, tile_tokens)
        tiles, ordinals, piece_starts, piece_ends = (x[order] for x in (tiles, ordinals, piece_starts, piece_ends))

    first_records = records.cumsum() - records
    of_piece, lanes = _expand(counts[tiles])
    of_tile = tiles[of_piece]
    member_records = first_records[of_tile] + lanes * pieces[of_tile] + ordinals[of_piece]
    members = _columns(firsts[of_tile] + lanes, np.where(pieces[of_tile] > 1, member_records, DIRECT))
    is_fold = (ordinals[of_piece] == 0) & (pieces[of_tile] > 1)
    folds = _columns(*members[is_fold].T, pieces[of_tile[is_fold]])

    first_members = (lanes == 0).nonzero()[0][leaders]
    item_starts = np.minimum.reduceat(piece_starts, leaders)  # a window starts later for a longer sequence
    items = _columns(first_members, _lengths(first_members, len(members)), item_starts, piece_ends[leaders])
    return Plan(items[np.argsort(item_starts - piece_ends[leaders], kind="stable")], members, folds)


def _undivided(firsts: np.ndarray, counts: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Plan:
    """An item for each tile."""
    members = np.full((firsts[-1] + counts[-1], 2), DIRECT)
    members[:, 0] = np.arange(len(members))
    items = _columns(firsts, counts, starts, ends).take((starts - ends).argsort(kind="stable"), 0)
    return Plan(items, members, np.empty((0, 3), int))


def _run_starts(step: Step) -> np.ndarray:
    """Whether each token does not follow the one before it in one sequence."""
    starts = np.ones(len(step.positions), bool)
    starts[1:] = (step.table_starts[1:] != step.table_starts[:-1]) | (step.positions[1:] != step.positions[:-1] + 1)
    return starts


def _blocks(step: Step, tokens: np.ndarray, positions: np.ndarray | int) -> np.ndarray:
    return step.tables[step.table_starts[tokens] + positions // step.block_size]


def _shares_prefix(step: Step, tokens: np.ndarray, may_share: np.ndarray) -> np.ndarray:
    """Whether another of the tokens has the same first split."""
    shares = may_share & (step.positions[tokens] >= SHORT_SPLIT)
    blocks = _blocks(step, tokens[shares], SHORT_SPLIT - 1)
    order = blocks.argsort()
    in_order = blocks[order]
    (twins,) = (in_order[1:] == in_order[:-1]).nonzero()
    candidates = shares.nonzero()[0][order]
    shares[:] = False
    shares[candidates[twins]] = shares[candidates[twins + 1]] = True
    return shares


def _join_shared(
    step: Step, tokens: np.ndarray, splits: np.ndarray, starts: np.ndarray, is_shared: np.ndarray, tile_tokens: int
) -> tuple[np.ndarray, np.ndarray]:
    """An order of the pieces in which those over the same blocks are adjacent, and where in it each item starts."""
    keys = -1 - np.arange(len(tokens))
    whole = splits[is_shared]
    keys[is_shared] = whole << 32 | _blocks(step, tokens[is_shared], split_start(whole + 1) - 1)
    # An item is read through its first piece's table, and a table has no blocks before its own window.
    order = np.lexsort((starts, keys))
    runs = np.flatnonzero(np.append(True, np.diff(keys[order]) != 0))
    _, places = _expand(_lengths(runs, len(keys)))
    return order, np.flatnonzero(places % tile_tokens == 0)


def _lengths(starts: np.ndarray, end: int) -> np.ndarray:
    return np.concatenate([starts[1:], [end]]) - starts


def _columns(*columns: np.ndarray) -> np.ndarray:
    return np.array(columns).T  # in a fraction of the time of `np.stack`


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j < counts[i], in order."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
