"""The collectives of the GPU's fast path. They have fixed shapes and only move bytes: kernels do the adding, in order.

A small sum over the TP ranks is bound by latency, and takes one all-gather of the float32 parts: TP times the bytes of
a bfloat16 all-reduce. In a large one, each rank gets all parts of its share of the rows, and later gathers the finished
rows in the activations' precision. That is two collectives, and 1.5 times those bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.rounding import cdiv
from megaroll.models.parallel.collectives import Group, exchange_rows, rank_in, size_of
from megaroll.ops.cuda import products

COLLECTIVE_BYTES = 2 << 20  # NVLink should move these in about the 6 µs that a further collective takes

# torch 2.13 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Share(NamedTuple):
    """The rows that this rank works on, of `total` that `group` divides. With no group, they are all ours."""

    total: int
    group: Group = None

    @property
    def most(self) -> int:
        """The last ranks may have fewer."""
        return cdiv(self.total, size_of(self.group))

    def size(self, rank: int) -> int:
        return min(self.most, max(0, self.total - rank * self.most))

    def of(self, x: Tensor) -> Tensor:
        first = rank_in(self.group) * self.most
        return x[first : first + self.most]

    def new_rows(self, like: Tensor) -> Tensor:
        """Room for our rows, which `gather` need not pad."""
        return like.new_empty(self.most, *like.shape[1:])

    def holding(self, rows: Tensor) -> "Tensor | OwnRows":
        return rows if self.group is None else OwnRows(rows, self)

    def gather(self, rows: Tensor) -> Tensor:
        """All rows, from ours."""
        if self.group is None:
            return rows
        if len(rows) < self.most:
            rows = torch.cat([rows, rows.new_empty(self.most - len(rows), *rows.shape[1:])])
        return all_gather(rows, self.group)[: self.total]


class OwnRows(NamedTuple):
    """A value of which each rank holds its share, as the residual is between two large sums."""

    rows: Tensor
    share: Share


class PartialSums(NamedTuple):
    """A sum whose terms are yet to be added, which the kernel of `add_norm` does on its way."""

    parts: Tensor  # [parts, tokens, width]
    bias: Tensor | None
    dtype: torch.dtype  # of the finished sum
    group: Group = None  # the ranks whose parts join ours


def all_gather(rows: Tensor, group: Group) -> Tensor:
    """The ranks' `rows`, end to end."""
    out = rows.new_empty(size_of(group) * len(rows), *rows.shape[1:])
    _all_gather(out, rows.contiguous(), group=group)
    return out


def gather_uneven(rows: Tensor, sizes: Sequence[int], group: Group) -> Tensor:
    """`all_gather`, where rank r has `sizes[r]` rows."""
    if len(set(sizes)) == 1:
        return all_gather(rows, group)
    return exchange_rows(rows.repeat(len(sizes), 1), [len(rows)] * len(sizes), list(sizes), group)


def to_owners(x: Tensor, sizes: Sequence[int], group: Group) -> Tensor:
    """Rank r gets the next `sizes[r]` rows of every rank's `x`, as [ranks, rows, width]."""
    ours = sizes[rank_in(group)]
    return exchange_rows(x, list(sizes), [ours] * len(sizes), group).view(len(sizes), ours, x.shape[1])


def exchange_parts(parts: Tensor, group: Group, unit: int = 1) -> tuple[Tensor, Share]:
    """From this rank's `parts` [parts, rows, width] of a sum, to a part from each rank for our share of the rows.

    The share counts runs of `unit` rows, which stay together.
    """
    _, rows, width = parts.shape
    ranks = size_of(group)
    if ranks == 1:
        return parts, Share(rows // unit)
    partial = products.add_parts(parts, torch.float32)
    extra_bytes = (ranks - 1) * (1 - 1.5 / ranks) * partial.nbytes  # of one collective, over those of two
    if extra_bytes <= COLLECTIVE_BYTES:
        return all_gather(partial, group).view(ranks, rows, width), Share(rows // unit)
    share = Share(rows // unit, group)
    return to_owners(partial, [share.size(rank) * unit for rank in range(ranks)], group), share
