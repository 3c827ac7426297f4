"""Attention over whole sequences, as training needs it: the paged kernel forward, and a backward with no mask."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.base.rounding import cdiv
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.state import PagedKV, Recurrent
from megaroll.models.training import autograd
from megaroll.models.training.recurrence import ChunkTree
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, KVCache, Softmax
from megaroll.ops.recurrence import Recurrence
from megaroll.ops.training import training_kernels_for

_BLOCK_SIZE = 16

_of_this_forward: "ContextVar[dict[tuple[int, ...], WholeSequences] | None]" = ContextVar("sequences", default=None)


@functools.lru_cache(4)
def _table(rope: RotaryEmbedding, num_positions: int, device: torch.device) -> Tensor:
    return rope.table(num_positions, device)


@contextmanager
def shared_by_layers() -> Iterator[None]:
    """Around one forward pass of Megatron's: its layers get the same mask, so `of_megatron` reads it only once."""
    token = _of_this_forward.set({})
    try:
        yield
    finally:
        _of_this_forward.reset(token)


class _Reordering(NamedTuple):
    """Between the batch's rows and the tokens that the paged kernel gets."""

    sources: Tensor  # the row of each token
    firsts: Tensor  # the first token of each row


class WholeSequences:
    """An `AttentionBackend`: which rows of a batch make up each sequence. Sequences may share a common prefix's rows.

    As in an engine's prefix cache, they then share its whole blocks, and only the rest of it is attended again.
    `position_ids` are RoPE's position of each row, if that is not its index in its sequence.
    """

    def __init__(
        self, rows: Sequence[np.ndarray], device: torch.device, position_ids: np.ndarray | None = None
    ) -> None:
        self._device = device
        self._sequences: list[np.ndarray] = []  # those with rows that no earlier one has
        self._shared: list[int] = []
        blocks = np.full(1 + max(each.max() for each in rows), -1)  # of each row, in the first sequence that has it
        is_known = np.zeros(len(blocks), bool)
        tables, runs, positions = [], [], []
        self._num_blocks = 0
        for each in rows:
            if (shared := int(is_known[each].sum())) == len(each):
                continue
            is_known[each] = True
            start = shared // _BLOCK_SIZE * _BLOCK_SIZE
            own_blocks = self._num_blocks + np.arange(cdiv(len(each) - start, _BLOCK_SIZE))
            self._num_blocks += len(own_blocks)
            blocks[each[shared:]] = own_blocks.repeat(_BLOCK_SIZE)[shared - start : len(each) - start]
            tables.append(np.concatenate([blocks[each[_BLOCK_SIZE - 1 : start : _BLOCK_SIZE]], own_blocks]))
            runs.append(each[start:])
            positions.append(np.arange(start, len(each)))
            self._sequences.append(each)
            self._shared.append(shared)

        sources = np.concatenate(runs)
        firsts = np.unique(sources, return_index=True)[1]
        self._reordering = None
        if not np.array_equal(sources, np.arange(len(sources))):
            self._reordering = _Reordering(*(torch.tensor(x, device=device) for x in (sources, firsts)))
        table_starts = np.cumsum([0, *map(len, tables[:-1])]).repeat([len(run) for run in runs])
        fields = np.concatenate(positions), table_starts, np.concatenate(tables)
        self._metadata = AttentionMetadata(*(torch.tensor(x, dtype=torch.int32, device=device) for x in fields))
        self._position_ids = fields[0][firsts] if position_ids is None else position_ids
        self._cos_sin: dict[RotaryEmbedding, CosSin] = {}
        # By shape. One layer's worth serves all, as the backward pass does not read it.
        self._caches: dict[tuple[int, int, int], KVCache] = {}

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
        kernel = functools.partial(self._on_kernels, state, cos_sin, softmax)
        if not autograd.tracked(queries, keys, values, softmax.sinks):
            return kernel(queries, keys, values)
        return _Attend.apply(queries, keys, values, softmax.sinks, kernel, cos_sin, softmax, self._plan)

    def recur(self, projected: Tensor, state: Recurrent, recurrence: Recurrence) -> Tensor:
        return self._tree.recur(projected, recurrence)

    @functools.cached_property
    def _tree(self) -> ChunkTree:
        return ChunkTree(self._sequences, self._shared, self._device)

    def with_grads(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, rope: RotaryEmbedding | None, softmax: Softmax
    ) -> Tensor:
        """`out`, which the caller knows to be what `attend` makes of the others, with that call's gradients."""
        cos_sin = None if rope is None else self._cos_sin_for(rope)
        return _Attend.apply(queries, keys, values, softmax.sinks, lambda *_: out, cos_sin, softmax, self._plan)

    @functools.cached_property
    def _plan(self) -> Any:
        return training_kernels_for(self._device).attention_plan(self._sequences, self._shared, self._device)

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
    ) -> Tensor:
        kernels = kernels_for(queries.device)
        shape = state.num_groups, state.key_size, state.latent_size
        if shape not in self._caches:
            sizes = 1, state.num_groups, state.key_size, self._num_blocks, _BLOCK_SIZE
            self._caches[shape] = kernels.kv_cache(*sizes, state.dtype or keys.dtype, state.latent_size)
        if self._reordering is not None:
            sources = self._reordering.sources
            queries, keys, values = (x.index_select(0, sources) for x in (queries, keys, values))
            cos_sin = None if cos_sin is None else cos_sin._replace(rows=cos_sin.rows.index_select(0, sources))
        out = kernels.attend(queries, keys, values, cos_sin, self._caches[shape], 0, self._metadata, softmax)
        return out if self._reordering is None else out.index_select(0, self._reordering.firsts)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        kernel: Callable[..., Tensor],
        cos_sin: CosSin | None,
        softmax: Softmax,
        plan: Any,
    ) -> Tensor:
        ctx.save_for_backward(queries, keys, values, sinks)
        ctx.settings = cos_sin, softmax, plan
        return kernel(queries, keys, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        queries, keys, values, _ = ctx.saved_tensors
        grads = training_kernels_for(grad.device).attention_grads(grad, queries, keys, values, *ctx.settings)
        return *grads, None, None, None, None
