"""The CPU's fast path through a vision tower: each layer as native programs, with the general path's bits.

Biases, activations and residuals are applied while a product's results are still in the processor's cache.
"""

from typing import Any

import torch
from torch import Tensor

from megaroll.base.rounding import cdiv
from megaroll.models.layers.norm import activation_of
from megaroll.models.parallel import collectives
from megaroll.ops import abi, memory
from megaroll.ops.interface import AttentionMetadata
from megaroll.ops.program import Program, Rows
from megaroll.ops.storage import PagedCache


class FusedTile:
    """Buffers for one tile at a time. It travels through Megatron's block as `attention_mask`."""

    def __init__(self, tower: Any, sees_all: bool) -> None:
        layer, count = tower.decoder.layers[0], tower.seq_length
        attention, size, pages = layer.self_attention, tower.config.kv_channels, cdiv(count, abi.PAGE)
        self._rows, self._length = Rows(count), count if sees_all else None
        self._cache = PagedCache(1, attention.num_query_groups_per_partition, size, pages, abi.PAGE)
        positions = torch.arange(count, dtype=torch.int32, device="cpu")
        self._places = AttentionMetadata(positions, torch.zeros_like(positions), positions[:pages])
        widths = (
            tower.config.hidden_size,
            attention.linear_qkv.matrix.outputs,
            attention.linear_proj.matrix.inputs,
            layer.mlp.linear_fc2.matrix.inputs,
        )
        buffers = (memory.zeros(count * width, torch.float32).view(count, width) for width in widths)
        self._normed, self._qkv, self._attended, self._activated = buffers

    def run(self, layer: Any, hidden_states: Tensor) -> Tensor:
        """Updates [positions, 1, hidden size] in place."""
        rows, hidden, attention, cache = self._rows, hidden_states[:, 0], layer.self_attention, self._cache
        qkv = self._qkv.unflatten(1, (cache.groups, -1, cache.head_size))
        softmax = attention.core_attention.softmax(hidden.device)._replace(length=self._length)
        head_norms = attention.head_norms
        program = Program()
        program.normalize(rows, hidden, layer.input_layernorm.settings, self._normed)
        program.linear(rows, self._normed, attention.linear_qkv.matrix, self._qkv, bias=attention.linear_qkv.bias)
        program.store(rows, qkv, None, cache, 0, self._places, *head_norms)
        program.attend(rows, qkv, cache, 0, self._places, softmax, self._attended)
        self._finish(program, self._attended, attention.linear_proj, hidden)

        fc1, activation = layer.mlp.linear_fc1, activation_of(layer.mlp)
        program = Program()
        program.normalize(rows, hidden, layer.pre_mlp_layernorm.settings, self._normed)
        program.linear(rows, self._normed, fc1.matrix, self._activated, bias=fc1.bias, activation=activation)
        self._finish(program, self._activated, layer.mlp.linear_fc2, hidden)
        return hidden_states

    def _finish(self, program: Program, x: Tensor, linear: Any, hidden: Tensor) -> None:
        """Run `program`, and add `linear(x)` to `hidden`."""
        rows, matrix, leaves = self._rows, linear.matrix, linear.leaves
        if collectives.size_of(linear.tp_group) == 1:
            program.linear(rows, x, matrix, hidden, bias=linear.bias, leaves=leaves, residual=hidden)
            return program.run()
        program.linear(rows, x, matrix, self._normed, leaves=leaves)
        program.run()
        total = collectives.add_across(self._normed, linear.tp_group)
        hidden += total if linear.bias is None else total + linear.bias
