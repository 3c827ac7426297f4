"""A recorded list of native operations, run in one call with no Python between them."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.ops import abi, native
from megaroll.ops.adapters import RANK_TILE, Bank, Groups
from megaroll.ops.interface import Activation, AttentionMetadata, CosSin, Norm, Softmax
from megaroll.ops.sampler_types import SAMPLING_METADATA, SamplerOutput
from megaroll.ops.storage import PackedMatrix, PagedCache

# How many rows an operation handles. It is read at each run, so one recording serves every batch size.
Rows = ctypes.c_int64


class Program:
    """Each method records one operation on float32 buffers, which the program keeps alive.

    Weights of another precision (norms, biases) are copied when recorded: record again after they change.
    """

    def __init__(self, instruction_set: native.InstructionSet | None = None) -> None:
        self._instruction_set = instruction_set or native.chosen()
        self._words: list[int] = []
        self._ops: Any = None
        self._kept: list[object] = []
        self._waits: dict[int, Callable[[], None]] = {}  # by the index of a collective

    def run(self) -> None:
        if self._ops is None:
            self._ops = (ctypes.c_int64 * len(self._words))(*self._words)
        count = len(self._words) // 2
        position = abi.Position()
        native.run(self._instruction_set, self._ops, count, position)
        while position.op < count:
            self._waits[position.op]()
            native.run(self._instruction_set, self._ops, count, position)

    def embed(self, rows: Rows, table: PackedMatrix, ids: Tensor, first_id: int, out: Tensor) -> None:
        self.append(abi.Embed, rows, self.matrix(table), self.ints(ids), first_id, self.floats(out, table.inputs))

    def linear(
        self,
        rows: Rows,
        x: Tensor,
        matrix: PackedMatrix,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        leaves: int = 1,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """`out = residual + activation(x @ W.T + bias)`. `out` may be `residual`."""
        activation = activation or Activation()
        assert matrix.takes(leaves) and matrix.gated >= activation.gated
        width = matrix.outputs // (2 if activation.gated else 1)
        inputs = self.floats(x, matrix.inputs), self.weight(bias, matrix.outputs), self.floats(residual, width)
        self.append(
            abi.Linear,
            rows,
            self.matrix(matrix),
            *inputs,
            leaves,
            activation_struct(activation),
            self.floats(out, width),
        )

    def head_linear(self, rows: Rows, x: Tensor, matrices: Sequence[PackedMatrix], out: Tensor) -> None:
        """`Kernels.head_linear`. `x` and `out` are [rows, heads, size]."""
        _, heads, size = x.shape
        assert heads == len(matrices) == out.shape[1] and size >= matrices[0].inputs
        table = (abi.Matrix * heads)(*map(self.matrix, matrices))
        self.keep(table)
        target = self.floats(out, size - matrices[0].inputs + matrices[0].outputs)
        self.append(abi.HeadLinear, rows, ctypes.addressof(table), self.floats(x, size), heads, size, target)

    def shrink(self, x: Tensor, bank: Bank, groups: Groups, out: Tensor, leaves: int = 1) -> None:
        """Rows in no group, and ranks that their adapter lacks, stay as they are in `out`."""
        assert leaves in (1, 2, 4, 8) and bank.inputs % leaves == 0
        inputs = self.ints(groups.table), self._address(bank.table, torch.int64), self.floats(x, bank.inputs)
        self.append(abi.Shrink, groups.count, *inputs, bank.inputs, leaves, bank.width, self.floats(out, bank.width))

    def expand(self, x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
        """Adds to `out`."""
        assert bank.tile == RANK_TILE
        inputs = self.ints(groups.table), self._address(bank.table, torch.int64), self.floats(x, bank.width)
        tiles = self.ints(bank.tiles), bank.width, len(bank.tiles), bank.outputs
        self.append(abi.Expand, groups.count, *inputs, *tiles, self.floats(out, bank.outputs))

    def add(self, rows: Rows, x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
        """`out = residual + (x + bias)`. `out` may be `x` or `residual`."""
        width = x.shape[-1]
        terms = self.floats(x, width), self.weight(bias, width), self.floats(residual, width)
        self.append(abi.Add, rows, *terms, width, self.floats(out, width))

    def scale(self, rows: Rows, x: Tensor, factor: float, out: Tensor) -> None:
        width = x.shape[-1]
        self.append(abi.Scale, rows, self.floats(x, width), width, factor, self.floats(out, width))

    def normalize(self, rows: Rows, x: Tensor, norm: Norm, out: Tensor) -> None:
        width = x.shape[-1]
        self.append(abi.Normalize, rows, self._norm(norm, width), self.floats(x, width), width, self.floats(out, width))

    def activate(self, rows: Rows, x: Tensor, activation: Activation, out: Tensor) -> None:
        width = out.shape[-1]
        source = self.floats(x, width * (2 if activation.gated else 1))
        self.append(abi.Activate, rows, activation_struct(activation), source, width, self.floats(out, width))

    def gather(self, rows: Rows, x: Tensor, select: Tensor, out: Tensor) -> None:
        width = x.shape[-1]
        self.append(abi.Gather, rows, self.floats(x, width), self.ints(select), width, self.floats(out, width))

    def copy(self, rows: Rows, x: Tensor, out: Tensor) -> None:
        """Both are views [rows, runs, length], whose runs are contiguous."""
        assert x.shape[1:] == out.shape[1:] and x.stride(2) == out.stride(2) == 1
        assert x.dtype == out.dtype == torch.float32
        self._kept += [x, out]
        self.append(abi.CopyRuns, rows, x.data_ptr(), *x.stride()[:2], out.data_ptr(), *out.stride()[:2], *x.shape[1:])

    def store(
        self,
        rows: Rows,
        qkv: Tensor,
        cos_sin: CosSin | None,
        cache: PagedCache,
        layer: int,
        metadata: AttentionMetadata,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        """Normalize and rotate `qkv` [tokens, groups, query heads + 2, size] in place, and fill the cache."""
        size = cache.head_size
        heads = qkv.shape[2] - 2
        parts = [self._heads(qkv, cache, first) for first in (0, heads, heads + 1)]
        rope = self._rope(cos_sin, size)
        norms = self._norm(query_norm, size), self._norm(key_norm, size)
        self.append(abi.Store, rows, *parts, heads, *norms, *rope, *self._cache(cache, layer, metadata))

    def store_latent(
        self,
        rows: Rows,
        queries: Tensor,
        keys: Tensor,
        cos_sin: CosSin | None,
        cache: PagedCache,
        layer: int,
        metadata: AttentionMetadata,
        norm: Norm | None = None,
    ) -> None:
        """`store` for a latent cache. Both are [tokens, 1, heads, size], and `norm` is that of the keys' latent."""
        parts = self._heads(queries, cache, 0), self._heads(keys, cache, 0), abi.Heads()
        rope = self._rope(cos_sin, cache.head_size - cache.latent_size)
        norms = abi.Norm(), self._norm(norm, cache.latent_size)
        self.append(abi.Store, rows, *parts, queries.shape[2], *norms, *rope, *self._cache(cache, layer, metadata))

    def attend(
        self,
        rows: Rows,
        qkv: Tensor,
        cache: PagedCache,
        layer: int,
        metadata: AttentionMetadata,
        softmax: Softmax,
        out: Tensor,
        *,
        select: Tensor | None = None,
    ) -> None:
        """Attend with the queries of `qkv`, after `store`. With `select`, row i of `out` is token `select[i]`."""
        heads_per_group = qkv.shape[2] - (0 if cache.latent_size else 2)
        heads = heads_per_group * cache.groups
        if softmax.length is not None:  # every token sees what the last one does
            metadata = metadata._replace(positions=torch.full_like(metadata.positions, -1) + softmax.length)
        fields = (
            self.ints(select),
            self._heads(qkv, cache, 0),
            heads_per_group,
            *self._cache(cache, layer, metadata),
            softmax.window or 0,
            softmax.scale,
            self.weight(softmax.sinks, heads),
            self.floats(out, heads * (cache.latent_size or cache.head_size)),
            self._address(cache.scores, torch.float32),
            len(cache.scores),
        )
        for only_scores in (True, False):
            self.append(abi.Attend, rows, *fields, only_scores, softmax.softcap)

    def sample(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        vocab_size: int,
        softmax_size: int,
        edited: Tensor | None,
        out: SamplerOutput,
        *,
        rows: Rows | None = None,
        masks: np.ndarray | None = None,
    ) -> None:
        stride = logits.shape[-1]
        assert (
            metadata.dtype == SAMPLING_METADATA and metadata.flags.c_contiguous and vocab_size <= softmax_size <= stride
        )
        self._kept += [metadata, out, masks]
        inputs = metadata.ctypes.data, self.floats(logits, stride), self.floats(edited, vocab_size)
        outputs = [part.ctypes.data for part in (out.tokens, out.top_tokens, out.log_probs, out.top_log_probs)]
        sizes = stride, vocab_size, softmax_size, out.top_tokens.shape[1]
        if masks is not None and metadata["mask_row"].max(initial=-1) >= 0:
            assert masks.dtype == np.uint32 and masks.flags.c_contiguous and 32 * masks.shape[1] >= vocab_size
            outputs += [masks.ctypes.data, masks.shape[1]]
        self.append(abi.Sample, Rows(len(metadata)) if rows is None else rows, *inputs, *sizes, *outputs)

    # For recording operations. Each address that these give stays valid for as long as the program lives.

    def keep(self, value: object) -> None:
        self._kept.append(value)

    def append(self, struct: Any, rows: Rows, *fields: Any) -> None:
        op = struct(ctypes.addressof(rows), *fields)
        self._kept += [rows, op]
        self._words += [abi.KINDS[struct], ctypes.addressof(op)]
        self._ops = None

    def append_collective(self, wait: Callable[[], None], struct: Any, rows: Rows, *fields: Any) -> None:
        """If another rank is late for it, the run goes on once `wait` has returned."""
        self._waits[len(self._words) // 2] = wait
        self.append(struct, rows, *fields)

    def _address(self, tensor: Tensor | None, dtype: torch.dtype) -> int | None:
        if tensor is None:
            return None
        assert tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()
        self._kept.append(tensor)
        return tensor.data_ptr()

    def ints(self, tensor: Tensor | None) -> int | None:
        return self._address(tensor, torch.int32)

    def floats(self, tensor: Tensor | None, width: int) -> int | None:
        assert tensor is None or tensor.shape[-1] == width
        return self._address(tensor, torch.float32)

    def weight(self, tensor: Tensor | None, width: int) -> int | None:
        return None if tensor is None else self.floats(tensor.detach().float().contiguous(), width)

    def matrix(self, matrix: PackedMatrix) -> Any:
        assert matrix.instruction_set == self._instruction_set
        self._kept.append(matrix)
        return matrix.struct

    def _norm(self, norm: Norm | None, width: int) -> Any:
        if norm is None:
            return abi.Norm()
        weights = self.weight(norm.weight, width), self.weight(norm.bias, width)
        return abi.Norm(*weights, True, norm.centered, norm.epsilon, norm.weight_offset)

    def _rope(self, cos_sin: CosSin | None, size: int) -> tuple[int | None, int, bool]:
        if cos_sin is None:
            return None, 0, False
        pairs = cos_sin.rows.shape[-1]
        assert 2 * pairs <= size
        return self.floats(cos_sin.rows, pairs), pairs, cos_sin.interleaved

    def _heads(self, qkv: Tensor, cache: PagedCache, first: int) -> Any:
        _, groups, heads, size = qkv.shape
        assert groups == cache.groups
        start = self.floats(qkv, cache.head_size) or 0
        return abi.Heads(start + first * size * 4, groups * heads * size, heads * size)

    def _cache(self, cache: PagedCache, layer: int, metadata: AttentionMetadata) -> tuple[Any, Any]:
        self._kept.append(cache)
        return cache.struct(layer, self._instruction_set), abi.Tokens(*map(self.ints, metadata))


def activation_struct(activation: Activation) -> Any:
    clamp = math.inf if activation.clamp is None else activation.clamp
    return abi.Activation(abi.FUNCTIONS.index(activation.function), activation.gated, clamp, activation.linear_offset)
