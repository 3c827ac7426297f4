"""Norms and activations on our kernels: torch's own change bits with an element's place in the tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaroll.models.training import autograd
from megaroll.ops import interface


class Norm(torch.nn.Module):
    """The RMSNorm or LayerNorm that `config` asks for."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps, self.centered = eps, config.normalization == "LayerNorm"
        self.weight_offset = 1.0 if config.layernorm_zero_centered_gamma else 0.0

        def filled(value: float) -> torch.nn.Parameter:
            parameter: Any = torch.nn.Parameter(torch.full((hidden_size,), value, dtype=config.params_dtype))
            parameter.sequence_parallel = config.sequence_parallel  # Megatron then adds up the ranks' gradients
            return parameter

        self.weight = filled(1 - self.weight_offset)
        self.bias = filled(0) if self.centered else None

    @property
    def settings(self) -> interface.Norm:
        return interface.Norm(self.weight, self.bias, self.eps, self.centered, self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.normalize(x, self.settings)


class L2Norm(torch.nn.Module):
    """Megatron's `qk_l2_norm`: an RMSNorm with no weight."""

    def __init__(self, eps: float = 1e-6, **_: Any) -> None:
        super().__init__()
        self.settings = interface.Norm(None, None, eps)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.normalize(x, self.settings)


@dataclass(frozen=True)
class Function:
    """An elementwise function, in the shape of Megatron's `activation_func`."""

    name: str

    def __call__(self, x: Tensor) -> Tensor:
        return autograd.activate(x, interface.Activation(self.name))


def activation_of(mlp: Any) -> interface.Activation:
    """All that Megatron's MLP does between its two products, for a fast path to do in one kernel."""
    config = mlp.config
    return interface.Activation(
        config.activation_func.name, mlp.linear_fc1.gated, config.activation_func_clamp_value, config.glu_linear_offset
    )
