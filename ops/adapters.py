"""LoRA adapters as the kernels read them: each slot's factors for one layer, and the rows that use each slot."""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.rounding import cdiv, power_of_two, round_up

RANK_TILE = 16
GROUP_ROWS = 16
MAX_PARTS = 3
NO_SLOT = -1
FACTORS_WORDS = 4 + 2 * MAX_PARTS  # `Factors` in csrc/abi.h


class Part(NamedTuple):
    """What an adapter adds to one projection of a fused layer. A rank of 0 adds nothing."""

    first_rank: int = 0
    rank: int = 0
    scale: float = 0.0


class LowRank(NamedTuple):
    """Output o, of part p, gains `p.scale * b[o, :p.rank] @ (a @ x)[p.first_rank:][:p.rank]`."""

    a: Tensor  # [ranks of all parts, inputs]
    b: Tensor  # [outputs, largest rank]
    parts: tuple[Part, ...]


class Bank:
    """One layer's factors in every slot. Its tables keep their addresses, so recordings and graphs outlive a load."""

    def __init__(
        self, output_parts: np.ndarray, inputs: int, num_slots: int, max_ranks: int, tile: int, device: torch.device
    ) -> None:
        """`output_parts` has each output's part, `max_ranks` is for all parts, and `tile` is `ADAPTER_TILE`."""
        self.inputs = inputs
        self.outputs = len(output_parts)
        self.tile = tile
        self.width = round_up(max_ranks, RANK_TILE)  # of the intermediate
        borders = [0, *(np.flatnonzero(np.diff(output_parts)) + 1).tolist(), self.outputs]
        tiles = [
            (first, min(tile, end - first), output_parts[first])
            for start, end in itertools.pairwise(borders)
            for first in range(start, end, tile)
        ]
        self._tiles = np.array(tiles, np.int32)
        self._members = np.minimum(self._tiles[:, :1] + np.arange(tile), self.outputs - 1)
        self.tiles = _upload(self._tiles, torch.empty(len(tiles), 3, dtype=torch.int32, device=device))
        self.table = torch.zeros(num_slots, FACTORS_WORDS, dtype=torch.int64, device=device)
        self.stored: dict[int, LowRank] = {}  # a [rank tile, input, rank]; b [output tile, rank, output], scaled
        self.followers: dict[object, Bank] = {}  # banks that hold the same adapters in another form

    def num_floats(self, factors: LowRank) -> int:
        return round_up(len(factors.a), RANK_TILE) * self.inputs + self._members.size * factors.b.shape[1]

    def write(self, slot: int, factors: LowRank, memory: Tensor) -> None:
        """Lay `factors`, from any device, out in `memory`: `num_floats` of float32 on our device."""
        rank_tiles = cdiv(len(factors.a), RANK_TILE)
        depth = factors.b.shape[1]
        parts = (*factors.parts, Part(), Part())[:MAX_PARTS]
        assert factors.a.shape[1] == self.inputs and len(factors.b) == self.outputs
        assert all(part.rank <= depth and part.first_rank + part.rank <= len(factors.a) for part in parts)
        assert rank_tiles * RANK_TILE <= self.width and len(memory) == self.num_floats(factors)
        a, b = memory.tensor_split([rank_tiles * RANK_TILE * self.inputs])
        a = a.view(rank_tiles, self.inputs, RANK_TILE)
        b = b.view(len(self.tiles), depth, self.tile)
        padded = torch.nn.functional.pad(factors.a, (0, 0, 0, -len(factors.a) % RANK_TILE))
        a.copy_(padded.view(rank_tiles, RANK_TILE, self.inputs).transpose(1, 2))
        of_tiles = np.array([part.scale for part in parts], np.float32)[self._tiles[:, 2]]
        scales = _upload(of_tiles, factors.b.new_empty(len(of_tiles), dtype=torch.float32))
        members = _upload(self._members, factors.b.new_empty(self._members.shape, dtype=torch.int64))
        b.copy_((factors.b[members].float() * scales[:, None, None]).transpose(1, 2))
        ranks = [part.first_rank for part in parts] + [part.rank for part in parts]
        _upload(np.array([a.data_ptr(), b.data_ptr(), rank_tiles, depth, *ranks], np.int64), self.table[slot])
        self.stored[slot] = LowRank(a, b, parts)
        for follower in self.followers.values():
            follower.follow(self, slot)

    def clear(self, slot: int) -> None:
        if self.stored.pop(slot, None) is not None:
            self.table[slot].zero_()
            for follower in self.followers.values():
                follower.follow(self, slot)

    def follow(self, bank: "Bank", slot: int) -> None:
        """Take up a change in that slot of a bank whose follower this is."""
        raise NotImplementedError


class Groups:
    """A step's rows by slot. Each line of `table` is a slot, a count and up to GROUP_ROWS rows."""

    def __init__(self, max_rows: int, num_slots: int, device: torch.device, padded: bool = False) -> None:
        """When `padded`, empty groups make `count` the same for all steps that share a CUDA graph."""
        self._num_slots = num_slots
        self._padded = padded
        self.table = torch.empty(self._most(max_rows), 2 + GROUP_ROWS, dtype=torch.int32, device=device)
        self.count = ctypes.c_int64()
        self._on_host = np.zeros((0, 2 + GROUP_ROWS), np.int32)
        self._by_heads: dict[int, Groups] = {}

    def assign(self, slots: np.ndarray) -> None:
        """`slots` has each row's slot, or NO_SLOT."""
        table = np.zeros((self._most(len(slots)), 2 + GROUP_ROWS), np.int32)
        count = 0
        for slot in sorted({*slots.tolist()} - {NO_SLOT}):
            rows = (slots == slot).nonzero()[0]
            for first in range(0, len(rows), GROUP_ROWS):
                some = rows[first : first + GROUP_ROWS]
                table[count, :2] = (slot, len(some))
                table[count, 2 : 2 + len(some)] = some
                count += 1
        self._set(table if self._padded else table[:count])

    def pad(self, rows: int) -> None:
        """Add empty groups, up to the `count` of a step of that many rows."""
        if (missing := self._most(rows) - len(self._on_host)) > 0:
            self._set(np.pad(self._on_host, ((0, missing), (0, 0))))

    def by_head(self, heads: int) -> "Groups":
        """Groups that follow these, for a `HeadBank`: row r of slot s becomes a row for each head."""
        if heads not in self._by_heads:
            with torch.inference_mode(False):  # later steps write it
                self._by_heads[heads] = groups = Groups(1, 0, self.table.device)
                groups.table = self.table.new_empty(len(self.table) * heads, 2 + GROUP_ROWS)
            groups._set(_by_head(self._on_host, heads))
        return self._by_heads[heads]

    def _set(self, table: np.ndarray) -> None:
        self._on_host = table
        self.count.value = len(table)
        _upload(table, self.table[: len(table)])
        for heads, groups in self._by_heads.items():
            groups._set(_by_head(table, heads))

    def _most(self, rows: int) -> int:
        rows = power_of_two(rows)
        return min(rows, rows // GROUP_ROWS + self._num_slots)


def _by_head(table: np.ndarray, heads: int) -> np.ndarray:
    lines = table[:, None] * heads + np.arange(heads, dtype=np.int32)[:, None]
    lines[:, :, 1] = table[:, 1:2]
    return lines.reshape(-1, 2 + GROUP_ROWS)


def _upload(values: np.ndarray, out: Tensor) -> Tensor:
    host = torch.from_numpy(values)
    return out.copy_(host.pin_memory() if out.is_cuda else host, non_blocking=True)
