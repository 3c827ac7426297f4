"""The KV cache on a GPU, and the kernel that fills it: head norms, RoPE and the write in one launch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two, round_up
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.functions import normalized, rounded
from megaroll.ops.cuda.rowwise import norm_arguments
from megaroll.ops.interface import AttentionMetadata, CosSin, Norm

_COPY_BYTES = 64 << 20  # of blocks at a time


class PagedCache:
    """Kernels find it through `addresses`, so a CUDA graph still works after it was released and allocated anew."""

    def __init__(
        self,
        layers: int,
        groups: int,
        head_size: int,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        latent_size: int = 0,
    ) -> None:
        self.latent_size = latent_size
        self.groups = groups
        self.head_size = head_size
        self.block_size = block_size
        self.dtype = dtype
        self._shape = (layers, blocks, groups, 1 if latent_size else 2, block_size, head_size)  # keys, and values
        self.addresses = torch.empty(layers, dtype=torch.int64, device=device)
        self.blocks: Tensor | None = None
        self.allocate()

    def allocate(self) -> None:
        if self.blocks is not None:
            return
        device = self.addresses.device
        # Not zeroed: no slot is read before it is written. Every layer starts on a multiple of 16 bytes.
        layer_size = math.prod(self._shape[1:])
        shape = (self._shape[0], round_up(layer_size, 8))
        memory = runtime.allocate(shape, self.dtype, device, "the KV cache", "lower kv_cache_tokens")
        self.blocks = memory[:, :layer_size].view(self._shape)
        starts = memory.data_ptr() + np.arange(len(memory), dtype=np.int64) * memory.stride(0) * self.dtype.itemsize
        runtime.upload(starts, device, self.addresses)

    def release(self) -> None:
        self.blocks = None

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        assert self.blocks is not None
        sources, destinations = runtime.upload(np.array(pairs, np.int64).T.copy(), self.blocks.device)
        # A block that one pair fills may be the source of a later one; then only one at a time is right.
        written = {destination for _, destination in pairs}
        independent = len(written) == len(pairs) and written.isdisjoint(source for source, _ in pairs)
        count = max(1, _COPY_BYTES // max(1, self.blocks[:, 0].nbytes)) if independent else 1
        for read, write in zip(sources.split(count), destinations.split(count), strict=True):
            self.blocks.index_copy_(1, write, self.blocks.index_select(1, read))


def store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    cache: PagedCache,
    layer: int,
    metadata: AttentionMetadata,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
) -> Tensor:
    """Write `keys` and `values` [tokens, groups, size], and return `queries` [tokens, groups, heads, size], rotated."""
    tokens, groups, heads, size = queries.shape
    assert cache.blocks is not None and queries.dtype == keys.dtype == values.dtype == cache.dtype
    assert queries.stride(3) == keys.stride(2) == values.stride(2) == 1
    out = queries.new_empty(queries.shape)
    columns = power_of_two(size)
    rows = max(1, 1024 // columns)
    query_programs = cdiv(tokens * groups * heads, rows)
    runtime.launch(
        _store,
        (query_programs + cdiv(tokens * groups, rows),),
        *(queries, keys, values, out, cache.addresses, layer, *metadata, cos_sin and cos_sin.rows),
        *(tokens, query_programs, *queries.stride()[:3], *keys.stride()[:2], *values.stride()[:2]),
        *norm_arguments(query_norm),
        *norm_arguments(key_norm),
        CENTERED=query_norm is not None and query_norm.centered,
        PAIRS=cos_sin.rows.shape[2] if cos_sin else 0,
        INTERLEAVED=cos_sin is not None and cos_sin.interleaved,
        GROUPS=groups,
        HEADS=heads,
        SIZE=size,
        BLOCK_SIZE=cache.block_size,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit
def key_offsets(
    table: tensor,
    positions: tensor,
    group: tensor,
    inside: tensor,
    GROUPS: constexpr,
    SIZE: constexpr,
    BLOCK_SIZE: constexpr,
    REST: constexpr = 0,
) -> tensor:
    """Where in a layer the keys of `positions` start. Their values start BLOCK_SIZE * SIZE further on.

    A latent cache has no values, and REST more channels in a key.
    """
    HALVES: constexpr = 1 if REST > 0 else 2
    blocks = tl.load(table + positions // BLOCK_SIZE, inside, 0).to(tl.int64)
    return ((blocks * GROUPS + group) * HALVES * BLOCK_SIZE + positions % BLOCK_SIZE) * (SIZE + REST)


@triton.jit
def rotated(
    x: tensor, cos_sin: tensor, tokens: tensor, inside: tensor, PAIRS: constexpr, INTERLEAVED: constexpr
) -> tensor:
    if cos_sin is not None:
        columns = tl.arange(0, x.shape[1])[None, :]
        turned = columns < 2 * PAIRS
        if INTERLEAVED:
            pairs, leads, partners = columns // 2, columns % 2 == 0, columns ^ 1
        else:
            pairs, leads, partners = columns % PAIRS, columns < PAIRS, (columns + PAIRS) % (2 * PAIRS)
        angles = cos_sin + tokens * 2 * PAIRS + pairs
        cosines, sines = tl.load(angles, inside & turned, 0.0), tl.load(angles + PAIRS, inside & turned, 0.0)
        others = tl.gather(x, tl.broadcast_to(tl.where(turned, partners, columns), x.shape), 1)
        x = tl.where(turned, x * cosines + tl.where(leads, -others, others) * sines, x)
    return x


@triton.jit(
    do_not_specialize=["layer", "count", "query_programs"],
    do_not_specialize_on_alignment=["positions", "table_starts", "tables"],
)
def _store(
    queries: tensor,
    keys: tensor,
    values: tensor,
    out: tensor,
    addresses: tensor,
    layer: tensor,
    positions: tensor,
    table_starts: tensor,
    tables: tensor,
    cos_sin: tensor,
    count: tensor,
    query_programs: tensor,
    query_stride: tensor,
    query_group_stride: tensor,
    query_head_stride: tensor,
    key_stride: tensor,
    key_group_stride: tensor,
    value_stride: tensor,
    value_group_stride: tensor,
    query_weight: tensor,
    query_bias: tensor,
    query_epsilon: tensor,
    query_offset: tensor,
    key_weight: tensor,
    key_bias: tensor,
    key_epsilon: tensor,
    key_offset: tensor,
    CENTERED: constexpr,
    PAIRS: constexpr,
    INTERLEAVED: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    BLOCK_SIZE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    DTYPE: constexpr = out.dtype.element_ty
    columns, lanes = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
    if tl.program_id(0) < query_programs:
        rows = tl.program_id(0) * ROWS + lanes
        tokens, group = (rows // (GROUPS * HEADS)).to(tl.int64), rows // HEADS % GROUPS
        real = tokens < count
        inside = real & (columns < SIZE)
        heads = queries + tokens * query_stride + group * query_group_stride + rows % HEADS * query_head_stride
        x = tl.load(heads + columns, inside, 0.0).to(tl.float32)
        if query_epsilon is not None:
            x = rounded(normalized(x, SIZE, query_weight, query_bias, query_epsilon, query_offset, CENTERED), DTYPE)
        x = rotated(x, cos_sin, tokens, real, PAIRS, INTERLEAVED)
        tl.store(out + rows.to(tl.int64) * SIZE + columns, x, inside)
    else:
        rows = (tl.program_id(0) - query_programs) * ROWS + lanes
        tokens, group = (rows // GROUPS).to(tl.int64), rows % GROUPS
        real = tokens < count
        inside = real & (columns < SIZE)
        at, table = tl.load(positions + tokens, real, 0), tables + tl.load(table_starts + tokens, real, 0)
        cache = tl.multiple_of(tl.load(addresses + layer).to(out.dtype), 16)
        slots = cache + key_offsets(table, at, group, real, GROUPS, SIZE, BLOCK_SIZE) + columns
        x = tl.load(keys + tokens * key_stride + group * key_group_stride + columns, inside, 0.0).to(tl.float32)
        if key_epsilon is not None:
            x = rounded(normalized(x, SIZE, key_weight, key_bias, key_epsilon, key_offset, CENTERED), DTYPE)
        tl.store(slots, rotated(x, cos_sin, tokens, real, PAIRS, INTERLEAVED), inside)
        value = tl.load(values + tokens * value_stride + group * value_group_stride + columns, inside, 0.0)
        tl.store(slots + BLOCK_SIZE * SIZE, value, inside)
