"""Megatron's self-attention over the paged KV cache."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megaroll.models.compat import SelfAttention, make_sharded_tensors_for_checkpoint
from megaroll.models.parallel import collectives, mappings
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, KVCache, Norm, Softmax


@dataclass(frozen=True)
class AttentionContext:
    """What attention needs to know of a step. It travels through Megatron's layers as `attention_mask`."""

    cache: KVCache
    first_layer: int  # the cache's, counted from 0
    places: AttentionMetadata
    rotations: CosSin | None


class PagedAttention(torch.nn.Module):
    """The `core_attention` of a layer. It also applies RoPE, since Megatron's knows no per-token positions."""

    def __init__(
        self, config: Any, layer_number: int, softmax_scale: float | None, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.layer = layer_number - 1
        self.skipped_layers = 0  # since this rank's first: those of other ranks, with virtual stages
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.rotated = not (config.no_rope_freq and config.no_rope_freq[self.layer])
        self.window = _window(config, layer_number)
        self.off_by_one = config.softmax_type == "off-by-one"
        self.heads = config.num_attention_heads // collectives.size_of(pg_collection.tp)
        learned = config.softmax_type == "learnable"
        self.softmax_offset = (
            torch.nn.Parameter(torch.zeros(self.heads, dtype=config.params_dtype)) if learned else None
        )
        if self.softmax_offset is not None:
            vars(self.softmax_offset).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
        self.tp_group = pg_collection.tp

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)

    def softmax(self, device: torch.device) -> Softmax:
        sinks = torch.zeros(self.heads, device=device) if self.off_by_one else self.softmax_offset
        return Softmax(self.scale, self.window, sinks)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: Any, **more: Any) -> Tensor:
        """[tokens, 1, heads, size] in; [tokens, 1, heads * size] out."""
        if not isinstance(context, AttentionContext):
            return self._in_training(query, key, value, context, more.get("packed_seq_params"))
        out = kernels_for(query.device).attend(
            query[:, 0],
            key[:, 0],
            value[:, 0],
            context.rotations if self.rotated else None,
            context.cache,
            self.layer - context.first_layer - self.skipped_layers,
            context.places,
            self.softmax(query.device),
        )
        return out.flatten(1)[:, None]

    def _in_training(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, packed: Any) -> Tensor:
        """Takes Megatron's batches too. A stock GPTModel passes a real mask, and has applied RoPE itself."""
        if not isinstance(mask, WholeSequences):
            count = query.shape[1] if query.ndim == 4 else 1
            mask = WholeSequences.of_megatron(len(query), count, mask, packed, None, query.device)
        heads = [x.flatten(0, -3) for x in (query, key, value)]
        out = mask.attend(heads[0], heads[1], heads[2], self.rotated, self.softmax(query.device))
        return out.view(*query.shape[:-2], -1)


class Attention(SelfAttention):
    def __init__(self, *args: Any, pg_collection: Any, **kwargs: Any) -> None:
        if pg_collection.tp is None:  # megatron-core 0.21 insists on a group, even outside torch.distributed
            pg_collection = copy.copy(pg_collection)
            pg_collection.tp = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
        super().__init__(*args, pg_collection=pg_collection, **kwargs)

    @property
    def shares_groups(self) -> bool:
        """Whether there are more ranks than query groups, so that several hold the same keys and values."""
        return bool(self.config.num_query_groups < self.world_size)

    @property
    def head_norms(self) -> list[Norm | None]:
        """The norm of each query head and that of each key head, for a fast path."""
        return [None if norm is None else norm.settings for norm in (self.q_layernorm, self.k_layernorm)]

    def get_query_key_value_tensors(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.shares_groups:
            return super().get_query_key_value_tensors(hidden_states, *args, **kwargs)
        # Megatron's own code for this case needs CUDA and its global groups.
        groups, size = self.config.num_query_groups, self.config.kv_channels
        fused = mappings.copy_to_region(
            mappings.gather_from_region(self.linear_qkv(hidden_states)[0], self.tp_group, -1), self.tp_group
        )
        group, part = divmod(collectives.rank_in(self.tp_group), self.world_size // groups)
        heads = fused.unflatten(-1, (groups, -1, size))[:, :, group]
        count = self.config.num_attention_heads // self.world_size
        query, key, value = heads[:, :, part * count : (part + 1) * count], heads[:, :, -2:-1], heads[:, :, -1:]
        if self.q_layernorm is not None:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value


def _window(config: Any, layer_number: int) -> int | None:
    if not config.window_size:
        return None
    pattern = config.window_attn_skip_freq
    windowed = pattern is None or (layer_number % pattern if isinstance(pattern, int) else pattern[layer_number - 1])
    return config.window_size[0] + 1 if windowed else None
