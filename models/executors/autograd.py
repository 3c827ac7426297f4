"""The executor that calls each module in turn. Training differentiates it, and it runs on any device and layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaroll.models.layers.activation import Function
from megaroll.models.layers.core_attention import AttentionBackend, CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.ops.interface import Activation


class AutogradExecutor:
    """An `Executor` over tensors [..., width]. Its arithmetic is that of Megatron's TransformerLayer, step for step."""

    def __init__(self, backend: AttentionBackend) -> None:
        self._backend = backend

    def add(self, branch: Tensor, residual: Tensor | None) -> Tensor:
        return branch if residual is None else residual + branch

    def add_norm(self, branch: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = self.add(branch, residual)
        return total, norm(total)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norm(x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def column_linear(self, x: Tensor, linear: ColumnLinear, activation: Activation | None = None) -> Tensor:
        out = _with_bias(*linear(x))
        return out if activation is None else _activate(out, activation)

    def row_linear(self, x: Tensor, linear: RowLinear) -> Tensor:
        return _with_bias(*linear(x))

    def attention(self, qkv: Tensor, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Tensor:
        queries, keys, values = core.split_heads(qkv)
        queries = queries.flatten(-3, -2)
        if query_norm is not None:
            queries = query_norm(queries)
        if key_norm is not None:
            keys = key_norm(keys)
        return core(queries, keys, values, backend=self._backend)

    def experts(self, x: Tensor, layer: torch.nn.Module) -> Tensor:
        return layer(x)[0]

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)


def _with_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """Megatron's linear layers return the bias that they have not added."""
    return out if bias is None else out + bias


def _activate(x: Tensor, activation: Activation) -> Tensor:
    """The gate is applied in torch, so that the backward pass need not compute the activation again."""
    function = Function(activation.function)
    if not activation.gated:
        return function(x)
    gate, up = x.chunk(2, dim=-1)
    if activation.clamp is not None:
        gate = gate.clamp(max=activation.clamp)
        up = up.clamp(-activation.clamp, activation.clamp)
    return function(gate) * (up + activation.linear_offset)
