"""The executor that calls each module in turn. Training differentiates it, and it runs on any device and layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaroll.models.layers.core_attention import OUTPUT_GATE, AttentionBackend, CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.recurrent_core import RecurrentCore
from megaroll.models.lora import active
from megaroll.models.parallel import mappings
from megaroll.models.parallel.collectives import Group
from megaroll.models.training import autograd, latent
from megaroll.models.training.routing import Routing
from megaroll.ops.interface import Activation


class AutogradExecutor:
    """An `Executor` over tensors [..., width]. Its arithmetic is that of Megatron's TransformerLayer, step for step."""

    def __init__(self, backend: AttentionBackend, routing: Routing | None = None) -> None:
        self._backend = backend
        self._routing = routing

    def add(self, branch: Tensor, residual: Tensor | None) -> Tensor:
        return branch if residual is None else residual + branch

    def add_norm(self, branch: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = self.add(branch, residual)
        return total, self.norm(total, norm)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norm(x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def column_linear(self, x: Tensor, linear: ColumnLinear, activation: Activation | None = None) -> Tensor:
        return _activated(_with_bias(*linear(x)), activation)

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

    def split_gates(self, qkv: Tensor, core: CoreAttention) -> tuple[Tensor, Tensor]:
        return core.split_gates(qkv)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return autograd.activate(torch.cat([gates, x], -1), OUTPUT_GATE)

    def recur(self, projected: Tensor, core: RecurrentCore) -> Tensor:
        recurrence = core.recurrence
        if recurrence.shape.delta:  # the heads of all ranks use the one norm
            weight = mappings.copy_to_region(recurrence.weights.norm_weight, core.tp_group)
            recurrence = recurrence._replace(weights=recurrence.weights._replace(norm_weight=weight))
        out = self._backend.recur(projected.flatten(0, -2), core.state, recurrence)
        return out.unflatten(0, projected.shape[:-1])

    def latent_attention(
        self, queries: Tensor, keys: Tensor, core: CoreAttention, norm: Norm | None, up: ColumnLinear
    ) -> Tensor:
        return latent.attend(self._backend, queries, keys, core, norm, up)

    def experts(self, x: Tensor, layer: torch.nn.Module) -> Tensor:
        return layer(x, routing=self._routing)[0]

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)


class SequenceParallelExecutor(AutogradExecutor):
    """Between the blocks, each rank of `group` has only its share of the `length` tokens, which are at least two.

    It does not call norms and linear layers, so it runs no hook on them. Every rank still gets the whole gradient of
    a weight that it has whole.
    """

    def __init__(self, backend: AttentionBackend, routing: Routing | None, group: Group, length: int) -> None:
        super().__init__(backend, routing)
        self._group = group
        self._length = length

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if len(x) == self._length:
            return norm(x)
        settings = norm.settings
        weight, bias = (self._used_in_part(each) for each in (settings.weight, settings.bias))
        return norm.normalize(x, settings._replace(weight=weight, bias=bias))

    def column_linear(self, x: Tensor, linear: ColumnLinear, activation: Activation | None = None) -> Tensor:
        if linear.is_whole:
            x = mappings.gather_tokens(x, self._group, self._length)
        elif len(x) == self._length:  # the outputs of a whole layer
            x = mappings.copy_to_region(x, self._group)
        else:
            x = mappings.gather_tokens_to_region(x, self._group, self._length)
        early_bias, late_bias = linear.biases
        return _activated(_with_bias(active.adapt(linear, x, linear.multiply(x, early_bias)), late_bias), activation)

    def row_linear(self, x: Tensor, linear: RowLinear) -> Tensor:
        if active.is_adapted(linear):  # an adapter adds to the whole sum
            return mappings.scatter_tokens(super().row_linear(x, linear), self._group)
        total = mappings.reduce_scatter_tokens(linear.multiply(x, leaves=linear.leaves, wide=True), self._group)
        return _with_bias(total.to(x.dtype), self._used_in_part(linear.bias))

    def experts(self, x: Tensor, layer: torch.nn.Module) -> Tensor:
        whole = mappings.gather_tokens(x, self._group, self._length)
        return mappings.scatter_tokens(super().experts(whole, layer), self._group)

    def call(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        if len(x) == self._length:
            return function(x)
        return mappings.scatter_tokens(function(mappings.gather_tokens(x, self._group, self._length)), self._group)

    def _used_in_part(self, weight: Tensor | None) -> Tensor | None:
        return None if weight is None else mappings.copy_to_region(weight, self._group)


def _with_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """Megatron's linear layers return the bias that they have not added."""
    return out if bias is None else out + bias


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    return x if activation is None else autograd.activate(x, activation)
