"""Collectives whose sums have a fixed order. A group of `None` is this rank alone."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None

MAX_LEAVES = 8  # TP 1, 2, 4 and 8 all divide a sum at the same places
_SCATTERED_SUM = 1 << 18  # elements; below it, one collective is quicker than two


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def rank_in(group: Group) -> int:
    return 0 if group is None else group.rank()


def local_leaves(inputs: int, group: Group) -> int:
    """How many leaves of a sum over `inputs` (unsharded) fall to each rank."""
    leaves = math.gcd(inputs, MAX_LEAVES)
    ranks = size_of(group)
    return leaves // ranks if leaves % ranks == 0 else 1


def tree_sum(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return tree_sum(parts[: len(parts) // 2]) + tree_sum(parts[len(parts) // 2 :])


def gather(x: Tensor, group: Group) -> list[Tensor]:
    """Every rank's `x`, in rank order."""
    if size_of(group) == 1:
        return [x]
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(size_of(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return parts


def add_across(partial: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' partial sums, in the tree that one rank uses for its leaves. May overwrite `partial`."""
    ranks = size_of(group)
    if ranks > 2 and partial.numel() >= _SCATTERED_SUM and partial.numel() % ranks == 0:
        # Each rank adds up one slice, so that the traffic does not grow with their number.
        slices = exchange_rows(partial.reshape(ranks, -1), [1] * ranks, [1] * ranks, group)
        return torch.cat(gather(tree_sum(slices.unbind()), group)).view(partial.shape)
    if ranks != 2:
        return tree_sum(gather(partial, group))
    dist.all_reduce(partial, group=group)  # two terms have only one order
    return partial


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """Send `sent[r]` of `rows` to rank r, and return the `received[r]` rows of each rank r."""
    out = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
    return out
