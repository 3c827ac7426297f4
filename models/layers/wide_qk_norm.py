"""The attention of OLMoE and MiniMax-M2: one norm over all of a token's queries, and one over all its keys."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.attention import Attention
from megaroll.models.layers.block import Shapes, norm_shapes, under
from megaroll.models.layers.norm import Norm
from megaroll.models.parallel import collectives, mappings
from megaroll.ops.program import Program, Rows


class WideNormAttention(Attention):
    """Every rank has both norms whole, and applies them to the gathered heads, so that TP changes no sum."""

    other_names: ClassVar = {f"self_attention.{each}_norm.": f"self_attention.{each}_layernorm." for each in "qk"}

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if architecture.qk_l2_norm or not architecture.qk_layernorm:
            raise UnsupportedError("A QK norm across heads needs qk_layernorm, and no qk_l2_norm.")
        if architecture.attention_output_gate:
            raise UnsupportedError("attention_output_gate is not supported with a QK norm across heads.")

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        shapes = super().tensor_shapes(architecture)
        for name, width in _widths(architecture).items():
            shapes |= under(name, norm_shapes(architecture.normalization, width))
        return shapes

    def __init__(self, config: compat.TransformerConfig, *, architecture: Architecture, **more: Any) -> None:
        super().__init__(config, architecture=architecture, **more)
        for name, width in _widths(architecture).items():
            setattr(self, name, Norm(config, width, config.layernorm_epsilon))

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        core = self.core_attention
        width = (core.num_heads + 2 * core.state.num_groups) * self.config.kv_channels
        qkv = ex.call(_OwnHeads(self), ex.column_linear(x, self.linear_qkv), width)
        return ex.row_linear(ex.attention(qkv, core, None, None), self.linear_proj)


class _OwnHeads(torch.nn.Module):
    """From a shard of the fused rows to this rank's heads, normalized."""

    def __init__(self, block: WideNormAttention) -> None:
        super().__init__()
        self.query_norm: Norm = block.q_layernorm
        self.key_norm: Norm = block.k_layernorm
        self.group = block.tp_group
        config, core = block.config, block.core_attention
        heads_per_group = config.num_attention_heads // config.num_query_groups
        first_group, first_head = divmod(collectives.rank_in(self.group) * core.num_heads, heads_per_group)
        size = config.kv_channels
        self._num_groups = config.num_query_groups
        self._sizes = [heads_per_group * size, size, size]
        self._own_groups = slice(first_group, first_group + core.state.num_groups)
        self._own_queries = slice(first_head * size, (first_head + core.num_heads // core.state.num_groups) * size)

    def forward(self, qkv_shard: Tensor) -> Tensor:
        qkv = mappings.copy_to_region(mappings.gather_from_region(qkv_shard, self.group, -1), self.group)
        queries, keys, values = self._split(qkv)
        queries = self.query_norm(queries.flatten(-2).contiguous()).view(queries.shape)
        keys = self.key_norm(keys.flatten(-2).contiguous()).view(keys.shape)
        return torch.cat(self._own(queries, keys, values), dim=-1).flatten(-2)

    def record(self, program: Program, rows: Rows, qkv: Tensor, out: Tensor, new: Callable[[int], Tensor]) -> None:
        """`forward` after its gather, as `executors.cpu.Recordable`."""
        *heads, values = self._split(qkv)
        normed = []
        for part, norm in zip(heads, (self.query_norm, self.key_norm), strict=True):
            joined = new(part[0].numel())
            program.copy(rows, part, joined.view(part.shape))
            program.normalize(rows, joined, norm.settings, joined)
            normed.append(joined.view(part.shape))
        ours = self._own(normed[0], normed[1], values)
        targets = out.unflatten(1, (ours[0].shape[1], -1)).split([part.shape[2] for part in ours], dim=2)
        for part, target in zip(ours, targets, strict=True):
            program.copy(rows, part, target)

    def _split(self, qkv: Tensor) -> list[Tensor]:
        """Views [..., groups, channels] of the queries, keys and values."""
        return list(qkv.unflatten(-1, (self._num_groups, -1)).split(self._sizes, dim=-1))

    def _own(self, queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        return [each[..., self._own_groups, :] for each in (queries[..., self._own_queries], keys, values)]


def _widths(architecture: Architecture) -> dict[str, int]:
    return {
        "q_layernorm": architecture.num_attention_heads * architecture.kv_channels,
        "k_layernorm": architecture.num_query_groups * architecture.kv_channels,
    }
