"""The GPU's fast path: few kernel launches a layer, which a CUDA graph can capture.

Nothing here waits for the GPU, unless experts are spread over ranks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.decoder_layer import DecoderLayer, decoder_stack
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.mlp import activation_of
from megaroll.models.layers.norm import Norm
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.ops.cuda import attention, cache, products, rowwise
from megaroll.ops.cuda.products import Routed, Stack
from megaroll.ops.interface import Activation


class PartialSums(NamedTuple):
    """A `row_linear` whose terms are yet to be added, which the kernel of `add_norm` does on its way."""

    parts: Tensor  # [parts, tokens, width]
    bias: Tensor | None
    dtype: torch.dtype  # of the finished sum


CudaValue = Tensor | PartialSums


class CudaExecutor:
    """An `Executor` that launches kernels. It holds the addresses of experts' weights: make a new one if they move."""

    # Of the `run` in progress.
    _batch: PagedBatch
    _hints: attention.Hints

    def __init__(self, layers: Sequence[DecoderLayer]) -> None:
        self._layers = layers
        blocks = (block for layer in layers for _, block in layer.sublayers)
        self._experts: dict[torch.nn.Module, GroupedExperts] = {
            block: GroupedExperts(block) for block in blocks if isinstance(block, ExpertLayer)
        }

    def run(self, hidden: CudaValue, batch: PagedBatch, hints: attention.Hints, final_norm: Norm | None) -> Tensor:
        """All layers, on `hidden` [tokens, hidden size], which stays as it is."""
        self._batch = batch
        self._hints = hints
        return finished(decoder_stack(self, self._layers, hidden, final_norm))

    def logits(self, hidden: Tensor, output_layer: ColumnLinear) -> Tensor:
        """This rank's shard of the vocabulary."""
        return products.linear(hidden, output_layer.matrix, wide=True)

    def release(self) -> None:
        """Stop keeping any weight's memory alive."""

    def add(self, branch: CudaValue, residual: CudaValue | None) -> Tensor:
        if residual is None:
            return finished(branch)
        residual = finished(residual)
        total = torch.empty_like(residual)
        rowwise.add_and_normalize(*_terms(branch), residual, total)
        return total

    def add_norm(self, branch: CudaValue, residual: CudaValue | None, norm: Norm) -> tuple[Tensor, Tensor]:
        if residual is None:
            total = finished(branch)
            return total, self.norm(total, norm)
        residual = finished(residual)
        total = torch.empty_like(residual)
        normed = torch.empty_like(residual)
        rowwise.add_and_normalize(*_terms(branch), residual, total, norm.settings, normed)
        return total, normed

    def norm(self, x: CudaValue, norm: Norm) -> Tensor:
        return rowwise.normalize(finished(x), norm.settings)

    def scale(self, x: CudaValue, factor: float) -> Tensor:
        return finished(x) * factor

    def column_linear(self, x: CudaValue, linear: ColumnLinear, activation: Activation | None = None) -> Tensor:
        x = finished(x)
        early_bias, late_bias = linear.biases
        if activation is not None and early_bias is None and linear not in active.in_use().layers:
            return products.multiply(x, linear.matrix.weight, late_bias, dtype=x.dtype, activation=activation)[0]
        out = active.adapt(linear, x, products.linear(x, linear.matrix, early_bias))
        if late_bias is not None:
            out = out + late_bias
        return out if activation is None else rowwise.activate(out, activation)

    def row_linear(self, x: CudaValue, linear: RowLinear) -> PartialSums:
        x = finished(x)
        parts = products.multiply(x, linear.matrix.weight, dtype=torch.float32, leaves=linear.leaves)
        if collectives.size_of(linear.tp_group) > 1 or linear in active.in_use().layers:
            total = collectives.add_across(products.add_parts(parts, torch.float32), linear.tp_group)
            parts = active.adapt(linear, x, total)[None]
        return PartialSums(parts, linear.bias, x.dtype)

    def attention(self, qkv: CudaValue, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Tensor:
        batch = self._batch
        stored = cast(cache.PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        queries, keys, values = core.split_heads(finished(qkv))
        norms = (None if norm is None else norm.settings for norm in (query_norm, key_norm))
        queries = cache.store(
            queries, keys, values, batch.cos_sin_for(core.rope), stored, layer, batch.metadata, *norms
        )
        softmax = core.softmax(queries.device)
        return attention.attend_stored(queries, stored, layer, batch.metadata, softmax, self._hints).flatten(1)

    def experts(self, x: CudaValue, layer: torch.nn.Module) -> Tensor:
        return layer(finished(x), partials=self._experts[layer])[0]

    def call(self, function: Callable[[Tensor], Tensor], x: CudaValue, width: int) -> Tensor:
        return function(finished(x))


class GroupedExperts:
    """All of a rank's experts in two products. See `experts.Partials`."""

    def __init__(self, layer: ExpertLayer) -> None:
        experts = layer.experts.local_experts
        self._fc1 = Stack([expert.linear_fc1.matrix.weight for expert in experts])
        self._fc2 = Stack([expert.linear_fc2.matrix.weight for expert in experts])
        has_bias = experts[0].linear_fc1.bias is not None
        self._fc1_biases = Stack([expert.linear_fc1.bias for expert in experts]) if has_bias else None
        self._activation = activation_of(experts[0])
        self._leaves = experts[0].linear_fc2.leaves

    def __call__(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        activated = products.multiply(
            rows,
            self._fc1,
            self._fc1_biases,
            dtype=rows.dtype,
            activation=self._activation,
            routed=Routed(counts, weights),
        )
        parts = products.multiply(
            activated[0], self._fc2, dtype=torch.float32, leaves=self._leaves, routed=Routed(counts)
        )
        return products.add_parts(parts, torch.float32)


def finished(value: CudaValue) -> Tensor:
    """The sum is rounded before the bias is added, as in Megatron's layer."""
    if isinstance(value, Tensor):
        return value.contiguous()
    total = products.add_parts(value.parts, value.dtype)
    return total if value.bias is None else total + value.bias


def _terms(value: CudaValue) -> tuple[Tensor, Tensor | None]:
    """Its parts and its bias."""
    return (value.contiguous()[None], None) if isinstance(value, Tensor) else (value.parts, value.bias)
