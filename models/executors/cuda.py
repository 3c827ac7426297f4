"""The GPU's fast path: few kernel launches a layer, which a CUDA graph can capture.

Nothing here waits for the GPU, but for the steps with expert parallelism that `FusedExperts.can_gather` refuses.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from megaroll.models.executors.cuda_experts import FusedExperts
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.layers.core_attention import OUTPUT_GATE, CoreAttention
from megaroll.models.layers.decoder_layer import DecoderLayer, decoder_stack
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.mlp import activation_of
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.recurrent_core import RecurrentCore
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.parallel.cuda_collectives import OwnRows, PartialSums, Share, exchange_parts
from megaroll.ops.cuda import attention, cache, latent, products, rowwise
from megaroll.ops.cuda.experts import Shared
from megaroll.ops.cuda.work_lists import Shape, WorkLists
from megaroll.ops.interface import Activation

CudaValue = Tensor | PartialSums | OwnRows


class CudaExecutor:
    """An `Executor` that launches kernels. It holds the addresses of experts' weights: make a new one if they move."""

    ep_tokens: Sequence[int] = ()  # set before a step without a graph: the tokens of each rank of the EP group

    # Of the `run` in progress.
    _batch: PagedBatch
    _work: WorkLists
    _for_graph: bool
    _counts: Tensor  # [expert layers, local experts]

    def __init__(self, layers: Sequence[DecoderLayer], graph_tokens: int = 0) -> None:
        """`graph_tokens` bounds the steps that run `for_graph`."""
        self._layers = layers
        blocks = [block for layer in layers for _, block in layer.sublayers if isinstance(block, ExpertLayer)]
        self._experts: dict[torch.nn.Module, FusedExperts] = {
            block: FusedExperts(block, index, graph_tokens) for index, block in enumerate(blocks)
        }
        self._most_experts = max((block.num_local_experts for block in blocks), default=0)

    def run(
        self,
        hidden: Tensor,
        batch: PagedBatch,
        work: WorkLists,
        final_norm: Norm | None,
        for_graph: bool = False,
        deepstack: Sequence[Tensor] = (),
    ) -> Tensor:
        """All layers, on `hidden` [tokens, hidden size], which stays as it is.

        With `for_graph`, all ranks that share experts must bring as many tokens, and routes wait for `report_routes`.
        """
        self._batch = batch
        self._work = work
        self._start(hidden, for_graph)
        return finished(decoder_stack(self, self._layers, cast(CudaValue, hidden), final_norm, deepstack))

    def serve_experts(self, no_rows: Tensor) -> None:
        """In place of a `run` without a graph, for a rank that only has to run its experts for the others."""
        self._start(no_rows, False)
        for layer in self._experts:
            self.experts(no_rows, layer)

    def _start(self, hidden: Tensor, for_graph: bool) -> None:
        self._for_graph = for_graph
        if self._experts:
            self._counts = hidden.new_zeros(len(self._experts), self._most_experts, dtype=torch.int32)

    def report_routes(self, size: int, num_tokens: int) -> None:
        """After a graph of `size` has run: add its real tokens' experts to each layer's `routes`, if that is a list."""
        for experts in self._experts.values():
            experts.report_routes(size, num_tokens)

    def logits(self, hidden: Tensor, output_layer: ColumnLinear) -> Tensor:
        """This rank's shard of the vocabulary."""
        return products.linear(hidden, output_layer.matrix, wide=True)

    def release(self) -> None:
        """Stop keeping any weight's memory alive."""

    def add(self, branch: CudaValue, residual: CudaValue | None) -> CudaValue:
        return finished(branch) if residual is None else _add(branch, residual, None)[0]

    def add_norm(self, branch: CudaValue, residual: CudaValue | None, norm: Norm) -> tuple[CudaValue, Tensor]:
        if residual is None:
            whole = finished(branch)
            return whole, self.norm(whole, norm)
        total, normed = _add(branch, residual, norm)
        return total, cast(Tensor, normed)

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
        if linear not in active.in_use().layers:
            return PartialSums(parts, linear.bias, x.dtype, linear.tp_group)
        total = finished(PartialSums(parts, None, torch.float32, linear.tp_group))
        return PartialSums(active.adapt(linear, x, total)[None], linear.bias, x.dtype)

    def attention(self, qkv: CudaValue, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Tensor:
        batch = self._batch
        stored = cast(cache.PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        metadata = batch.metadata_for(core.state)
        queries, keys, values = core.split_heads(finished(qkv))
        norms = (None if norm is None else norm.settings for norm in (query_norm, key_norm))
        queries = cache.store(queries, keys, values, batch.cos_sin_for(core.rope), stored, layer, metadata, *norms)
        softmax = core.softmax(queries.device)
        return attention.attend_stored(queries, stored, layer, metadata, softmax, self._work).flatten(1)

    def split_gates(self, qkv: CudaValue, core: CoreAttention) -> tuple[Tensor, Tensor]:
        return core.split_gates(finished(qkv))

    def gate(self, x: CudaValue, gates: CudaValue) -> Tensor:
        return rowwise.activate(torch.cat([finished(gates), finished(x)], -1), OUTPUT_GATE)

    def recur(self, projected: CudaValue, core: RecurrentCore) -> Tensor:
        return self._batch.recur(finished(projected), core.state, core.recurrence)

    def latent_attention(
        self, queries: CudaValue, keys: CudaValue, core: CoreAttention, norm: Norm | None, up: ColumnLinear
    ) -> Tensor:
        batch = self._batch
        stored = cast(cache.PagedCache, batch.cache[core.state].cache)
        layer = batch.cache[core.state].layer
        of_keys, of_values = up.head_parts
        absorbed = active.head_linear(up, up.matrix, finished(queries).unflatten(1, (core.num_heads, -1)), of_keys)
        settings = None if norm is None else norm.settings
        metadata = batch.metadata_for(core.state)
        latent.store(absorbed, finished(keys), batch.cos_sin_for(core.rope), stored, layer, metadata, settings)
        softmax = core.softmax(absorbed.device)
        attended = attention.attend_stored(absorbed[:, None], stored, layer, metadata, softmax, self._work)
        return active.head_linear(up, up.matrix, attended[:, 0], of_values).flatten(1)

    def experts(self, x: CudaValue, layer: torch.nn.Module) -> CudaValue:
        assert isinstance(layer, ExpertLayer)
        x = finished(x)
        experts = self._experts[layer]
        sizes: Sequence[int] = [len(x)] * collectives.size_of(layer.ep_group)
        if len(sizes) > 1 and not self._for_graph:
            sizes = self.ep_tokens
            if not experts.can_gather(sum(sizes)):
                return layer(x, partials=experts.partials)[0]  # it sends only the rows that have to travel
        shared = None
        if (mlp := layer.shared_experts) is not None and len(x):
            activated = self.column_linear(x, mlp.linear_fc1, activation_of(mlp))
            output = finished(self.row_linear(activated, mlp.linear_fc2)._replace(bias=None))
            shared = Shared(output, x, mlp.gate_weight)
        counts = self._counts[experts.index]
        if layer.fc2_latent_proj is None:
            return experts.run(x, shared, counts, sizes, self._for_graph)
        out = layer.fc2_latent_proj(finished(experts.run(x, None, counts, sizes, self._for_graph)))
        return out if shared is None else out + shared.out

    def call(self, function: Callable[[Tensor], Tensor], x: CudaValue, width: int) -> Tensor:
        return function(finished(x))


def attention_shapes(cores: Iterable[CoreAttention], dtype: torch.dtype) -> set[Shape]:
    """Each needs a work list of its own."""
    states = ((core.num_heads, core.state) for core in cores)
    return {
        Shape(kv.num_groups, heads // kv.num_groups, kv.value_size, kv.window, dtype, kv.key_size - kv.value_size)
        for heads, kv in states
    }


def finished(value: CudaValue) -> Tensor:
    """The sum is rounded before the bias is added, as in Megatron's layer."""
    if isinstance(value, Tensor):
        return value.contiguous()
    if isinstance(value, OwnRows):
        return value.share.gather(value.rows)
    parts, bias, share = _terms(value)
    total = share.gather(products.add_parts(parts, value.dtype))
    return total if bias is None else total + bias


def _terms(value: CudaValue) -> tuple[Tensor, Tensor | None, Share]:
    """Its parts and its bias, and the rows that the parts are for."""
    if isinstance(value, Tensor):
        return value.contiguous()[None], None, Share(len(value))
    if isinstance(value, OwnRows):
        return value.rows[None], None, value.share
    parts, share = exchange_parts(value.parts, value.group)
    return parts, value.bias, share


def _add(branch: CudaValue, residual: CudaValue, norm: Norm | None) -> tuple[CudaValue, Tensor | None]:
    """One kernel for the sum of the ranks' parts, the bias, the residual and the norm."""
    parts, bias, share = _terms(branch)
    is_ours = isinstance(residual, OwnRows) and residual.share == share
    rows = cast(OwnRows, residual).rows if is_ours else share.of(finished(residual))
    total = torch.empty_like(rows)
    normed = None if norm is None else share.new_rows(rows)
    rowwise.add_and_normalize(parts, bias, rows, total, None if norm is None else norm.settings, normed)
    return share.holding(total), None if normed is None else share.gather(normed)
