"""The two ends of a mixture of experts: routing, and the ordered sum of a token's outputs.

Routing follows `models/layers/experts.py` operation for operation. Row `token * topk + slot` is a token's copy for the
slot-th of its experts. No row is ever moved: the products find an expert's rows in its list of members.

The experts are divided into up to 32 equal runs. A token's outputs are added in expert order within a run, and the runs
in a balanced tree. A rank of an EP group then holds a subtree, and sends one row for each token.
"""

import math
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

_MAX_RUNS = 32
_LOWEST = constexpr(-(1 << 63))


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, topk], ascending
    weights: Tensor  # float32 [tokens, topk]
    members: Tensor  # int32 [local experts, tokens]: each one's rows, in any order


class Held(NamedTuple):
    """The experts whose rows are there to be added, of a layer's `total`, and the biases of their second product."""

    total: int
    experts: range
    biases: Stack | None = None

    @classmethod
    def all_of(cls, total: int) -> "Held":
        return cls(total, range(total))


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


def holds_subtrees(num_experts: int, ranks: int) -> bool:
    """Whether the balanced sum of what `combine` gives each of so many ranks is what it would give one."""
    return math.gcd(num_experts, _MAX_RUNS) % ranks == 0


def combine(
    parts: Tensor,
    experts: Tensor | None,
    weights: Tensor | None,
    dtype: torch.dtype,
    held: Held,
    shared: Shared | None = None,
    experts_per_part: int = 0,
) -> Tensor:
    """Add each token's rows, with their experts' biases times `weights`, and then `shared`.

    A row is the balanced sum of its `parts` [parts, rows, width]. With `experts_per_part`, the parts come from the
    ranks that hold so many experts each, and a row is read from its expert's part alone.
    With no `experts`, each token has one row.
    """
    _, num_rows, width = parts.shape
    tokens, topk = (num_rows, 1) if experts is None else experts.shape
    assert parts.is_contiguous() and num_rows == tokens * topk
    assert held.biases is None or held.biases.like.dtype == dtype
    out = parts.new_empty(tokens, width, dtype=dtype)
    columns = min(1024, power_of_two(width))
    rows = max(1, 1024 // columns)
    runs = math.gcd(held.total, _MAX_RUNS) if topk > 2 else 1  # two terms have only one order
    launch(
        _combine,
        (cdiv(tokens, rows), cdiv(width, columns)),
        *(parts, experts, weights, *(shared or (None, None, None)), out, tokens),
        *(held.biases and held.biases.addresses, held.experts.start, len(held.experts)),
        WIDTH=width,
        TOPK=topk,
        PARTS=len(parts),
        EXPERTS_PER_PART=experts_per_part,
        RUN=held.total // runs,
        LEVELS=runs.bit_length() - 1,
        ROWS=rows,
        COLUMNS=columns,
        ALL_COLUMNS=power_of_two(width),
        num_warps=8,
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


@triton.jit
def _leave_run(total: tensor, lefts: tl.tuple, changed: tensor, DTYPE: constexpr) -> tuple[tensor, tl.tuple]:
    """Go on to a later run, whose number differs in the bits `changed`, or stay if there are none.

    `total` is the sum of the present run. `lefts[level]` is the finished subtree to its left at that level, or zero.
    """
    kept = ()
    for level in tl.static_range(len(lefts)):
        merged = rounded(lefts[level] + total, DTYPE)  # replayed experts may come in any order, and none is lost
        is_complete = (changed >> level) > 1
        left = tl.where((changed >> level) == 1, merged, tl.where(is_complete, 0.0, lefts[level]))
        kept += (left,)  # type: ignore[assignment]
        total = tl.where(is_complete, merged, total)
    return tl.where(changed > 0, 0.0, total), kept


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
    RUN: constexpr,
    LEVELS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    ALL_COLUMNS: constexpr,
) -> None:
    DTYPE: constexpr = out.dtype.element_ty
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = tokens < count
    inside = real & (columns < WIDTH)
    stride = count.to(tl.int64) * (TOPK * WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    lefts = ()
    for _ in tl.static_range(LEVELS):
        lefts += (total,)  # type: ignore[assignment]
    expert = tl.zeros((ROWS, 1), tl.int32)
    for slot in tl.static_range(TOPK):
        rows = tokens * TOPK + slot
        previous = expert
        if experts is not None:
            expert = tl.load(experts + rows, real, 0).to(tl.int32)
        local = expert - first_expert
        is_held = real & (local >= 0) & (local < local_experts)
        wanted = inside & is_held  # the other rows were never written
        first = parts + rows * WIDTH + columns
        if EXPERTS_PER_PART > 0:
            output = tl.load(first + expert // EXPERTS_PER_PART * stride, wanted, 0.0).to(tl.float32)
        else:
            output = tree_sum(first, stride, wanted, PARTS)
        output = rounded(output, DTYPE)
        if biases is not None:
            bias = tl.load(tl.load(biases + tl.where(is_held, local, 0)).to(out.dtype) + columns, wanted, 0.0)
            output = rounded(output + bias.to(tl.float32) * tl.load(weights + rows, is_held, 0.0), DTYPE)
        if LEVELS > 0 and slot > 0:
            total, lefts = _leave_run(total, lefts, (previous // RUN) ^ (expert // RUN), DTYPE)
        total = rounded(total + output, DTYPE)
    for level in tl.static_range(LEVELS):
        total = rounded(lefts[level] + total, DTYPE)
    places = tokens * WIDTH + columns
    if shared is not None:
        output = tl.load(shared + places, inside, 0.0).to(tl.float32)
        if gate_weight is not None:
            every = tl.arange(0, ALL_COLUMNS)[None, :]  # each program of a row works the gate out for itself
            gate = tl.load(gate_weight + every, every < WIDTH, 0.0).to(tl.float32)
            terms = tl.load(x + tokens * WIDTH + every, real & (every < WIDTH), 0.0).to(tl.float32) * gate
            output = rounded(output * applied(_halving_sum(terms, WIDTH), "sigmoid"), DTYPE)
        total += output
    tl.store(out + places, total, inside)
