"""Activation recomputation. The kernels give the same bits the second time, so it changes no gradient."""

import contextvars
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megaroll.base import machine
from megaroll.base.errors import InvalidInputError

_WORTH_TRIMMING = 4 << 20  # bytes of input

_again = contextvars.ContextVar("recomputing", default=False)
is_recomputing = _again.get


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`function(x)`, which keeps only `x` and is run again by the backward pass, in the context that it has now."""
    if not torch.is_grad_enabled():
        return function(x)
    context = contextvars.copy_context()
    versions = [(parameter, parameter._version) for parameter in parameters]

    def run(x: Tensor) -> Tensor:
        # Autograd makes this check only for the tensors that it keeps.
        if any(parameter._version != version for parameter, version in versions):
            raise InvalidInputError(
                "The weights changed between log_probs(recompute=True) and backward(); step the optimizer afterwards."
            )
        # What is kept splits the heap into holes that glibc does not fill again: several times its size for each layer.
        if x.is_cpu and x.nbytes >= _WORTH_TRIMMING:
            machine.trim_heap()
        return context.copy().run(function, x)

    out = checkpoint(run, x, use_reentrant=False)
    context.run(_again.set, True)
    return out
