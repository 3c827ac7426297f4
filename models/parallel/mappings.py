"""Collectives under autograd, like Megatron's mappings: the ways into and out of a model-parallel region.

Outside such a region every rank holds the whole gradient, as all ranks call `backward` on the same loss.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.models.parallel import collectives
from megaroll.models.parallel.collectives import Group
from megaroll.models.training.autograd import tracked

Map = Callable[[Tensor], Tensor]


def copy_to_region(x: Tensor, group: Group) -> Tensor:
    """`x`, of whose gradient each rank will compute a part."""
    return _mapped(x, group, lambda x: x, lambda grad: _total(grad, group))


def reduce_from_region(partial: Tensor, group: Group) -> Tensor:
    """`collectives.add_across`."""
    kept = tracked(partial)
    return _mapped(partial, group, lambda x: collectives.add_across(x.clone() if kept else x, group), lambda grad: grad)


def gather_from_region(x: Tensor, group: Group, dim: int) -> Tensor:
    """The ranks' `x`, end to end along `dim`."""
    return _mapped(x, group, lambda x: _joined(x, group, dim), lambda grad: _own_part(grad, group, dim))


def scatter_to_region(x: Tensor, group: Group, dim: int) -> Tensor:
    """This rank's part of `x` along `dim`."""
    return _mapped(x, group, lambda x: _own_part(x, group, dim), lambda grad: _joined(grad, group, dim))


def scatter_tokens(x: Tensor, group: Group) -> Tensor:
    """This rank's share of the rows, for sequence parallelism. Zeros after the last make the shares equal."""
    return scatter_to_region(_padded(x, group), group, 0)


def gather_tokens(x: Tensor, group: Group, length: int) -> Tensor:
    """All `length` rows, from the ranks' shares."""
    return _trimmed(gather_from_region(x, group, 0), length)


def gather_tokens_to_region(x: Tensor, group: Group, length: int) -> Tensor:
    """`copy_to_region(gather_tokens(x))`, whose backward is one reduce-scatter."""
    whole = _mapped(x, group, lambda x: _joined(x, group, 0), lambda grad: _own_total(grad, group))
    return _trimmed(whole, length)


def reduce_scatter_tokens(partial: Tensor, group: Group) -> Tensor:
    """`scatter_tokens(reduce_from_region(partial))`, with the same bits and half the traffic."""
    return _mapped(_padded(partial, group), group, lambda x: _own_total(x, group), lambda grad: _joined(grad, group, 0))


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """`collectives.exchange_rows`."""
    return _mapped(
        rows,
        group,
        lambda x: collectives.exchange_rows(x, sent, received, group),
        lambda grad: collectives.exchange_rows(grad, received, sent, group),
    )


def scale_grad(x: Tensor, factor: float) -> Tensor:
    return _Mapped.apply(x, lambda x: x, lambda grad: grad * factor) if factor != 1 and tracked(x) else x


def send_on(hidden: Tensor, stages: Group) -> Tensor:
    """Send `hidden` to the next stage. Returns a link: `backward` through it waits for that stage's gradient."""
    return _Send.apply(hidden, new_link(hidden.device), _neighbour(stages, +1), stages)


def receive(link: Tensor, shape: tuple[int, ...], dtype: torch.dtype, stages: Group) -> Tensor:
    """What the previous stage sent. Its gradient goes back there, and `backward` then carries on through `link`."""
    return _Receive.apply(link, shape, dtype, _neighbour(stages, -1), stages)


def from_last_stage(link_or_values: Tensor, count: int, stages: Group) -> Tensor:
    """The last stage's `count` float32 values, on every stage. The others pass their link."""
    last = collectives.size_of(stages) - 1
    x = link_or_values
    is_last = collectives.rank_in(stages) == last

    def broadcast(x: Tensor) -> Tensor:
        values = x.clone() if is_last else x.new_empty(count)
        dist.broadcast(values, group=stages, group_src=last)
        return values

    return _mapped(x, stages, broadcast, lambda grad: grad if is_last else grad.new_zeros(()))


def new_link(device: torch.device) -> Tensor:
    """A scalar that keeps a stage in the backward pass, even if its own parameters are frozen."""
    return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)


def _neighbour(stages: Group, direction: int) -> int:
    """Virtual stages go round the ranks several times."""
    assert stages is not None
    return dist.get_global_rank(stages, (stages.rank() + direction) % stages.size())


def _mapped(x: Tensor, group: Group, there: Map, back: Map) -> Tensor:
    if collectives.size_of(group) == 1:
        return x
    return _Mapped.apply(x, there, back) if tracked(x) else there(x)


def _total(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _own_total(x: Tensor, group: Group) -> Tensor:
    ones = [1] * collectives.size_of(group)
    return collectives.tree_sum(collectives.exchange_rows(x.unflatten(0, (len(ones), -1)), ones, ones, group).unbind())


def _padded(x: Tensor, group: Group) -> Tensor:
    missing = -len(x) % collectives.size_of(group)
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


def _trimmed(x: Tensor, length: int) -> Tensor:
    return x if len(x) == length else x[:length]


def _joined(x: Tensor, group: Group, dim: int) -> Tensor:
    return torch.cat(collectives.gather(x, group), dim)


def _own_part(x: Tensor, group: Group, dim: int) -> Tensor:
    part = x.tensor_split(collectives.size_of(group), dim)[collectives.rank_in(group)]
    return part.clone(memory_format=torch.contiguous_format)


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Map, back: Map) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, link: Tensor, peer: int, stages: Group) -> Tensor:
        ctx.shape = hidden.shape
        ctx.dtype = hidden.dtype
        ctx.route = (peer, stages)
        dist.send(hidden.contiguous(), *ctx.route)
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link_grad: Tensor) -> Any:
        grad = link_grad.new_empty(ctx.shape, dtype=ctx.dtype)
        dist.recv(grad, *ctx.route)
        return grad, None, None, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, shape: tuple[int, ...], dtype: torch.dtype, peer: int, stages: Group) -> Tensor:
        hidden = link.new_empty(shape, dtype=dtype)
        ctx.route = (peer, stages)
        dist.recv(hidden, *ctx.route)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dist.send(grad.contiguous(), *ctx.route)
        return grad.new_zeros((), dtype=torch.float32), None, None, None, None
