"""The attention itself, between a block's projections: its softmax, its RoPE and its KV cache."""

from typing import Any, Protocol

import torch
from torch import Tensor

from megaroll.models import compat
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.parallel import collectives
from megaroll.models.state import PagedKV, Recurrent
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops.interface import Activation, Softmax
from megaroll.ops.recurrence import Recurrence

OUTPUT_GATE = Activation("sigmoid", gated=True)


class AttentionBackend(Protocol):
    """Knows which tokens form a sequence: `WholeSequences` in training, and `PagedBatch` in an engine's step."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: PagedKV,
        rope: RotaryEmbedding | None,
        softmax: Softmax,
    ) -> Tensor:
        """All are [tokens, heads, size]."""

    def recur(self, projected: Tensor, state: Recurrent, recurrence: Recurrence) -> Tensor:
        """From a recurrent block's first projection [tokens, width] to the input of its second."""


class CoreAttention(torch.nn.Module):
    """Megatron's `core_attention`. It also applies RoPE, since Megatron's knows no per-token positions."""

    rope: RotaryEmbedding | None = None
    full_length: int | Tensor | None = None  # in a vision tower, where a patch sees its whole tile: `Softmax.length`
    softcap = 0.0  # see `Softmax`

    def __init__(
        self,
        config: compat.TransformerConfig,
        layer_number: int,
        softmax_scale: float | None,
        pg_collection: compat.ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__()
        self.tp_group = pg_collection.tp
        tp = collectives.size_of(self.tp_group)
        self.num_heads: int = config.num_attention_heads // tp
        self.state = PagedKV(
            num_groups=max(1, config.num_query_groups // tp),
            key_size=config.kv_channels,
            value_size=config.kv_channels,
            window=_window(config, layer_number),
        )
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.off_by_one = config.softmax_type == "off-by-one"
        self.softmax_offset = None
        if config.softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.zeros(self.num_heads, dtype=config.params_dtype))
            vars(self.softmax_offset).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        state = self.state_dict(keep_vars=True)
        return compat.make_sharded_tensors_for_checkpoint(
            state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups
        )

    def softmax(self, device: torch.device) -> Softmax:
        sinks = torch.zeros(self.num_heads, device=device) if self.off_by_one else self.softmax_offset
        return Softmax(self.scale, self.state.window, sinks, self.full_length, self.softcap)

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of a fused projection: queries [..., groups, heads, size], and keys and values [..., groups, size]."""
        heads = qkv.unflatten(-1, (self.state.num_groups, -1, self.state.key_size))
        queries, keys, values = heads.split([heads.shape[-2] - 2, 1, 1], dim=-2)
        return queries, keys.squeeze(-2), values.squeeze(-2)

    def split_gates(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """A fused projection whose groups have gates after their queries: without them, and the gates alone."""
        size = self.num_heads // self.state.num_groups * self.state.key_size
        queries, gates, rest = qkv.unflatten(-1, (self.state.num_groups, -1)).tensor_split([size, 2 * size], -1)
        return torch.cat([queries, rest], -1).flatten(-2), gates.flatten(-2)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *,
        backend: AttentionBackend | None = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> Tensor:
        """[..., heads, size] in; [..., heads * size] out. Megatron's own layer passes a mask and no backend."""
        if backend is None:
            batch_size = query.shape[1] if query.ndim == 4 else 1
            backend = WholeSequences.of_megatron(
                len(query), batch_size, attention_mask, packed_seq_params, query.device
            )
        queries, keys, values = (heads.flatten(0, -3) for heads in (query, key, value))
        out = backend.attend(queries, keys, values, self.state, self.rope, self.softmax(query.device))
        return out.reshape(*query.shape[:-2], -1)


def _window(config: compat.TransformerConfig, layer_number: int) -> int | None:
    if not config.window_size:
        return None
    pattern = config.window_attn_skip_freq
    windowed = pattern is None or (layer_number % pattern if isinstance(pattern, int) else pattern[layer_number - 1])
    return config.window_size[0] + 1 if windowed else None
