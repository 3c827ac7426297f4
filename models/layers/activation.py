"""Activations on our kernels: torch's own change bits with an element's place in the tensor."""

from dataclasses import dataclass

from torch import Tensor

from megaroll.models.training import autograd
from megaroll.ops.interface import Activation


@dataclass(frozen=True)
class Function:
    """An elementwise function, in the shape of Megatron's `activation_func`."""

    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return autograd.activate(x, Activation(self.name))
