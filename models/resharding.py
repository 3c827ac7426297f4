"""Moving a model's weights from one layout to another over the same ranks, a tensor at a time."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.ranks import Ranks
from megaroll.models.weights import Part

Box = tuple[slice, slice]


class _Move(NamedTuple):
    sender: int
    receiver: int
    read: Box  # of the sender's part
    written: Box  # of the receiver's


def fetch(source: LanguageModel, wanted: Mapping[str, Part], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's `wanted` parts of `source`'s unsharded tensors. Rows that `source` lacks are zeros.

    All ranks must call, and iterate to the end. Only what a rank does not hold itself is sent to it.
    """
    held = {shard.name: shard for shard in weights.shards(source)}
    ours = {name: (shard.part, shard.dtype) for name, shard in held.items()}
    offers, requests = zip(*ranks.exchange(ranks.world, (ours, dict(wanted))), strict=True)
    group, device = ranks.bulk_route(source.device)
    for name, shape in source.architecture.tensor_shapes().items():
        holders: dict[Part, list[int]] = {}
        for rank, offer in enumerate(offers):
            if name in offer:
                part, dtype = offer[name]
                holders.setdefault(part, []).append(rank)
        moves = [
            _Move(rank if rank in some else some[rank % len(some)], rank, *boxes)
            for rank, request in enumerate(requests)
            if name in request
            for part, some in holders.items()
            if ranks.me == rank or ranks.me in some
            for boxes in _overlaps(part, request[name])
        ]
        size = wanted[name].shape if name in wanted else (0, 0)
        out = torch.zeros(size, dtype=dtype, device=source.device)
        value = held[name].value() if any(move.sender == ranks.me for move in moves) else out
        value = value[:, None] if value.ndim == 1 else value.flatten(1)
        messages, arrivals = [], []
        for sender, receiver, read, written in moves:
            if sender == receiver == ranks.me:
                out[written] = value[read]
            elif sender == ranks.me:
                messages.append(dist.P2POp(dist.isend, value[read].to(device).contiguous(), receiver, group))
            elif receiver == ranks.me:
                arrivals.append((written, torch.empty(out[written].shape, dtype=dtype, device=device)))
                messages.append(dist.P2POp(dist.irecv, arrivals[-1][1], sender, group))
        if messages:
            with ranks.fatal():
                for work in dist.batch_isend_irecv(messages):
                    work.wait()
        for written, arrived in arrivals:
            out[written] = arrived
        if name in wanted:
            yield name, out if len(shape) == 2 else out.view(-1, *shape[1:])


def _overlaps(held: Part, wanted: Part) -> Iterator[tuple[Box, Box]]:
    for rows in _shared_runs(held.rows, wanted.rows):
        for columns in _shared_runs((held.columns,), (wanted.columns,)):
            yield (rows[0], columns[0]), (rows[1], columns[1])


def _shared_runs(first: tuple[range, ...], second: tuple[range, ...]) -> Iterator[tuple[slice, slice]]:
    """Where each run that both have lies in either, with its runs end to end."""

    def place(runs: tuple[range, ...], index: int, shared: range) -> slice:
        start = sum(map(len, runs[:index])) + shared.start - runs[index].start
        return slice(start, start + len(shared))

    for i, one in enumerate(first):
        for j, other in enumerate(second):
            if shared := range(max(one.start, other.start), min(one.stop, other.stop)):
                yield place(first, i, shared), place(second, j, shared)
