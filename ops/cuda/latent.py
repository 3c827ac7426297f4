"""Latent attention's own kernels: the product of each head with its matrix, and the write to a latent cache."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.cache import PagedCache, key_offsets, rotated
from megaroll.ops.cuda.functions import normalized
from megaroll.ops.cuda.products import accumulate
from megaroll.ops.cuda.rowwise import norm_arguments
from megaroll.ops.interface import AttentionMetadata, CosSin, HeadRows, Norm
from megaroll.ops.reference import PlainMatrix

_OUTPUTS = constexpr(64)  # of a tile: as in `products`, the weights are the left operand
_INPUTS = constexpr(64)
_STORED_ROWS = constexpr(4)


def head_linear(x: Tensor, matrix: PlainMatrix, part: HeadRows) -> Tensor:
    weights = part.of(matrix.weight)
    heads, outputs, inputs = weights.shape
    assert x.shape[1:] == (heads, inputs + part.passed)
    out = x.new_empty(len(x), heads, outputs + part.passed)
    tokens = 16 if len(x) <= 32 else 64
    runtime.launch(
        _multiply_heads,
        (cdiv(len(x), tokens), cdiv(outputs, _OUTPUTS.value), heads),
        *(x.contiguous(), weights, out, len(x), *weights.stride()),
        HEADS=heads,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PASSED=part.passed,
        PASSED_ROWS=power_of_two(max(1, part.passed)),
        TOKENS=tokens,
    )
    return out


def store(
    queries: Tensor,
    keys: Tensor,
    cos_sin: CosSin | None,
    cache: PagedCache,
    layer: int,
    metadata: AttentionMetadata,
    norm: Norm | None = None,
) -> None:
    """Write `keys` [tokens, size], with the `norm` of their latent. Rotate `queries` [tokens, heads, size] in place."""
    tokens, heads, size = queries.shape
    assert cache.blocks is not None and queries.dtype == keys.dtype == cache.dtype
    assert queries.is_contiguous() and keys.is_contiguous() and cache.groups == 1
    rest = size - cache.latent_size
    query_rows = max(1, 1024 // power_of_two(rest))
    query_programs = cdiv(tokens * heads, query_rows)
    runtime.launch(
        _store_latent,
        (query_programs + cdiv(tokens, _STORED_ROWS.value),),
        *(queries, keys, cache.addresses, layer, *metadata, cos_sin and cos_sin.rows, tokens, query_programs),
        *norm_arguments(norm),
        CENTERED=norm is not None and norm.centered,
        PAIRS=cos_sin.rows.shape[2] if cos_sin else 0,
        INTERLEAVED=cos_sin is not None and cos_sin.interleaved,
        HEADS=heads,
        SIZE=cache.latent_size,
        REST=rest,
        BLOCK_SIZE=cache.block_size,
        QUERY_ROWS=query_rows,
        COLUMNS=power_of_two(cache.latent_size),
        REST_COLUMNS=power_of_two(rest),
    )


@triton.jit(do_not_specialize=["count"])
def _multiply_heads(
    x: tensor,
    weights: tensor,
    out: tensor,
    count: tensor,
    head_stride: tensor,
    output_stride: tensor,
    input_stride: tensor,
    HEADS: constexpr,
    INPUTS: constexpr,
    OUTPUTS: constexpr,
    PASSED: constexpr,
    PASSED_ROWS: constexpr,
    TOKENS: constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    columns = tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)[:, None]
    head = tl.program_id(2)
    real = tokens < count
    sources = x + (tokens * HEADS + head) * (INPUTS + PASSED)
    targets = out + (tokens * HEADS + head) * (OUTPUTS + PASSED)
    rows = weights + head * head_stride + columns * output_stride
    sums = tl.zeros((_OUTPUTS, TOKENS), tl.float32)
    for first in range(0, INPUTS, _INPUTS):
        at = first + tl.arange(0, _INPUTS)
        tile = tl.load(rows + at[None, :] * input_stride, (columns < OUTPUTS) & (at < INPUTS)[None, :], 0.0)
        sums = accumulate(tile, tl.load(sources + at[:, None], real & (at < INPUTS)[:, None], 0.0), sums)
    tl.store(targets + columns, sums, real & (columns < OUTPUTS))
    if tl.program_id(1) == 0:
        passed = tl.arange(0, PASSED_ROWS)[:, None]
        inside = real & (passed < PASSED)
        tl.store(targets + OUTPUTS + passed, tl.load(sources + INPUTS + passed, inside, 0.0), inside)


@triton.jit(
    do_not_specialize=["layer", "count", "query_programs"],
    do_not_specialize_on_alignment=["positions", "table_starts", "tables"],
)
def _store_latent(
    queries: tensor,
    keys: tensor,
    addresses: tensor,
    layer: tensor,
    positions: tensor,
    table_starts: tensor,
    tables: tensor,
    cos_sin: tensor,
    count: tensor,
    query_programs: tensor,
    weight: tensor,
    bias: tensor,
    epsilon: tensor,
    offset: tensor,
    CENTERED: constexpr,
    PAIRS: constexpr,
    INTERLEAVED: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    REST: constexpr,
    BLOCK_SIZE: constexpr,
    QUERY_ROWS: constexpr,
    COLUMNS: constexpr,
    REST_COLUMNS: constexpr,
) -> None:
    rest = tl.arange(0, REST_COLUMNS)[None, :]
    if tl.program_id(0) < query_programs:
        rows = tl.program_id(0).to(tl.int64) * QUERY_ROWS + tl.arange(0, QUERY_ROWS)[:, None]
        is_query = rows // HEADS < count
        places = queries + rows * (SIZE + REST) + SIZE + rest
        query = tl.load(places, is_query & (rest < REST), 0.0).to(tl.float32)
        tl.store(places, rotated(query, cos_sin, rows // HEADS, is_query, PAIRS, INTERLEAVED), is_query & (rest < REST))
    else:
        tokens = (tl.program_id(0) - query_programs).to(tl.int64) * _STORED_ROWS + tl.arange(0, _STORED_ROWS)[:, None]
        real = tokens < count
        at, table = tl.load(positions + tokens, real, 0), tables + tl.load(table_starts + tokens, real, 0)
        cache = tl.multiple_of(tl.load(addresses + layer).to(queries.dtype), 16)
        slots = cache + key_offsets(table, at, 0, real, 1, SIZE, BLOCK_SIZE, REST)
        sources, columns = keys + tokens * (SIZE + REST), tl.arange(0, COLUMNS)[None, :]
        latent = tl.load(sources + columns, real & (columns < SIZE), 0.0).to(tl.float32)
        if epsilon is not None:
            latent = normalized(latent, SIZE, weight, bias, epsilon, offset, CENTERED)
        tl.store(slots + columns, latent, real & (columns < SIZE))
        key = tl.load(sources + SIZE + rest, real & (rest < REST), 0.0).to(tl.float32)
        tl.store(slots + SIZE + rest, rotated(key, cos_sin, tokens, real, PAIRS, INTERLEAVED), real & (rest < REST))
