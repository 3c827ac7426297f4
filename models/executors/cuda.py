"""The GPU's fast path through a stage's layers: few kernels a layer, with the general path's bits.

It is read off Megatron's modules, and nothing in it waits for the GPU unless experts are spread over ranks.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.attention import AttentionContext
from megaroll.models.layers.norm import activation_of
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.ops.cuda import attention, cache, products, rowwise
from megaroll.ops.cuda.products import Routed, Stack

# A branch's output before it joins the residual: terms [parts, tokens, hidden] that are yet to be added, and a bias.
Branch = tuple[Tensor, Tensor | None]


class FusedLayers:
    """Holds the addresses of the experts' weights: make a new one when weights have moved."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._experts = {layer: _GroupedExperts(layer.mlp) for layer in model.decoder.layers if layer.is_moe_layer}

    def run(self, hidden: Tensor, context: AttentionContext, hints: attention.Hints) -> Tensor:
        """As `LanguageModel.run_layers`. Leaves `hidden` as it is."""
        model, residual = self.model, None
        branch: Branch = (hidden.contiguous()[None], None)
        for layer in model.decoder.layers:
            residual, normed = self._join(branch, residual, layer.input_layernorm)
            branch = self._attend(normed, layer.self_attention, context, hints)
            residual, normed = self._join(branch, residual, layer.pre_mlp_layernorm)
            if layer.is_moe_layer:
                branch = (layer.mlp(normed, partials=self._experts[layer])[0].contiguous()[None], None)
            else:
                branch = self._reduce(self._expand(normed, layer.mlp), layer.mlp.linear_fc2)
        if model.post_process:
            return self._join(branch, residual, model.decoder.final_layernorm)[1]
        return self._join(branch, residual, None)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def release(self) -> None:
        """Stop keeping any weight's memory alive."""

    def _join(self, branch: Branch, residual: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        """The new residual, and its norm if there is one."""
        parts, bias = branch
        total = parts[0] if residual is None else torch.empty_like(residual)
        written = None if residual is None else total  # a stage's input is its own total
        if norm is None:
            if residual is not None:
                rowwise.add_and_normalize(parts, bias, residual, written)
            return total, total
        normed = torch.empty_like(total)
        rowwise.add_and_normalize(parts, bias, residual, written, norm.settings, normed)
        return total, normed

    def _attend(self, x: Tensor, module: Any, context: AttentionContext, hints: attention.Hints) -> Branch:
        core, (_, groups, size) = module.core_attention, self.model.kv_shape
        if module.shares_groups:
            queries, keys, values = module.get_query_key_value_tensors(x[:, None])
            heads, norms = (queries, keys[:, 0], values[:, 0]), [None, None]
        else:
            qkv = self._project(x, module.linear_qkv).view(len(x), groups, -1, size)
            heads = (qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1])
            norms = module.head_norms
        assert isinstance(context.cache, cache.PagedCache)
        where = (context.cache, core.layer - context.first_layer, context.places)
        queries = cache.store(*heads, context.rotations if core.rotated else None, *where, *norms)
        attended = attention.attend_stored(queries, *where, core.softmax(x.device), hints)
        return self._reduce(attended.flatten(1), module.linear_proj)

    def _project(self, x: Tensor, linear: Any) -> Tensor:
        return active.adapt(linear, x, products.linear(x, linear.matrix, linear.bias))

    def _expand(self, x: Tensor, mlp: Any) -> Tensor:
        fc1 = mlp.linear_fc1
        if fc1 in active.in_use().layers:
            widened = active.adapt(fc1, x, products.linear(x, fc1.matrix))
            return rowwise.activate(widened if fc1.bias is None else widened + fc1.bias, activation_of(mlp))
        return products.multiply(x, fc1.matrix.weight, fc1.bias, dtype=x.dtype, activation=activation_of(mlp))[0]

    def _reduce(self, x: Tensor, linear: Any) -> Branch:
        parts = products.multiply(x, linear.matrix.weight, dtype=torch.float32, leaves=linear.leaves)
        if collectives.size_of(linear.tp_group) > 1 or linear in active.in_use().layers:
            total = collectives.add_across(products.add_parts(parts, torch.float32), linear.tp_group)
            parts = active.adapt(linear, x, total)[None]
        return parts, linear.bias


class _GroupedExperts:
    """All of a rank's experts in two products."""

    def __init__(self, layer: Any) -> None:
        experts = layer.experts.local_experts
        self._first = Stack([expert.linear_fc1.matrix.weight for expert in experts])
        self._second = Stack([expert.linear_fc2.matrix.weight for expert in experts])
        biased = experts[0].linear_fc1.bias is not None
        self._biases = Stack([expert.linear_fc1.bias for expert in experts]) if biased else None
        self._activation, self._leaves = activation_of(experts[0]), experts[0].linear_fc2.leaves

    def __call__(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        multiply = functools.partial(products.multiply, dtype=rows.dtype, activation=self._activation)
        activated = multiply(rows, self._first, self._biases, routed=Routed(counts, weights))[0]
        parts = products.multiply(
            activated, self._second, dtype=torch.float32, leaves=self._leaves, routed=Routed(counts)
        )
        return products.add_parts(parts, torch.float32)
