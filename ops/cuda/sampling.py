"""Log-softmax and seeded sampling, with no sort of the vocabulary.

Tokens rank by logit, and equal logits by id, so a filter is its last token: the edge. Probability masses are integers,
so no sum depends on its order, nor on how the vocabulary is split among programs or ranks.

Two passes, with a program for each span of the vocabulary, find the spans' peaks and masses. A program for each entry
then picks a span and walks through it. For top-k, top-p and min-p, a third pass first gathers the few tokens that could
be within the filter, and the search for its edge reads only those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops import sampler_types as records
from megaroll.ops.cuda import runtime
from megaroll.ops.sampler_types import SAMPLING_METADATA, SamplerOutput

SPAN = 4096  # tokens
LANES = 128  # the largest top_k for which candidates are gathered
MAX_CANDIDATES = 16384  # with more, the search reads the whole row
_ONE = constexpr(float(1 << 40))  # the mass of the likeliest token
_LOWEST = constexpr(float(np.finfo(np.float32).min))
_ANY_ID = constexpr(2**31 - 1)
_RAW, _SAMPLED = (constexpr(records.LOGPROBS_MODES.index(mode)) for mode in ("raw", "sampled"))
_EDGE = constexpr(records.EDGE_MODE)
_NOT_FINITE = constexpr(records.NOT_FINITE)
_NOTHING_ALLOWED = constexpr(records.NOTHING_ALLOWED)
# An entry's size, and where its fields are, in words of 32 bits.
_WORDS = constexpr(SAMPLING_METADATA.itemsize // 4)
_FIELDS = {name: constexpr(field[1] // 4) for name, field in (SAMPLING_METADATA.fields or {}).items()}
_SEED, _TEMPERATURE, _TOP_P, _MIN_P = (_FIELDS[name] for name in ("seed", "temperature", "top_p", "min_p"))
_ROW, _EDITED_ROW, _SAMPLE, _POSITION = (_FIELDS[name] for name in ("row", "edited_row", "sample", "position"))
_TOP_K, _MODE, _TARGET, _NUM_TOP = (_FIELDS[name] for name in ("top_k", "mode", "target", "num_top"))


class Shards(NamedTuple):
    """Of logits that are this rank's equal part of the vocabulary."""

    rank: int
    gather: Callable[[Tensor], Tensor]  # every rank's tensor, stacked


class OwnEntries(NamedTuple):
    """Of logits and metadata that are this rank's part of a step's rows, with all of the vocabulary."""

    indexes: np.ndarray  # of our entries, in `of_all`
    of_all: np.ndarray  # the metadata of the whole step
    gather: Callable[[Tensor], Tensor]

    def joined(self, results: Tensor) -> Tensor:
        """The results of all entries, from ours."""
        placed = results.new_zeros(len(self.of_all), *results.shape[1:])
        placed.index_copy_(0, runtime.upload(self.indexes, results.device), results)
        return self.gather(placed).sum(0, dtype=torch.int32)


def works_on_shards(metadata: np.ndarray) -> bool:
    return not (_has_filter(metadata) or metadata["num_top"].any())


def _has_filter(metadata: np.ndarray) -> bool:
    filters = (metadata["top_k"] > 0) | (metadata["top_p"] < 1) | (metadata["min_p"] > 0)
    return bool((filters & (metadata["temperature"] > 0) & (metadata["target"] < 0)).any())


class PendingSamplerOutput:
    """Sampling under way. `tokens` is on the device, where the next step can use them before the host has seen them."""

    def __init__(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        vocab_size: int,
        softmax_size: int,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
        shards: Shards | OwnEntries | None = None,
        edits_failure: int = records.NOT_FINITE,
    ) -> None:
        """`edits_failure` takes the place of a token whose edited logits are not finite, though its own are."""
        logits = logits.float() if logits.stride(1) == 1 else logits.float().contiguous()
        edited = logits if edited is None else edited.float().contiguous()
        if edited is logits and np.count_nonzero(metadata["edited_row"] != records.NONE):
            metadata = metadata.copy()
            metadata["edited_row"] = records.NONE
        if masks is not None and metadata["mask_row"].max(initial=-1) >= 0:
            metadata, edited = _masked(logits, edited, metadata, vocab_size, masks)
        sizes = vocab_size, softmax_size
        if isinstance(shards, OwnEntries):
            results = shards.joined(
                _launch(logits, edited, metadata, *sizes, _width(shards.of_all), None, edits_failure)
            )
        else:
            results = _launch(logits, edited, metadata, *sizes, _width(metadata), shards, edits_failure)
        self.tokens = results[:, 0, 0]
        self._download = runtime.Download(results)

    def wait(self) -> SamplerOutput:
        results = self._download.wait()
        tokens = results[..., 0].copy()
        log_probs = results[..., 1].copy().view(np.float32)
        return SamplerOutput(tokens[:, 0], log_probs[:, 0], tokens[:, 1:], log_probs[:, 1:])


def sample(
    logits: Tensor,
    metadata: np.ndarray,
    vocab_size: int,
    softmax_size: int,
    edited: Tensor | None = None,
    masks: np.ndarray | None = None,
) -> SamplerOutput:
    return PendingSamplerOutput(logits, metadata, vocab_size, softmax_size, edited, masks).wait()


def _width(metadata: np.ndarray) -> int:
    return 1 + int(metadata["num_top"].max(initial=0))


def _launch(
    logits: Tensor,
    edited: Tensor,
    metadata: np.ndarray,
    vocab_size: int,
    softmax_size: int,
    width: int,
    shards: Shards | None,
    edits_failure: int,
) -> Tensor:
    """int32 [entry, the token and then the likeliest tokens, (id, bits of the log-probability)]."""
    count = len(metadata)
    columns = softmax_size if shards is None else logits.shape[1]
    span = min(SPAN, power_of_two(columns))
    num_spans = cdiv(columns, span)
    rank = 0 if shards is None else shards.rank
    sizes = [min(columns, max(0, size - rank * columns)) for size in (vocab_size, softmax_size)]
    words = runtime.upload(np.ascontiguousarray(metadata).view(np.int32), logits.device)
    rows: tuple[Any, ...] = (logits, edited, words, logits.stride(0), *sizes)
    grid = (count, num_spans)

    capacity = MAX_CANDIDATES if num_spans > 1 and _has_filter(metadata) else 0
    lanes = min(LANES, span)
    peaks = logits.new_empty(num_spans, count, 2)  # of the logits to sample from, and of those to report
    lane_peaks, floors, candidates = peaks, peaks, (peaks, words, 0)  # no kernel touches them without a capacity
    if capacity:
        lane_peaks, floors = logits.new_empty(count * num_spans * lanes), logits.new_empty(count)
        candidates = logits.new_empty(count * capacity), words.new_empty(count * capacity), capacity
    runtime.launch(_span_peaks, grid, *rows, peaks, lane_peaks, capacity, SPAN=span, LANES=lanes)
    peaks = peaks if shards is None else shards.gather(peaks).flatten(0, 1)

    spans: dict[str, Any] = {"SPAN": span, "SPANS": power_of_two(len(peaks))}
    sums = words.new_empty(num_spans, count, 3, dtype=torch.int64)  # those two masses, and the number of candidates
    runtime.launch(_span_sums, grid, *rows, peaks, len(peaks), lane_peaks, capacity, floors, sums, LANES=lanes, **spans)
    sums = sums if shards is None else shards.gather(sums).flatten(0, 1)

    if capacity:
        runtime.launch(_gather_candidates, grid, *rows, floors, sums, *candidates, num_warps=16, **spans)

    results = words.new_empty(count, width, 2)
    runtime.launch(
        _sample,
        (count,),
        *rows,
        *(peaks, sums, len(peaks), *candidates, results, width, edits_failure),
        *(rank * columns, rank * columns + logits.shape[1], rank * num_spans, num_spans),
        num_warps=max(4, span // 256),
        **spans,
    )
    # Only the rank that has an entry's token writes anything but zeros.
    return results if shards is None else shards.gather(results).sum(0, dtype=torch.int32)


def _masked(
    logits: Tensor, edited: Tensor, metadata: np.ndarray, vocab_size: int, masks: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """The same metadata, with each edit and mask applied to a row of the entry's own."""
    metadata, changed = metadata.copy(), np.flatnonzero((metadata["mask_row"] >= 0) | (metadata["edited_row"] >= 0))
    sources = np.stack([metadata[name][changed] for name in ("row", "edited_row", "mask_row")], 1).astype(np.int32)
    metadata["edited_row"][changed] = np.arange(len(changed))
    out = logits.new_empty(len(changed), vocab_size)
    tables = (runtime.upload(table, logits.device) for table in (sources, masks.view(np.int32)))
    grid = (len(changed), cdiv(vocab_size, 4096))
    runtime.launch(_mask, grid, logits, edited, *tables, out, logits.stride(0), masks.shape[1], vocab_size, BLOCK=4096)
    return metadata, out


@triton.jit
def _mask(
    logits: tensor,
    edited: tensor,
    sources: tensor,
    masks: tensor,
    out: tensor,
    stride: tensor,
    mask_stride: tensor,
    vocab_size: tensor,
    BLOCK: constexpr,
) -> None:
    source = sources + 3 * tl.program_id(0)
    row, edited_row, mask_row = logits + tl.load(source).to(tl.int64) * stride, tl.load(source + 1), tl.load(source + 2)
    if edited_row >= 0:
        row = edited + edited_row.to(tl.int64) * vocab_size
    x, ids = _read(row, tl.program_id(1) * BLOCK, vocab_size, BLOCK)
    masked = ids < tl.where(mask_row >= 0, vocab_size, 0)
    words = tl.load(masks + mask_row.to(tl.int64) * mask_stride + ids // 32, masked, -1)
    x = tl.where(((words >> (ids % 32)) & 1) == 1, x, float("-inf"))
    tl.store(out + tl.program_id(0).to(tl.int64) * vocab_size + ids, x, ids < vocab_size)


@triton.jit
def _read(row: tensor, first: tensor, size: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    ids = first + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < size, float("-inf")), ids


@triton.jit
def _masses(x: tensor, peak: tensor, scale: tensor) -> tensor:
    return (tl.exp((x - peak) * scale) * _ONE).to(tl.int64)


@triton.jit
def _within(x: tensor, ids: tensor, edge: tensor, edge_id: tensor) -> tensor:
    return (x > edge) | ((x == edge) & (ids <= edge_id))


@triton.jit
def _peak(x: tensor) -> tensor:
    """The largest logit, or infinity if any is NaN."""
    return tl.max(tl.where(x == x, x, float("inf")), 0)


@triton.jit
def _mass(
    row: tensor, size: tensor, peak: tensor, scale: tensor, edge: tensor, edge_id: tensor, BLOCK: constexpr
) -> tensor:
    sums = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, size, BLOCK):
        x, ids = _read(row, first, size, BLOCK)
        sums += tl.where(_within(x, ids, edge, edge_id), _masses(x, peak, scale), 0)
    return tl.sum(sums, 0)


@triton.jit
def _next_best(row: tensor, size: tensor, edge: tensor, edge_id: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """The likeliest token past an edge. Its logit is minus infinity if there is none."""
    best, best_ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        x, ids = _read(row, first, size, BLOCK)
        better = (x > best) & ~_within(x, ids, edge, edge_id)
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    value = tl.max(best, 0)
    return value, tl.min(tl.where(best == value, best_ids, _ANY_ID), 0)


@triton.jit
def _walk(
    row: tensor,
    size: tensor,
    peak: tensor,
    scale: tensor,
    ceiling: tensor,
    edge: tensor,
    edge_id: tensor,
    target: tensor,
    BLOCK: constexpr,
) -> tensor:
    """Going by id through the tokens from `ceiling` down to the edge: the one at which their mass reaches `target`."""
    token, first = tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    while (token < 0) & (first < size):
        x, ids = _read(row, first, size, BLOCK)
        masses = tl.where(_within(x, ids, edge, edge_id) & (x <= ceiling), _masses(x, peak, scale), 0)
        mass = tl.sum(masses, 0)
        if mass >= target:
            token = tl.min(tl.where(tl.cumsum(masses, 0) >= target, ids, _ANY_ID), 0)
        target -= mass
        first += BLOCK
    return token


@triton.jit
def _edge_at(
    row: tensor, size: tensor, peak: tensor, scale: tensor, low: tensor, target: tensor, BLOCK: constexpr
) -> tuple[tensor, tensor]:
    """Going by rank down to the logit `low`: the token at which the mass reaches `target`. A scale of 0 counts tokens.

    Each pass halves the range of logits, and then shrinks it to logits that occur.
    """
    high, above = peak, tl.zeros((), tl.int64)  # `above` is the mass of the logits over `high`
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        sums = tl.zeros((BLOCK,), tl.int64)
        over, under = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), float("-inf"), tl.float32)
        for first in range(0, size, BLOCK):
            x, _ = _read(row, first, size, BLOCK)
            sums += tl.where(x >= middle, _masses(x, peak, scale), 0)
            over = tl.minimum(over, tl.where(x >= middle, x, float("inf")))
            under = tl.maximum(under, tl.where(x >= middle, float("-inf"), x))
        mass, next_down = tl.sum(sums, 0), tl.max(under, 0)
        if mass >= target:
            low = tl.min(over, 0)
        else:
            high, above = next_down, mass
    token = _walk(row, size, peak, scale, low, low, _ANY_ID, target - above, BLOCK)
    return low, tl.where(token < 0, _ANY_ID, token)  # if the target is never reached, all tokens are within


@triton.jit
def _float64(entry: tensor, FIELD: constexpr) -> tensor:
    return tl.load((entry + FIELD).to(tl.pointer_type(tl.float64)))


@triton.jit
def _quantile_target(entry: tensor, mass: tensor) -> tensor:
    """A mass from 1 to `mass`, by Philox4x32-10."""
    seed, zero = tl.load((entry + _SEED).to(tl.pointer_type(tl.uint64))), tl.zeros((), tl.int32)
    high, low, _, _ = tl.philox(seed, tl.load(entry + _POSITION), tl.load(entry + _SAMPLE), zero, zero)
    bits = (high.to(tl.int64) << 21) | (low.to(tl.int64) >> 11)
    quantile = bits.to(tl.float64) * (1.0 / (1 << 53))
    return tl.minimum((quantile * mass.to(tl.float64)).to(tl.int64) + 1, mass)


@triton.jit
def _scales(entry: tensor) -> tuple[tensor, tensor]:
    """The inverse temperatures for sampling and for reporting."""
    temperature = _float64(entry, _TEMPERATURE)
    scale = tl.minimum(1 / tl.where(temperature > 0, temperature, 1.0), 1e30).to(tl.float32)
    scale = tl.maximum(scale, 1e-30)
    return scale, tl.where(tl.load(entry + _MODE) == _RAW, 1.0, scale)


@triton.jit
def _ranks_tokens(entry: tensor, vocab_size: tensor) -> tensor:
    top_k = tl.load(entry + _TOP_K)
    return (top_k > 0) & (top_k < vocab_size)


@triton.jit
def _filters(entry: tensor, vocab_size: tensor) -> tensor:
    has_filter = _ranks_tokens(entry, vocab_size) | (_float64(entry, _TOP_P) < 1) | (_float64(entry, _MIN_P) > 0)
    return has_filter & (_float64(entry, _TEMPERATURE) > 0) & (tl.load(entry + _TARGET) < 0)


@triton.jit
def _read_span(
    logits: tensor,
    edited: tensor,
    entry: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    SPAN: constexpr,
) -> tuple[tensor, tensor]:
    """This program's span of the logits to sample from, and of those to report."""
    first = tl.program_id(1) * SPAN
    raw, ids = _read(logits + tl.load(entry + _ROW).to(tl.int64) * stride, first, softmax_size, SPAN)
    x = tl.where(ids < vocab_size, raw, float("-inf"))
    edited_row = tl.load(entry + _EDITED_ROW)
    if edited_row >= 0:
        x, ids = _read(edited + edited_row.to(tl.int64) * vocab_size, first, vocab_size, SPAN)
    return x, raw


@triton.jit
def _place(span: tensor) -> tensor:
    """Of this program's entry, in a table [span, entry]."""
    return span * tl.num_programs(0) + tl.program_id(0)


@triton.jit(do_not_specialize=["capacity"])
def _span_peaks(
    logits: tensor,
    edited: tensor,
    metadata: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    peaks: tensor,
    lane_peaks: tensor,
    capacity: tensor,
    SPAN: constexpr,
    LANES: constexpr,
) -> None:
    entry = metadata + tl.program_id(0) * _WORDS
    x, raw = _read_span(logits, edited, entry, stride, vocab_size, softmax_size, SPAN)
    out = peaks + 2 * _place(tl.program_id(1))
    tl.store(out, _peak(x))
    tl.store(out + 1, _peak(raw))
    if capacity > 0:
        first = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * LANES
        tl.store(lane_peaks + first + tl.arange(0, LANES), tl.max(tl.reshape(x, (SPAN // LANES, LANES)), 0))


@triton.jit
def _floor(
    entry: tensor, lane_peaks: tensor, vocab_size: tensor, peak: tensor, SPANS: constexpr, LANES: constexpr
) -> tensor:
    """A logit below which no token is within the entry's filter, or moves its edge."""
    scale, _ = _scales(entry)
    top_p = _float64(entry, _TOP_P)
    floor = tl.full((), _LOWEST, tl.float32)
    if _ranks_tokens(entry, vocab_size):
        if tl.load(entry + _TOP_K) <= LANES:  # each lane has a token that reaches the lowest of the lanes' peaks
            spans = tl.arange(0, SPANS)[:, None]
            places = (tl.program_id(0) * tl.num_programs(1) + spans) * LANES + tl.arange(0, LANES)[None, :]
            floor = tl.min(tl.max(tl.load(lane_peaks + places, spans < tl.num_programs(1), float("-inf")), 0), 0)
    elif top_p < 1:  # all tokens below it together have less than 1 - top_p of the peak's own mass
        floor = peak + (tl.log((1 - top_p) / vocab_size).to(tl.float32) - 0.1) / scale
    else:
        floor = _min_p_floor(entry, peak, scale)
    return tl.maximum(floor, _LOWEST)


@triton.jit
def _min_p_floor(entry: tensor, peak: tensor, scale: tensor) -> tensor:
    return peak + tl.log(_float64(entry, _MIN_P)).to(tl.float32) / scale


@triton.jit(do_not_specialize=["num_spans", "capacity"])
def _span_sums(
    logits: tensor,
    edited: tensor,
    metadata: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    peaks: tensor,
    num_spans: tensor,
    lane_peaks: tensor,
    capacity: tensor,
    floors: tensor,
    sums: tensor,
    SPAN: constexpr,
    SPANS: constexpr,
    LANES: constexpr,
) -> None:
    entry = metadata + tl.program_id(0) * _WORDS
    x, raw = _read_span(logits, edited, entry, stride, vocab_size, softmax_size, SPAN)
    spans = tl.arange(0, SPANS)
    ours = peaks + 2 * _place(spans)
    peak = tl.max(tl.load(ours, spans < num_spans, float("-inf")), 0)
    raw_peak = tl.max(tl.load(ours + 1, spans < num_spans, float("-inf")), 0)
    scale, raw_scale = _scales(entry)
    raw_mass = tl.sum(_masses(raw, raw_peak, raw_scale), 0)
    mass = raw_mass
    if (tl.load(entry + _EDITED_ROW) >= 0) | (vocab_size != softmax_size) | (peak != raw_peak) | (scale != raw_scale):
        mass = tl.sum(_masses(x, peak, scale), 0)
    out = sums + 3 * _place(tl.program_id(1))
    tl.store(out, mass)
    tl.store(out + 1, raw_mass)
    if capacity > 0:
        floor = tl.full((), float("inf"), tl.float32)
        if _filters(entry, vocab_size):
            floor = _floor(entry, lane_peaks, vocab_size, peak, SPANS, LANES)
        tl.store(out + 2, tl.sum((x >= floor).to(tl.int32), 0))
        tl.store(floors + tl.program_id(0), floor, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["capacity"])
def _gather_candidates(
    logits: tensor,
    edited: tensor,
    metadata: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    floors: tensor,
    sums: tensor,
    candidates: tensor,
    candidate_ids: tensor,
    capacity: tensor,
    SPAN: constexpr,
    SPANS: constexpr,
) -> None:
    """They stay in the order of their ids."""
    span = tl.program_id(1)
    spans = tl.arange(0, SPANS)
    counts = tl.load(sums + 3 * _place(spans) + 2, spans < tl.num_programs(1), 0)
    if (tl.load(sums + 3 * _place(span) + 2) > 0) & (tl.sum(counts, 0) <= capacity):
        entry = metadata + tl.program_id(0) * _WORDS
        x, _ = _read_span(logits, edited, entry, stride, vocab_size, softmax_size, SPAN)
        kept = x >= tl.load(floors + tl.program_id(0))
        first = tl.program_id(0).to(tl.int64) * capacity + tl.sum(tl.where(spans < span, counts, 0), 0)
        places = first + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(candidates + places, x, kept)
        tl.store(candidate_ids + places, span * SPAN + tl.arange(0, SPAN), kept)


@triton.jit
def _choose(
    entry: tensor,
    row: tensor,
    size: tensor,
    by_rank: tensor,
    peak: tensor,
    scale: tensor,
    mass: tensor,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """A token, and the edge and mass of the tokens that it was sampled from. `mass` is that of the whole vocabulary."""
    top_k, top_p, min_p = tl.load(entry + _TOP_K), _float64(entry, _TOP_P), _float64(entry, _MIN_P)
    edge, edge_id = tl.full((), _LOWEST, tl.float32), tl.full((), _ANY_ID, tl.int32)
    if by_rank:
        count = top_k.to(tl.int64) * _masses(peak, peak, scale)
        edge, edge_id = _edge_at(row, size, peak, tl.zeros((), tl.float32), edge, count, BLOCK)
        mass = _mass(row, size, peak, scale, edge, edge_id, BLOCK)
    if top_p < 1:
        nucleus = tl.ceil(top_p * mass.to(tl.float64)).to(tl.int64)
        # Logits 30 below the peak have no mass.
        low = tl.maximum(edge, peak - 30 / scale)
        edge, edge_id = _edge_at(row, size, peak, scale, low, tl.minimum(tl.maximum(nucleus, 1), mass), BLOCK)
    if min_p > 0:
        floor = _min_p_floor(entry, peak, scale)
        edge, edge_id = tl.maximum(edge, floor), tl.where(floor > edge, _ANY_ID, edge_id)
    if (top_p < 1) | (min_p > 0):
        mass = _mass(row, size, peak, scale, edge, edge_id, BLOCK)
    if by_rank:
        _, token = _edge_at(row, size, peak, scale, edge, _quantile_target(entry, mass), BLOCK)
    else:
        token = _walk(row, size, peak, scale, peak, edge, edge_id, _quantile_target(entry, mass), BLOCK)
    return token, edge, edge_id, mass


@triton.jit
def _log_prob(logit: tensor, peak: tensor, scale: tensor, mass: tensor) -> tensor:
    gap = (logit.to(tl.float64) - peak.to(tl.float64)) * scale.to(tl.float64)
    return (gap - tl.log(mass.to(tl.float64) * (1 / _ONE))).to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit(
    do_not_specialize=[
        "num_spans",
        "capacity",
        "width",
        "edits_failure",
        "first_id",
        "end_id",
        "first_span",
        "num_own_spans",
    ]
)
def _sample(
    logits: tensor,
    edited: tensor,
    metadata: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    peaks: tensor,
    sums: tensor,
    num_spans: tensor,
    candidates: tensor,
    candidate_ids: tensor,
    capacity: tensor,
    results: tensor,
    width: tensor,
    edits_failure: tensor,
    first_id: tensor,
    end_id: tensor,
    first_span: tensor,
    num_own_spans: tensor,
    SPAN: constexpr,
    SPANS: constexpr,
) -> None:
    """`token` counts from `first_id`, the start of this rank's shard. It is 0 if another rank has the token."""
    entry, result = metadata + tl.program_id(0) * _WORDS, results + tl.program_id(0) * 2 * width
    raw_row = logits + tl.load(entry + _ROW).to(tl.int64) * stride
    target, edited_row = tl.load(entry + _TARGET), tl.load(entry + _EDITED_ROW)
    scale, raw_scale = _scales(entry)
    spans = tl.arange(0, SPANS)
    places, real = _place(spans), spans < num_spans
    span_peaks = tl.load(peaks + 2 * places, real, float("-inf"))
    span_masses = tl.load(sums + 3 * places, real, 0)
    raw_peak = tl.max(tl.load(peaks + 2 * places + 1, real, float("-inf")), 0)
    lowest, any_id = tl.full((), _LOWEST, tl.float32), tl.full((), _ANY_ID, tl.int32)
    row, edge, edge_id, peak, mass = raw_row, lowest, any_id, tl.max(span_peaks, 0), tl.sum(span_masses, 0)

    is_ours = (target < 0) | ((target >= first_id) & (target < end_id))
    token = tl.where(is_ours, target - first_id, 0)
    if target < 0:
        if edited_row >= 0:
            row = edited + edited_row.to(tl.int64) * vocab_size
        if tl.abs(peak) == float("inf"):
            token = tl.where(tl.abs(raw_peak) == float("inf"), _NOT_FINITE, edits_failure)
            token = tl.where(peak < 0, _NOTHING_ALLOWED, token)
        elif _filters(entry, vocab_size):
            count = tl.sum(tl.load(sums + 3 * places + 2, real, 0), 0).to(tl.int32)  # unset with no capacity
            is_gathered = (capacity > 0) & (count <= capacity)
            first = tl.program_id(0).to(tl.int64) * capacity
            searched = row
            if is_gathered:
                searched = candidates + first
            size = tl.where(is_gathered, count, vocab_size)
            by_rank = _ranks_tokens(entry, vocab_size)
            token, edge, edge_id, mass = _choose(entry, searched, size, by_rank, peak, scale, mass, SPAN)
            if is_gathered:
                token = tl.load(candidate_ids + first + token, token >= 0, _NOT_FINITE)
                edge_id = tl.load(candidate_ids + first + edge_id, edge_id < count, _ANY_ID)
        else:
            is_greedy = _float64(entry, _TEMPERATURE) == 0
            if is_greedy:
                span = tl.min(tl.where(span_peaks == peak, spans, _ANY_ID), 0)
                mass = _masses(peak, peak, scale)
                edge, rest = peak, mass
            else:
                rest = _quantile_target(entry, mass)
                span = tl.min(tl.where(tl.cumsum(span_masses, 0) >= rest, spans, _ANY_ID), 0)
                rest -= tl.sum(tl.where(spans < span, span_masses, 0), 0)
            is_ours = (span >= first_span) & (span - first_span < num_own_spans)
            token = tl.zeros((), tl.int32)
            if is_ours:
                start = (span - first_span) * SPAN
                token = _walk(row + start, vocab_size - start, peak, scale, peak, edge, any_id, rest, SPAN)
                token = tl.where(token < 0, _NOT_FINITE, start + token)
            edge_id = tl.where(is_greedy, token, any_id)

    reports_edge = (token >= 0) & (tl.load(entry + _MODE) == _EDGE)
    filter_id, filter_bits = edge_id, edge.to(tl.int32, bitcast=True)
    if (token >= 0) & ((target >= 0) | (tl.load(entry + _MODE) != _SAMPLED)):
        row, edge, edge_id, peak, scale = raw_row, lowest, any_id, raw_peak, raw_scale
        mass = tl.sum(tl.load(sums + 3 * places + 1, real, 0), 0)
        token = tl.where(tl.abs(peak) == float("inf"), _NOT_FINITE, token)
    is_ours = tl.where(token < 0, first_id == 0, is_ours)
    log_prob = _log_prob(tl.load(row + token, is_ours & (token >= 0), float("nan")), peak, scale, mass)
    tl.store(result, tl.where(reports_edge, filter_id, tl.where(is_ours, first_id + token, 0)))
    tl.store(result + 1, tl.where(reports_edge, filter_bits, tl.where(is_ours, log_prob, 0)))

    logit, top = tl.full((), float("inf"), tl.float32), any_id
    wanted = tl.where(token >= 0, tl.load(entry + _NUM_TOP), 0)
    for rank in range(1, width):
        if rank <= wanted:
            logit, top = _next_best(row, vocab_size, logit, top, SPAN)
        shown = (rank <= wanted) & _within(logit, top, edge, edge_id)
        tl.store(result + 2 * rank, tl.where(shown, top, -1))
        tl.store(result + 2 * rank + 1, tl.where(shown, _log_prob(logit, peak, scale, mass), 0))
