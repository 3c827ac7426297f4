"""Attention's gradients on a GPU, over a tree of sequences, in two launches with no atomics.

One program has a tile of queries and goes through its sequence's keys. Another has a tile of keys, and goes through
the queries of every sequence that has them.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import power_of_two
from megaroll.ops import reference
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.functions import tanh
from megaroll.ops.interface import CosSin, Softmax
from megaroll.ops.training.interface import AttentionGrads

_TILE = 64  # positions
_NO_SCORE = constexpr(-1e30)  # finite, so that a tile with nothing to see makes no NaN


class AttentionPlan(NamedTuple):
    """A sequence owns the tokens after those that it shares. All are int32."""

    tokens: Tensor  # of all sequences, end to end
    sequences: Tensor  # [sequences, (start in `tokens`, shared, length, first viewer, end of viewers)]
    viewers: Tensor  # [..., (a sequence that has some of the owner's tokens, the length that they have in common)]
    tiles: Tensor  # [tiles, (sequence, first position)], over the tokens that each owns


def attention_plan(sequences: Sequence[np.ndarray], shared: Sequence[int], device: torch.device) -> AttentionPlan:
    tokens = np.concatenate(sequences)
    owners = np.empty(tokens.max() + 1, np.int32)
    viewers: list[list[tuple[int, int]]] = [[] for _ in sequences]
    tiles = []
    for index, (rows, first) in enumerate(zip(sequences, shared, strict=True)):
        owners[rows[first:]] = index
        for end in np.flatnonzero(np.diff(owners[rows], append=-1)) + 1:
            viewers[owners[rows[end - 1]]].append((index, end))
        tiles += [(index, position) for position in range(first, len(rows), _TILE)]
    lengths = np.array([len(rows) for rows in sequences])
    counts = np.array([len(each) for each in viewers])
    table = np.stack([lengths.cumsum() - lengths, shared, lengths, counts.cumsum() - counts, counts.cumsum()], axis=1)
    fields = tokens, table, list(itertools.chain(*viewers)), tiles
    return AttentionPlan(*(runtime.upload(np.array(field, np.int32), device) for field in fields))


def attention_grads(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    softmax: Softmax,
    plan: AttentionPlan,
) -> AttentionGrads:
    tokens, heads, size = queries.shape
    groups = keys.shape[1]
    dtype = queries.dtype
    queries, keys = (reference.rotate(each, cos_sin).to(dtype) for each in (queries, keys))
    inputs = [each.contiguous() for each in (queries, keys, values, grad)]
    of_queries, of_keys, of_values = map(torch.empty_like, inputs[:3])
    # For each query: the log of its softmax's sum, and the weighted mean of its weights' gradients.
    log_sums, means = queries.new_empty(2, tokens, heads, dtype=torch.float32)
    columns = max(16, power_of_two(size))
    common = *inputs, log_sums, means, *plan, min(softmax.window or 1 << 30, 1 << 30), float(softmax.scale)
    row_bytes = columns * dtype.itemsize
    parts = 1 if row_bytes <= 512 else 4  # of a tile, which must fit the registers and an Ampere's shared memory
    settings = {
        "softcap": float(softmax.softcap) or None,
        "GROUPS": groups,
        "HEADS": heads // groups,
        "SIZE": size,
        "COLUMNS": columns,
        "CAUSAL": softmax.length is None,
        "TILE": _TILE // parts,
        "STEP": 64 if row_bytes <= 256 else 16,
        "num_warps": 4 if row_bytes <= 128 else 8,
        "num_stages": 2 if row_bytes <= 256 else 1,
    }
    runtime.launch(_query_grads, (len(plan.tiles), heads, parts), of_queries, softmax.sinks, *common, **settings)
    runtime.launch(_key_grads, (len(plan.tiles), groups, parts), of_keys, of_values, *common, **settings)
    if cos_sin is not None:
        cosines, sines = cos_sin.rows.unbind(1)
        back = cos_sin._replace(rows=torch.stack([cosines, -sines], dim=1))
        of_queries, of_keys = (reference.rotate(each, back).to(dtype) for each in (of_queries, of_keys))
    of_sinks = None if softmax.sinks is None else -((softmax.sinks.float() - log_sums).exp() * means).sum(0)
    return AttentionGrads(of_queries, of_keys, of_values, of_sinks)


@triton.jit
def _heads(
    tokens: tensor, positions: tensor, end: tensor, head: tensor, HEADS: constexpr, SIZE: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """One head at some positions of a sequence: its indexes, its channels' offsets, and which of those exist."""
    indexes = tl.load(tokens + positions, positions < end, 0).to(tl.int64) * HEADS + head
    columns = tl.arange(0, COLUMNS)[None, :]
    return indexes, indexes[:, None] * SIZE + columns, (positions < end)[:, None] & (columns < SIZE)


@triton.jit
def _visible(own: tensor, seen: tensor, end: tensor, window: tensor, CAUSAL: constexpr) -> tensor:
    visible = seen < end
    if CAUSAL:
        visible = visible & (seen <= own) & (seen > own - window)
    return visible


@triton.jit
def _scores(left: tensor, right: tensor, scale: tensor, softcap: tensor) -> tensor:
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * scale
    if softcap is not None:
        scores = softcap * tanh(scores / softcap)
    return scores


@triton.jit
def _through_cap(grads: tensor, scores: tensor, softcap: tensor) -> tensor:
    """From the gradients of capped scores to those of the plain ones."""
    if softcap is not None:
        grads *= 1 - (scores / softcap) * (scores / softcap)
    return grads


@triton.jit(do_not_specialize=["window"])
def _query_grads(
    out: tensor,
    sinks: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    grads: tensor,
    log_sums: tensor,
    means: tensor,
    tokens: tensor,
    sequences: tensor,
    viewers: tensor,
    tiles: tensor,
    window: tensor,
    scale: tensor,
    softcap: tensor,
    GROUPS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    COLUMNS: constexpr,
    CAUSAL: constexpr,
    TILE: constexpr,
    STEP: constexpr,
) -> None:
    sequence = sequences + 5 * tl.load(tiles + 2 * tl.program_id(0))
    first = tl.load(tiles + 2 * tl.program_id(0) + 1) + tl.program_id(2) * TILE
    ours = tokens + tl.load(sequence)
    length = tl.load(sequence + 2)
    head = tl.program_id(1)
    own = first + tl.arange(0, TILE)
    indexes, offsets, inside = _heads(ours, own, length, head, GROUPS * HEADS, SIZE, COLUMNS)
    query = tl.load(queries + offsets, inside, 0.0)
    grad = tl.load(grads + offsets, inside, 0.0)
    start = tl.maximum(first + 1 - window, 0)
    end = length
    if CAUSAL:
        end = tl.minimum(first + TILE, length)

    peak = tl.full((TILE,), _NO_SCORE, tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    mean = tl.zeros((TILE,), tl.float32)
    if sinks is not None:
        peak = tl.zeros((TILE,), tl.float32) + tl.load(sinks + head).to(tl.float32)
        mass += 1
    for at in range(start, end, STEP):
        seen = at + tl.arange(0, STEP)
        _, places, stored = _heads(ours, seen, end, head // HEADS, GROUPS, SIZE, COLUMNS)
        scores = _scores(query, tl.load(keys + places, stored, 0.0), scale, softcap)
        scores = tl.where(_visible(own[:, None], seen[None, :], end, window, CAUSAL), scores, float("-inf"))
        of_weights = tl.dot(grad, tl.trans(tl.load(values + places, stored, 0.0)), input_precision="ieee")
        joint = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - joint[:, None])
        kept = tl.exp(peak - joint)
        mass = mass * kept + tl.sum(weights, 1)
        mean = mean * kept + tl.sum(weights * of_weights, 1)
        peak = joint
    log_sum = peak + tl.log(mass)
    mean = mean / mass
    tl.store(log_sums + indexes, log_sum, own < length)
    tl.store(means + indexes, mean, own < length)

    total = tl.zeros((TILE, COLUMNS), tl.float32)
    for at in range(start, end, STEP):
        seen = at + tl.arange(0, STEP)
        _, places, stored = _heads(ours, seen, end, head // HEADS, GROUPS, SIZE, COLUMNS)
        key = tl.load(keys + places, stored, 0.0)
        scores = _scores(query, key, scale, softcap)
        weights = tl.exp(scores - log_sum[:, None])
        of_weights = tl.dot(grad, tl.trans(tl.load(values + places, stored, 0.0)), input_precision="ieee")
        visible = _visible(own[:, None], seen[None, :], end, window, CAUSAL)
        of_scores = tl.where(visible, _through_cap(weights * (of_weights - mean[:, None]), scores, softcap), 0.0)
        total = tl.dot(of_scores.to(key.dtype), key, total, input_precision="ieee")
    tl.store(out + offsets, total * scale, inside)


@triton.jit(do_not_specialize=["window"])
def _key_grads(
    key_grads: tensor,
    value_grads: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    grads: tensor,
    log_sums: tensor,
    means: tensor,
    tokens: tensor,
    sequences: tensor,
    viewers: tensor,
    tiles: tensor,
    window: tensor,
    scale: tensor,
    softcap: tensor,
    GROUPS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    COLUMNS: constexpr,
    CAUSAL: constexpr,
    TILE: constexpr,
    STEP: constexpr,
) -> None:
    owner = sequences + 5 * tl.load(tiles + 2 * tl.program_id(0))
    first = tl.load(tiles + 2 * tl.program_id(0) + 1) + tl.program_id(2) * TILE
    group = tl.program_id(1)
    seen = first + tl.arange(0, TILE)
    _, places, stored = _heads(tokens + tl.load(owner), seen, tl.load(owner + 2), group, GROUPS, SIZE, COLUMNS)
    key = tl.load(keys + places, stored, 0.0)
    value = tl.load(values + places, stored, 0.0)
    of_key = tl.zeros((TILE, COLUMNS), tl.float32)
    of_value = tl.zeros((TILE, COLUMNS), tl.float32)
    for viewer in range(tl.load(owner + 3), tl.load(owner + 4)):
        sequence = sequences + 5 * tl.load(viewers + 2 * viewer)
        common = tl.load(viewers + 2 * viewer + 1)
        theirs = tokens + tl.load(sequence)
        start = tl.load(sequence + 1)
        if CAUSAL:
            start = tl.maximum(start, first)
        end = tl.where(first < common, tl.minimum(tl.load(sequence + 2), first + TILE + window), start)
        for step in range(tl.maximum(end - start + STEP - 1, 0) // STEP * HEADS):
            own = start + step // HEADS * STEP + tl.arange(0, STEP)
            head = group * HEADS + step % HEADS
            indexes, offsets, inside = _heads(theirs, own, end, head, GROUPS * HEADS, SIZE, COLUMNS)
            query = tl.load(queries + offsets, inside, 0.0)
            grad = tl.load(grads + offsets, inside, 0.0)
            scores = _scores(key, query, scale, softcap)
            visible = _visible(own[None, :], seen[:, None], common, window, CAUSAL) & (own[None, :] < end)
            weights = tl.where(visible, tl.exp(scores - tl.load(log_sums + indexes, own < end, 0.0)[None, :]), 0.0)
            of_value = tl.dot(weights.to(grad.dtype), grad, of_value, input_precision="ieee")
            of_weights = tl.dot(value, tl.trans(grad), input_precision="ieee")
            of_scores = weights * (of_weights - tl.load(means + indexes, own < end, 0.0)[None, :])
            of_scores = _through_cap(of_scores, scores, softcap)
            of_key = tl.dot(of_scores.to(query.dtype), query, of_key, input_precision="ieee")
    tl.store(key_grads + places, of_key * scale, stored)
    tl.store(value_grads + places, of_value, stored)
