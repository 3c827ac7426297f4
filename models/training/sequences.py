"""Attention over whole sequences, as training needs it: the paged kernel forward, and torch's attention backward."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.models.training import autograd
from megaroll.ops import reference
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, KVCache, Softmax

_BLOCK_SIZE = 16
_MOST_PADDING = 1.25  # sequences whose lengths differ by less share a rectangle


class WholeSequences:
    """Which rows of a batch make up each sequence. Sequences may share the rows of a common prefix.

    Attention lays them out side by side, in a few rectangles padded at the end, and gives each row back once.
    """

    def __init__(self, rows: Sequence[np.ndarray], rotations: CosSin | None, device: torch.device) -> None:
        self._rotations, self._shapes = rotations, list[list[int]]()  # [sequences, length] of each rectangle
        padded = []
        for each in sorted(rows, key=len, reverse=True):
            if not self._shapes or len(each) * _MOST_PADDING < self._shapes[-1][1]:
                self._shapes.append([0, len(each)])
            self._shapes[-1][0] += 1
            padded.append(np.concatenate([each, np.full(self._shapes[-1][1] - len(each), -1)]))
        sources, lengths = np.concatenate(padded), np.array([len(each) for each in padded])
        found, firsts = np.unique(sources, return_index=True)
        blocks = -(-lengths // _BLOCK_SIZE)
        positions = np.concatenate([np.arange(length) for length in lengths])
        places = positions, np.repeat(blocks.cumsum() - blocks, lengths), np.arange(blocks.sum())
        self._places = AttentionMetadata(*(torch.tensor(part, dtype=torch.int32, device=device) for part in places))
        self._sources, self._firsts = (torch.tensor(x, device=device) for x in (sources.clip(0), firsts[found >= 0]))
        self._in_place = np.array_equal(sources, np.arange(len(sources)))
        self._cache: KVCache | None = None

    @classmethod
    def of_megatron(
        cls, length: int, count: int, mask: Any, packed: Any, rotations: CosSin | None, device: torch.device
    ) -> "WholeSequences":
        """For a batch of [length, count] tokens, and the mask and `packed_seq_params` that Megatron passes on."""
        if packed is not None:
            ends = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
            return cls([run for run in np.split(np.arange(length), ends.tolist()) if len(run)], rotations, device)
        if mask is not None and (mask != torch.ones(length, length, device=mask.device).triu(1).bool()).any():
            raise UnsupportedError(
                "These layers attend causally, but attention_mask hides other positions too; "
                "pad on the right, or pass packed_seq_params."
            )
        return cls(list(np.arange(length * count).reshape(length, count).T), rotations, device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rotated: bool, softmax: Softmax) -> Tensor:
        """All are [rows, heads, size]."""
        rotations = self._rotations if rotated else None
        kernel, plain = (functools.partial(way, rotations, softmax) for way in (self._on_kernels, self._in_torch))

        def laid_out(attend: Any) -> Any:
            def run(*inputs: Any) -> Tensor:
                *heads, sinks = inputs
                return attend(*(x.index_select(0, self._sources) for x in heads), sinks).index_select(0, self._firsts)

            return attend if self._in_place else run

        return autograd.recomputed(laid_out(kernel), laid_out(plain), queries, keys, values, softmax.sinks)

    def _on_kernels(
        self, rotations: CosSin | None, softmax: Softmax, queries: Tensor, keys: Tensor, values: Tensor, _: Any
    ) -> Tensor:
        kernels = kernels_for(queries.device)
        if self._cache is None:  # one layer's worth serves all, as the backward pass does not read it
            _, groups, size = keys.shape
            self._cache = kernels.kv_cache(1, groups, size, len(self._places.tables), _BLOCK_SIZE, keys.dtype)
        return kernels.attend(queries, keys, values, rotations, self._cache, 0, self._places, softmax)

    def _in_torch(
        self, rotations: CosSin | None, softmax: Softmax, queries: Tensor, keys: Tensor, values: Tensor, sinks: Any
    ) -> Tensor:
        queries, keys = (reference.rotate(x, rotations, self._places.positions).to(x.dtype) for x in (queries, keys))
        sizes, outs = [count * length for count, length in self._shapes], []
        for shape, *heads in zip(self._shapes, *(x.split(sizes) for x in (queries, keys, values)), strict=True):
            query, key, value = (x.unflatten(0, shape).transpose(1, 2) for x in heads)
            outs.append(_causal(query, key, value, softmax._replace(sinks=sinks)).transpose(1, 2).flatten(0, 1))
        return torch.cat(outs)


def _causal(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
    """On [sequences, heads, length, size]."""
    length, bias = query.shape[2], None
    window = min(softmax.window or length, length)
    if window < length or softmax.sinks is not None:
        seen = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        bias = query.new_zeros(length, length).masked_fill(~seen, -torch.inf)
        if softmax.sinks is not None:  # one more position, with a score of its own and no value
            key, value = F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1))
            sinks = softmax.sinks.to(query.dtype)[:, None, None].expand(-1, length, 1)
            bias = torch.cat([bias.expand(len(sinks), -1, -1), sinks], dim=-1)
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None and not softmax.length, scale=softmax.scale, enable_gqa=True
    )
