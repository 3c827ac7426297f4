"""Moving a model's weights from one layout to another over the same ranks, a few tensors at a time."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import Shapes, tensor_shapes
from megaroll.models.weights import Part

T = TypeVar("T")
Box = tuple[slice, slice]

_ROUND_ELEMENTS = 1 << 24  # of whole tensors, unless one alone has more


class _Move(NamedTuple):
    sender: int
    receiver: int
    read: Box  # of the sender's part
    written: Box  # of the receiver's


def fetch(source: LanguageModel, wanted: Mapping[str, Part], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's `wanted` parts of `source`'s unsharded tensors. Rows that `source` lacks are zeros.

    All ranks must call, and iterate `to_the_end`. Only what a rank does not hold itself is sent to it.
    """
    return fetch_shards(weights.shards(source), tensor_shapes(source.architecture), wanted, ranks, source.device)


def fetch_shards(
    shards: Iterable[weights.Shard], shapes: Shapes, wanted: Mapping[str, Part], ranks: Ranks, home: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """`fetch` for any sharded tensors, which come in the order of `shapes` and on the device `home`."""
    held = {shard.name: shard for shard in shards}
    ours = {name: (shard.part, shard.dtype) for name, shard in held.items()}
    offers, requests = zip(*ranks.exchange(ranks.world, (ours, dict(wanted))), strict=True)
    group, device = ranks.bulk_route(home)
    for names in _rounds(shapes):
        outs = {}
        messages = []
        arrivals = []
        # All of a round's memory is taken before any message starts, so that a rank without it leaves nobody waiting.
        with ranks.together(ranks.world):
            for name in names:
                moves, dtype = _moves(name, offers, requests, ranks.me)
                size = wanted[name].shape if name in wanted else (0, 0)
                out = outs[name] = torch.zeros(size, dtype=dtype, device=home)
                value = held[name].value() if any(move.sender == ranks.me for move in moves) else out
                value = value[:, None] if value.ndim == 1 else value.flatten(1)
                for sender, receiver, read, written in moves:
                    if sender == receiver == ranks.me:
                        out[written] = value[read]
                    elif sender == ranks.me:
                        messages.append(dist.P2POp(dist.isend, value[read].to(device).contiguous(), receiver, group))
                    elif receiver == ranks.me:
                        arrivals.append((out[written], torch.empty(out[written].shape, dtype=dtype, device=device)))
                        messages.append(dist.P2POp(dist.irecv, arrivals[-1][1], sender, group))
        if messages:
            with ranks.fatal():
                for work in dist.batch_isend_irecv(messages):
                    work.wait()
                for place, arrived in arrivals:
                    place.copy_(arrived)
        for name, out in outs.items():
            if name in wanted:
                yield name, out if len(shapes[name]) == 2 else out.view(-1, *shapes[name][1:])


@contextmanager
def to_the_end(values: Iterable[T], ranks: Ranks) -> Iterator[Iterator[T]]:
    """For taking what `fetch` yields. If the block raises on any rank, it raises on all, and none is left sending."""
    rest = iter(values)
    with ranks.together(ranks.world):
        try:
            yield rest
        except Exception:
            deque(rest, maxlen=0)
            raise
        deque(rest, maxlen=0)


def _rounds(shapes: Shapes) -> Iterator[list[str]]:
    names = list[str]()
    total = 0
    for name, shape in shapes.items():
        if (total := total + math.prod(shape)) > _ROUND_ELEMENTS and names:
            yield names
            names = []
            total = math.prod(shape)
        names.append(name)
    yield names


def _moves(
    name: str, offers: Iterable[Mapping[str, tuple[Part, torch.dtype]]], requests: Iterable[Mapping[str, Part]], me: int
) -> tuple[list[_Move], torch.dtype]:
    """The moves of one tensor in which this rank may have a part, and the tensor's precision."""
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
        if me == rank or me in some
        for boxes in overlaps(part, request[name])
    ]
    return moves, dtype


def overlaps(held: Part, wanted: Part, within: range | None = None) -> Iterator[tuple[Box, Box]]:
    """Where each box that both parts have lies in either. `within` keeps to those rows of the unsharded tensor."""
    for rows in _shared_runs(held.rows, wanted.rows, within):
        for columns in _shared_runs((held.columns,), (wanted.columns,)):
            yield (rows[0], columns[0]), (rows[1], columns[1])


def _shared_runs(
    first: tuple[range, ...], second: tuple[range, ...], within: range | None = None
) -> Iterator[tuple[slice, slice]]:
    """Where each run that both have lies in either, with its runs end to end."""

    def place(runs: tuple[range, ...], index: int, shared: range) -> slice:
        start = sum(map(len, runs[:index])) + shared.start - runs[index].start
        return slice(start, start + len(shared))

    for i, one in enumerate(first):
        for j, other in enumerate(second):
            runs = (one, other) if within is None else (one, other, within)
            if shared := range(max(run.start for run in runs), min(run.stop for run in runs)):
                yield place(first, i, shared), place(second, j, shared)
