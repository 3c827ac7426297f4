"""The two ends of a mixture of experts: routing, and the ordered sum of a token's outputs.

They follow `models/layers/experts.py` operation for operation. Row `token * topk + slot` is a token's copy for the
slot-th of its experts. No row is ever moved: the products find an expert's rows in its list of members.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda.functions import applied, rounded, tree_sum
from megaroll.ops.cuda.products import Stack
from megaroll.ops.cuda.runtime import launch
from megaroll.ops.experts import RouterSettings

_LOWEST = constexpr(-(1 << 63))


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, topk], ascending
    weights: Tensor  # float32 [tokens, topk]
    members: Tensor  # int32 [local experts, tokens]: each one's rows, in any order


class Biases(NamedTuple):
    """Those of the second product, for the experts from `first_expert` on."""

    stack: Stack
    first_expert: int = 0


class Shared(NamedTuple):
    """A shared expert's output [tokens, width], which `sigmoid(x . gate_weight)` scales if it has a gate."""

    out: Tensor
    x: Tensor
    gate_weight: Tensor | None


def route(
    logits: Tensor, settings: RouterSettings, counts: Tensor, first_expert: int = 0, out: Tensor | None = None
) -> Routing:
    """Choose each token's experts. `counts`, int32 zeros, gets the number of rows of those from `first_expert` on."""
    tokens = len(logits)
    assert logits.dtype == torch.float32 and logits.is_contiguous() and logits.shape[1] == settings.num_experts
    experts = logits.new_empty(tokens, settings.topk, dtype=torch.int32) if out is None else out
    routing = Routing(experts, logits.new_empty(experts.shape), experts.new_empty(len(counts), tokens))
    groups = settings.num_groups if settings.group_topk else 1
    columns = power_of_two(settings.num_experts)
    rows = max(1, 512 // columns)
    launch(
        _route,
        (cdiv(tokens, rows),),
        *(logits, settings.expert_bias, *routing, counts, tokens, first_expert, len(counts)),
        float(settings.scaling_factor),
        SCORING=settings.scoring,
        EXPERTS=settings.num_experts,
        TOPK=settings.topk,
        GROUPS=groups,
        GROUP_TOPK=settings.group_topk,
        JUDGES=settings.judges,
        JUDGE_SLOTS=power_of_two(max(settings.judges, settings.topk)),
        ROWS=rows,
        COLUMNS=columns,
        SLOTS=power_of_two(settings.topk),
        GROUP_ROWS=power_of_two(groups),
        GROUP_COLUMNS=power_of_two(settings.num_experts // groups),
    )
    return routing


def combine(
    parts: Tensor,
    experts: Tensor,
    weights: Tensor,
    dtype: torch.dtype,
    biases: Biases | None = None,
    shared: Shared | None = None,
    experts_per_part: int = 0,
) -> Tensor:
    """Add each token's rows in order, with their experts' weighted `biases`, and then `shared`.

    A row is the balanced sum of its `parts` [parts, rows, width]. With `experts_per_part`, the parts come from the
    ranks that hold so many experts each, and a row is read from its expert's part alone.
    """
    tokens, topk = experts.shape
    width = parts.shape[2]
    assert parts.is_contiguous() and parts.shape[1] == tokens * topk
    assert biases is None or biases.stack.like.dtype == dtype
    out = parts.new_empty(tokens, width, dtype=dtype)
    has_gate = shared is not None and shared.gate_weight is not None
    columns = power_of_two(width) if has_gate else min(1024, power_of_two(width))
    rows = max(1, 1024 // columns)
    launch(
        _combine,
        (cdiv(tokens, rows), cdiv(width, columns)),
        *(parts, experts, weights, *(shared or (None, None, None)), out, tokens),
        *((biases.stack.addresses, biases.first_expert, len(biases.stack.addresses)) if biases else (None, 0, 0)),
        WIDTH=width,
        TOPK=topk,
        PARTS=len(parts),
        EXPERTS_PER_PART=experts_per_part,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 512)),
    )
    return out


@triton.jit
def _columns(x: tensor) -> tensor:
    return tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)


@triton.jit
def _halving_sum(x: tensor, SIZE: constexpr) -> tensor:
    """The sum of each row's first SIZE columns, as [rows, 1]: the second half is added to the first, repeatedly."""
    if SIZE == 1:
        total = tl.sum(tl.where(_columns(x) == 0, x, 0.0), 1, keep_dims=True)
    elif x.shape[1] == SIZE:
        total = _halving_sum(tl.sum(tl.reshape(x, (x.shape[0], 2, SIZE // 2)), 1), SIZE // 2)
    else:
        partners = _columns(x) + (SIZE + 1) // 2
        second = tl.where(partners < SIZE, tl.gather(x, tl.minimum(partners, SIZE - 1), 1), 0.0)
        total = _halving_sum(x + second, (SIZE + 1) // 2)
    return total


@triton.jit
def _softmax(x: tensor, SIZE: constexpr) -> tensor:
    weights = applied(x - tl.max(tl.where(_columns(x) < SIZE, x, float("-inf")), 1, keep_dims=True), "exp")
    return tl.div_rn(weights, _halving_sum(weights, SIZE))


@triton.jit
def _places(scores: tensor, SIZE: constexpr, COUNT: constexpr) -> tensor:
    """The place of each of a row's COUNT best scores, and COUNT for the others. Of equal scores the first is better.

    NaN is best of all, as in torch's sort, so that any row at all gives COUNT different columns.
    """
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    ordered = tl.where(scores != scores, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    columns = _columns(scores)
    keys = tl.where(columns < SIZE, (ordered.to(tl.int64) << 32) + (SIZE - columns), _LOWEST)
    places = tl.full(scores.shape, COUNT, tl.int32)
    for place in range(COUNT):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        places = tl.where(is_best, place, places)
        keys = tl.where(is_best, _LOWEST, keys)
    return places


@triton.jit
def _columns_at(places: tensor, COUNT: constexpr, SLOTS: constexpr) -> tensor:
    """[rows, SLOTS]: the column that has each of the first COUNT places."""
    found = tl.zeros((places.shape[0], SLOTS), tl.int32)
    for place in range(COUNT):
        column = tl.sum(tl.where(places == place, _columns(places), 0), 1, keep_dims=True)
        found = tl.where(_columns(found) == place, column, found)
    return found


@triton.jit
def _in_best_groups(
    scores: tensor,
    SIZE: constexpr,
    JUDGES: constexpr,
    GROUPS: constexpr,
    GROUP_TOPK: constexpr,
    GROUP_ROWS: constexpr,
    GROUP_COLUMNS: constexpr,
    SLOTS: constexpr,
) -> tensor:
    """Whether each expert is in one of the best groups of SIZE. A group's strength is the sum of its JUDGES best."""
    ROWS: constexpr = scores.shape[0]
    spread = _columns(tl.zeros((ROWS, GROUP_ROWS * GROUP_COLUMNS), tl.int32))
    sources = tl.minimum(spread // GROUP_COLUMNS * SIZE + spread % GROUP_COLUMNS, GROUPS * SIZE - 1)
    grouped = tl.reshape(tl.gather(scores, sources, 1), (ROWS * GROUP_ROWS, GROUP_COLUMNS))
    best = tl.gather(grouped, _columns_at(_places(grouped, SIZE, JUDGES), JUDGES, SLOTS), 1)
    places = _places(tl.reshape(_halving_sum(best, JUDGES), (ROWS, GROUP_ROWS)), GROUPS, GROUP_TOPK)
    return tl.gather(places, tl.minimum(_columns(scores) // SIZE, GROUPS - 1), 1) < GROUP_TOPK


@triton.jit(
    do_not_specialize=["count", "first_expert", "local_experts"], do_not_specialize_on_alignment=["bias", "counts"]
)
def _route(
    logits: tensor,
    bias: tensor,
    experts: tensor,
    weights: tensor,
    members: tensor,
    counts: tensor,
    count: tensor,
    first_expert: tensor,
    local_experts: tensor,
    factor: tensor,
    SCORING: constexpr,
    EXPERTS: constexpr,
    TOPK: constexpr,
    GROUPS: constexpr,
    GROUP_TOPK: constexpr,
    JUDGES: constexpr,
    JUDGE_SLOTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SLOTS: constexpr,
    GROUP_ROWS: constexpr,
    GROUP_COLUMNS: constexpr,
) -> None:
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    scores = tl.load(logits + tokens.to(tl.int64) * EXPERTS + columns, (tokens < count) & (columns < EXPERTS), 0.0)
    if SCORING == "sigmoid":
        scores = applied(scores, "sigmoid")
    elif SCORING == "softmax_before_topk":
        scores = _softmax(scores, EXPERTS)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + columns, columns < EXPERTS, 0.0).to(tl.float32)
    if GROUP_TOPK > 0:
        is_open = _in_best_groups(
            merits, EXPERTS // GROUPS, JUDGES, GROUPS, GROUP_TOPK, GROUP_ROWS, GROUP_COLUMNS, JUDGE_SLOTS
        )
        merits = tl.where(is_open, merits, float("-inf"))
    is_chosen = _places(merits, EXPERTS, TOPK) < TOPK
    chosen = _columns_at(tl.where(is_chosen, tl.cumsum(is_chosen.to(tl.int32), 1) - 1, TOPK), TOPK, SLOTS)

    shares = tl.gather(scores, chosen, 1)
    if SCORING == "softmax_after_topk":
        shares = _softmax(shares, TOPK)
    elif SCORING == "sigmoid" and TOPK > 1:
        shares = tl.div_rn(shares, _halving_sum(shares, TOPK) + 1e-20)
    rows = tokens * TOPK + _columns(chosen)
    real = (tokens < count) & (_columns(chosen) < TOPK)
    tl.store(experts + rows, chosen, real)
    tl.store(weights + rows, shares * factor, real)

    # The order of an expert's members is left to chance. It decides a row's tile, which changes none of its bits.
    local = chosen - first_expert
    ours = real & (local >= 0) & (local < local_experts)
    places = tl.atomic_add(counts + local, 1, ours, sem="relaxed")
    tl.store(members + local.to(tl.int64) * count + places, rows, ours)


@triton.jit(
    do_not_specialize=["count", "first_expert", "local_experts"], do_not_specialize_on_alignment=["experts", "weights"]
)
def _combine(
    parts: tensor,
    experts: tensor,
    weights: tensor,
    shared: tensor,
    x: tensor,
    gate_weight: tensor,
    out: tensor,
    count: tensor,
    biases: tensor,
    first_expert: tensor,
    local_experts: tensor,
    WIDTH: constexpr,
    TOPK: constexpr,
    PARTS: constexpr,
    EXPERTS_PER_PART: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    DTYPE: constexpr = out.dtype.element_ty
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = tokens < count
    inside = real & (columns < WIDTH)
    stride = count.to(tl.int64) * (TOPK * WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(TOPK):
        rows = tokens * TOPK + slot
        expert = tl.load(experts + rows, real, 0)
        first = parts + rows * WIDTH + columns
        if EXPERTS_PER_PART > 0:
            output = tl.load(first + expert // EXPERTS_PER_PART * stride, inside, 0.0).to(tl.float32)
        else:
            output = tree_sum(first, stride, inside, PARTS)
        output = rounded(output, DTYPE)
        if biases is not None:
            local = tl.minimum(tl.maximum(expert - first_expert, 0), local_experts - 1)  # others' rows are never used
            bias = tl.load(tl.load(biases + local).to(out.dtype) + columns, inside, 0.0).to(tl.float32)
            output = rounded(output + bias * tl.load(weights + rows, real, 0.0), DTYPE)
        total = rounded(total + output, DTYPE)
    places = tokens * WIDTH + columns
    if shared is not None:
        output = tl.load(shared + places, inside, 0.0).to(tl.float32)
        if gate_weight is not None:
            gate = tl.load(gate_weight + columns, columns < WIDTH, 0.0).to(tl.float32)
            terms = tl.load(x + places, inside, 0.0).to(tl.float32) * gate
            output = rounded(output * applied(_halving_sum(terms, WIDTH), "sigmoid"), DTYPE)
        total += output
    tl.store(out + places, total, inside)
