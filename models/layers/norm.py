"""Norms on our kernels: torch's own add in an order that depends on the tensor's shape."""

from typing import Any

import torch
from torch import Tensor

from megaroll.models import compat
from megaroll.models.training import autograd
from megaroll.ops import interface


class Norm(torch.nn.Module):
    """The RMSNorm or LayerNorm that `config` asks for."""

    # Of a final norm. Every way to the logits passes through its `normalize` or through `decoder_stack`.
    logits_multiplier = 1.0

    def __init__(self, config: compat.TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.centered = config.normalization == "LayerNorm"
        self.weight_offset = 1.0 if config.layernorm_zero_centered_gamma else 0.0

        def filled(value: float) -> torch.nn.Parameter:
            parameter = torch.nn.Parameter(torch.full((hidden_size,), value, dtype=config.params_dtype))
            vars(parameter)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums the ranks' gradients
            return parameter

        self.weight = filled(1 - self.weight_offset)
        self.bias = filled(0) if self.centered else None

    @property
    def settings(self) -> interface.Norm:
        return interface.Norm(self.weight, self.bias, self.eps, self.centered, self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.settings)

    def normalize(self, x: Tensor, settings: interface.Norm) -> Tensor:
        normed = autograd.normalize(x, settings)
        return normed if self.logits_multiplier == 1 else normed * self.logits_multiplier


class L2Norm(Norm):
    """Megatron's `qk_l2_norm`: an RMSNorm with no weight."""

    def __init__(self, eps: float = 1e-6, **_: Any) -> None:
        torch.nn.Module.__init__(self)
        self.eps = eps

    @property
    def settings(self) -> interface.Norm:
        return interface.Norm(None, None, self.eps)
