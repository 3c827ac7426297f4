"""The attention block: Megatron's SelfAttention, with grouped queries."""

import copy
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.block import Block, Shapes, linear_shapes, norm_shapes, under
from megaroll.models.layers.core_attention import OUTPUT_GATE, CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import L2Norm, Norm
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.parallel import collectives, mappings
from megaroll.models.state import PagedKV
from megaroll.models.training import autograd


class Attention(compat.SelfAttention, Block):
    """The rows of `linear_qkv` hold, for each query group, its queries, their gates if any, its key and its value."""

    core_attention: CoreAttention
    tp_axes: ClassVar = {
        "linear_qkv.weight": 0,
        "linear_qkv.bias": 0,
        "core_attention.softmax_offset": 0,
        "linear_proj.weight": 1,
    }
    fused_norms: ClassVar = {"self_attention.linear_qkv.layer_norm_": "input_layernorm."}

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        hidden_size = architecture.hidden_size
        num_heads = architecture.num_attention_heads
        bias = architecture.add_bias_linear
        shapes = under(
            "linear_qkv", linear_shapes(_qkv_size(architecture), hidden_size, bias or architecture.add_qkv_bias)
        )
        shapes |= under("linear_proj", linear_shapes(hidden_size, num_heads * architecture.kv_channels, bias))
        if architecture.qk_layernorm and not architecture.qk_l2_norm:
            norm = norm_shapes(architecture.normalization, architecture.kv_channels)
            shapes |= under("q_layernorm", norm) | under("k_layernorm", norm)
        if architecture.softmax_type == "learnable":
            shapes["core_attention.softmax_offset"] = (num_heads,)
        return shapes

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        sizes = {"attention heads": architecture.num_attention_heads}
        if tp % architecture.num_query_groups:
            return sizes | {"query groups": architecture.num_query_groups}
        # Several ranks share a query group, and Megatron shards the fused rows evenly.
        return sizes | {"query, key and value channels": _qkv_size(architecture)}

    def __init__(
        self,
        config: compat.TransformerConfig,
        *,
        layer_number: int,
        architecture: Architecture,
        pg_collection: compat.ProcessGroupCollection,
        **more: Any,
    ) -> None:
        if pg_collection.tp is None:  # megatron-core 0.21 insists on a group, even outside torch.distributed
            pg_collection = copy.copy(pg_collection)
            pg_collection.tp = dist.ProcessGroup(dist.HashStore(), 0, 1)
        head_norm = L2Norm if config.qk_l2_norm else Norm if config.qk_layernorm else None
        submodules = compat.SelfAttentionSubmodules(
            linear_qkv=ColumnLinear,
            core_attention=CoreAttention,
            linear_proj=RowLinear,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        causal = compat.AttnMaskType.causal
        super().__init__(config, submodules, layer_number, attn_mask_type=causal, pg_collection=pg_collection, **more)
        self.core_attention.softcap = architecture.attn_logit_softcapping or 0.0
        if (rope := architecture.rope_of(layer_number - 1)) is not None:
            self.core_attention.rope = RotaryEmbedding(rope, config.kv_channels)

    @property
    def state(self) -> PagedKV:
        return self.core_attention.state

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        qkv = ex.column_linear(x, self.linear_qkv)
        if self._shares_groups:
            width = (self._kinds_of_heads * self.core_attention.num_heads + 2) * self.config.kv_channels
            qkv = ex.call(self._own_heads, qkv, width)
        if self.config.attention_output_gate:
            qkv, gates = ex.split_gates(qkv, self.core_attention)
        attended = ex.attention(qkv, self.core_attention, self.q_layernorm, self.k_layernorm)
        if self.config.attention_output_gate:
            attended = ex.gate(attended, gates)
        return ex.row_linear(attended, self.linear_proj)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """For Megatron's own forward pass, whose code for shared groups needs CUDA and its global process groups."""
        if not self._shares_groups:
            return super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        qkv = self._own_heads(self.linear_qkv(hidden_states)[0])
        qkv, *gates = self.core_attention.split_gates(qkv) if self.config.attention_output_gate else (qkv,)
        query, key, value = self.core_attention.split_heads(qkv)
        query = query.flatten(-3, -2)
        if self.q_layernorm is None:
            return query, key, value, *gates
        return self.q_layernorm(query), self.k_layernorm(key), value, *gates

    def _apply_output_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """For Megatron's own forward pass, with the bits of ours."""
        return autograd.activate(torch.cat([gate.reshape(x.shape), x], -1), OUTPUT_GATE)

    @property
    def _kinds_of_heads(self) -> int:
        """Before a group's key: its queries, and maybe their gates."""
        return 2 if self.config.attention_output_gate else 1

    @property
    def _shares_groups(self) -> bool:
        """Whether there are more ranks than query groups, so that several hold the same keys and values."""
        return bool(self.config.num_query_groups < self.world_size)

    def _own_heads(self, qkv_shard: Tensor) -> Tensor:
        """From an even shard of the fused rows to this rank's query heads, with their group's key and value."""
        num_groups = self.config.num_query_groups
        num_heads = self.core_attention.num_heads
        qkv = mappings.copy_to_region(mappings.gather_from_region(qkv_shard, self.tp_group, -1), self.tp_group)
        group, part = divmod(collectives.rank_in(self.tp_group), self.world_size // num_groups)
        heads = qkv.unflatten(-1, (num_groups, -1, self.config.kv_channels))[..., group, :, :]
        kinds = heads[..., :-2, :].unflatten(-2, (self._kinds_of_heads, -1))
        queries = kinds.narrow(-2, part * num_heads, num_heads).flatten(-3, -2)
        return torch.cat([queries, heads[..., -2:, :]], dim=-2).flatten(-2)


def _qkv_size(architecture: Architecture) -> int:
    heads = architecture.num_attention_heads * (2 if architecture.attention_output_gate else 1)
    return (heads + 2 * architecture.num_query_groups) * architecture.kv_channels
