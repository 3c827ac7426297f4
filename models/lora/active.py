"""The adapters of the step that this thread is running. The model itself holds none, as engines may share it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from megaroll.models.parallel import collectives
from megaroll.ops.adapters import Bank, Groups
from megaroll.ops.backends import kernels_for
from megaroll.ops.head_adapters import HeadBank
from megaroll.ops.interface import HeadRows

TRAINED = "trained_factors"  # the attribute of a linear layer whose adapter is being trained; see trained.py


class Adapted(NamedTuple):
    """What adapters add to one linear layer."""

    bank: Bank
    tokens: Groups
    outputs: Groups  # of the tokens whose logits are wanted, for a path that drops the others early
    leaves: int
    group: collectives.Group = None  # the ranks that split the inputs

    def add(self, x: Tensor, out: Tensor) -> Tensor:
        """Add to the base product `out` in place, and return the shrunk `x`.

        Reducing before the expand makes TP 1's bits those of any TP.
        """
        kernels = kernels_for(x.device)
        partial = kernels.shrink(x.reshape(-1, x.shape[-1]), self.bank, self.tokens, self.leaves)
        total = collectives.add_across(partial, self.group)
        kernels.expand(total, self.bank, self.tokens, out.view(-1, out.shape[-1]))
        return total

    def by_head(self, part: HeadRows) -> "Adapted":
        """What they add to a `Kernels.head_linear`, whose rows are then the tokens' heads."""
        tokens, outputs = (each.by_head(part.heads) for each in (self.tokens, self.outputs))
        return Adapted(HeadBank.of(self.bank, part), tokens, outputs, 1)


class InUse(NamedTuple):
    layers: Mapping[torch.nn.Module, Adapted]  # it only grows, so its length tells whether a recording still fits
    embedding: Callable[[Tensor, Tensor], None] | None = None  # edits the embeddings of some ids in place


_NONE = InUse({})
_in_use = ContextVar("adapters", default=_NONE)
in_use = _in_use.get


@contextmanager
def using(adapters: InUse) -> Iterator[None]:
    token = _in_use.set(adapters)
    try:
        yield
    finally:
        _in_use.reset(token)


def parameters_read_by(module: torch.nn.Module) -> Iterator[Tensor]:
    """Its own, and those of an adapter in training, which are listed under the model."""
    yield from module.parameters()
    for part in module.modules():
        if (factors := vars(part).get(TRAINED)) is not None:
            yield from factors.parameters()


def is_adapted(linear: torch.nn.Module) -> bool:
    return vars(linear).get(TRAINED) is not None or linear in in_use().layers


def adapt(linear: torch.nn.Module, x: Tensor, out: Tensor) -> Tensor:
    """`out`, which `linear` made of `x`, with what the adapters in use add."""
    if (factors := vars(linear).get(TRAINED)) is not None:
        return factors(linear, x, out)
    if (adapted := in_use().layers.get(linear)) is not None:
        adapted.add(x, out)
    return out


def head_linear(linear: torch.nn.Module, matrix: object, x: Tensor, part: HeadRows) -> Tensor:
    """`Kernels.head_linear` with the `matrix` of `linear`, and what the adapters in use add. It has no gradient."""
    out = kernels_for(x.device).head_linear(x, matrix, part)
    factors = vars(linear).get(TRAINED)
    adapted = in_use().layers.get(linear) if factors is None else factors.adapted(linear, len(x))
    if adapted is not None:
        adapted.by_head(part).add(x, out)
    return out
