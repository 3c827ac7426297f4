"""Attention over whole sequences, as training needs it: the paged kernel forward, and torch's attention backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.state import PagedKV
from megaroll.models.training import autograd
from megaroll.ops import reference
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, KVCache, Softmax

_BLOCK_SIZE = 16
_MOST_PADDING = 1.25  # sequences whose lengths differ by less share a rectangle

_table = functools.lru_cache(4)(RotaryEmbedding.table)
_of_this_forward: "ContextVar[dict[tuple[int, ...], WholeSequences] | None]" = ContextVar("sequences", default=None)


@contextmanager
def shared_by_layers() -> Iterator[None]:
    """Around one forward pass of Megatron's: its layers get the same mask, so `of_megatron` reads it only once."""
    token = _of_this_forward.set({})
    try:
        yield
    finally:
        _of_this_forward.reset(token)


class _Reordering(NamedTuple):
    """Between the batch's rows and the padded rectangles."""

    sources: Tensor  # the row of the batch at each place of the rectangles
    firsts: Tensor  # the first place of each row

    def around(self, attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
            heads = (x.index_select(0, self.sources) for x in (queries, keys, values))
            return attend(*heads, sinks).index_select(0, self.firsts)

        return run


class WholeSequences:
    """An `AttentionBackend`: which rows of a batch make up each sequence. Sequences may share a common prefix's rows.

    Attention lays them out side by side, in a few rectangles padded at the end, and gives each row back once.
    `position_ids` are RoPE's position of each row, if that is not its index in its sequence.
    """

    def __init__(
        self, rows: Sequence[np.ndarray], device: torch.device, position_ids: np.ndarray | None = None
    ) -> None:
        self._device = device
        self._shapes: list[list[int]] = []  # [sequences, length] of each rectangle
        padded = []
        for each in sorted(rows, key=len, reverse=True):
            if not self._shapes or len(each) * _MOST_PADDING < self._shapes[-1][1]:
                self._shapes.append([0, len(each)])
            self._shapes[-1][0] += 1
            padded.append(np.concatenate([each, np.full(self._shapes[-1][1] - len(each), -1)]))
        sources = np.concatenate(padded)
        self._reordering = None
        if not np.array_equal(sources, np.arange(len(sources))):
            found, firsts = np.unique(sources, return_index=True)
            indexes = (torch.tensor(x, device=device) for x in (sources.clip(0), firsts[found >= 0]))
            self._reordering = _Reordering(*indexes)

        lengths = np.array([len(each) for each in padded])
        num_blocks = -(-lengths // _BLOCK_SIZE)
        positions = np.concatenate([np.arange(length) for length in lengths])
        table_starts = np.repeat(num_blocks.cumsum() - num_blocks, lengths)
        fields = positions, table_starts, np.arange(num_blocks.sum())
        self._metadata = AttentionMetadata(*(torch.tensor(x, dtype=torch.int32, device=device) for x in fields))
        self._position_ids = positions if position_ids is None else position_ids[sources.clip(0)]
        self._cos_sin: dict[RotaryEmbedding, CosSin] = {}
        # By shape. One layer's worth serves all, as the backward pass does not read it.
        self._caches: dict[tuple[int, int], KVCache] = {}

    @classmethod
    def of_megatron(
        cls, length: int, batch_size: int, mask: Tensor | None, packed_seq_params: Any, device: torch.device
    ) -> "WholeSequences":
        """For a batch of [length, batch_size] tokens, and the mask and packing that Megatron passes on."""
        if (known := _of_this_forward.get()) is None:
            return cls._of_megatron(length, batch_size, mask, packed_seq_params, device)
        key = length, batch_size, id(mask), id(packed_seq_params)
        if key not in known:
            known[key] = cls._of_megatron(length, batch_size, mask, packed_seq_params, device)
        return known[key]

    @classmethod
    def _of_megatron(
        cls, length: int, batch_size: int, mask: Tensor | None, packed_seq_params: Any, device: torch.device
    ) -> "WholeSequences":
        if packed_seq_params is not None:
            padded_ends = packed_seq_params.cu_seqlens_q_padded
            ends = packed_seq_params.cu_seqlens_q if padded_ends is None else padded_ends
            return cls([run for run in np.split(np.arange(length), ends.tolist()) if len(run)], device)
        if (
            mask is not None
            and (mask != torch.ones(length, length, dtype=torch.bool, device=mask.device).triu(1)).any()
        ):
            raise UnsupportedError(
                "These layers attend causally, but attention_mask hides other positions too; "
                "pad on the right, or pass packed_seq_params."
            )
        return cls(list(np.arange(length * batch_size).reshape(length, batch_size).T), device)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: PagedKV,
        rope: RotaryEmbedding | None,
        softmax: Softmax,
    ) -> Tensor:
        cos_sin = None if rope is None else self._cos_sin_for(rope)
        kernel: Callable[..., Tensor] = functools.partial(self._on_kernels, state, cos_sin, softmax)
        # No method: autograd keeps this function, and would keep our cache with it.
        plain: Callable[..., Tensor] = functools.partial(_in_torch, self._shapes, cos_sin, softmax)
        if self._reordering is not None:
            kernel = self._reordering.around(kernel)
            plain = self._reordering.around(plain)
        return autograd.recomputed(kernel, plain, queries, keys, values, softmax.sinks)

    def _cos_sin_for(self, rope: RotaryEmbedding) -> CosSin:
        if rope not in self._cos_sin:
            table = _table(rope, 1 << int(self._position_ids.max()).bit_length(), self._device)
            self._cos_sin[rope] = rope.gather(table, torch.tensor(self._position_ids, device=self._device))
        return self._cos_sin[rope]

    def _on_kernels(
        self,
        state: PagedKV,
        cos_sin: CosSin | None,
        softmax: Softmax,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        _sinks: Tensor | None,
    ) -> Tensor:
        kernels = kernels_for(queries.device)
        shape = state.num_groups, state.key_size
        if shape not in self._caches:
            self._caches[shape] = kernels.kv_cache(
                1, *shape, len(self._metadata.tables), _BLOCK_SIZE, state.dtype or keys.dtype
            )
        return kernels.attend(queries, keys, values, cos_sin, self._caches[shape], 0, self._metadata, softmax)


def _in_torch(
    shapes: list[list[int]],
    cos_sin: CosSin | None,
    softmax: Softmax,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    queries, keys = (reference.rotate(x, cos_sin).to(x.dtype) for x in (queries, keys))
    sizes = [count * length for count, length in shapes]
    outs = []
    for shape, *heads in zip(shapes, *(x.split(sizes) for x in (queries, keys, values)), strict=True):
        query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in heads)
        outs.append(_causal(query, key, value, softmax._replace(sinks=sinks)).transpose(1, 2).flatten(0, 1))
    return torch.cat(outs)


def _causal(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
    """On [sequences, heads, length, size]."""
    length = query.shape[2]
    bias = None
    window = min(softmax.window or length, length)
    if window < length or softmax.sinks is not None:
        seen = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        bias = query.new_zeros(length, length).masked_fill(~seen, -torch.inf)
        if softmax.sinks is not None:  # one more position, with a score of its own and no value
            key = F.pad(key, (0, 0, 0, 1))
            value = F.pad(value, (0, 0, 0, 1))
            sinks = softmax.sinks.to(query.dtype)[:, None, None].expand(-1, length, 1)
            bias = torch.cat([bias.expand(len(sinks), -1, -1), sinks], dim=-1)
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None and not softmax.length, scale=softmax.scale, enable_gqa=True
    )
