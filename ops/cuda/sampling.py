"""Log-softmax and seeded sampling, a program for each entry, with no sort of the vocabulary.

Tokens rank by logit, and equal logits by id, so a filter is its last token: the edge. Probability masses are integers,
so that no sum depends on its order.
"""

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

_ONE = constexpr(float(1 << 40))  # the mass of the likeliest token
_LOWEST = constexpr(float(np.finfo(np.float32).min))
_ANY_ID = constexpr(2**31 - 1)
_RAW, _SAMPLED = (constexpr(records.LOGPROBS_MODES.index(mode)) for mode in ("raw", "sampled"))
_NOT_FINITE = constexpr(records.NOT_FINITE)
_NOTHING_ALLOWED = constexpr(records.NOTHING_ALLOWED)
# An entry's size, and where its fields are, in words of 32 bits.
_WORDS = constexpr(SAMPLING_METADATA.itemsize // 4)
_FIELDS = {name: constexpr(field[1] // 4) for name, field in (SAMPLING_METADATA.fields or {}).items()}
_SEED, _TEMPERATURE, _TOP_P, _MIN_P = (_FIELDS[name] for name in ("seed", "temperature", "top_p", "min_p"))
_ROW, _EDITED_ROW, _SAMPLE, _POSITION = (_FIELDS[name] for name in ("row", "edited_row", "sample", "position"))
_TOP_K, _MODE, _TARGET, _NUM_TOP = (_FIELDS[name] for name in ("top_k", "mode", "target", "num_top"))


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
    ) -> None:
        logits = logits.float() if logits.stride(1) == 1 else logits.float().contiguous()
        edited = logits if edited is None else edited.float().contiguous()
        width = 1 + int(metadata["num_top"].max(initial=0))
        # [entry, the token and then the likeliest tokens, (id, bits of the log-probability)]
        results = torch.empty(len(metadata), width, 2, dtype=torch.int32, device=logits.device)
        if edited is logits:
            metadata = metadata.copy()
            metadata["edited_row"] = records.NONE
        if masks is not None and metadata["mask_row"].max(initial=-1) >= 0:
            metadata, edited = _masked(logits, edited, metadata, vocab_size, masks)
        words = runtime.upload(np.ascontiguousarray(metadata).view(np.int32), logits.device)
        block = min(8192, power_of_two(softmax_size))
        runtime.launch(
            _sample,
            (len(metadata),),
            *(logits, edited, words, results, logits.stride(0), vocab_size, softmax_size, width),
            BLOCK=block,
            num_warps=max(4, block // 512),
        )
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
def _peak(row: tensor, size: tensor, BLOCK: constexpr) -> tensor:
    """The largest logit, or infinity if any is NaN."""
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, size, BLOCK):
        x, _ = _read(row, first, size, BLOCK)
        peaks = tl.maximum(peaks, tl.where(x == x, x, float("inf")))
    return tl.max(peaks, 0)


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
def _choose(
    entry: tensor, row: tensor, size: tensor, peak: tensor, scale: tensor, BLOCK: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """A token, and the edge and mass of the tokens that it was sampled from."""
    top_k, top_p, min_p = tl.load(entry + _TOP_K), _float64(entry, _TOP_P), _float64(entry, _MIN_P)
    edge, edge_id = tl.full((), _LOWEST, tl.float32), tl.full((), _ANY_ID, tl.int32)
    by_rank = (top_k > 0) & (top_k < size)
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
        floor = peak + tl.log(min_p).to(tl.float32) / scale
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


@triton.jit(do_not_specialize=["width"])
def _sample(
    logits: tensor,
    edited: tensor,
    metadata: tensor,
    results: tensor,
    stride: tensor,
    vocab_size: tensor,
    softmax_size: tensor,
    width: tensor,
    BLOCK: constexpr,
) -> None:
    entry, result = metadata + tl.program_id(0) * _WORDS, results + tl.program_id(0) * 2 * width
    raw_row = logits + tl.load(entry + _ROW).to(tl.int64) * stride
    token, mode, edited_row = tl.load(entry + _TARGET), tl.load(entry + _MODE), tl.load(entry + _EDITED_ROW)
    temperature = _float64(entry, _TEMPERATURE)
    scale = tl.minimum(1 / tl.where(temperature > 0, temperature, 1.0), 1e30).to(tl.float32)
    scale = tl.maximum(scale, 1e-30)
    lowest, any_id = tl.full((), _LOWEST, tl.float32), tl.full((), _ANY_ID, tl.int32)
    row, edge, edge_id, peak, mass = raw_row, lowest, any_id, lowest, tl.zeros((), tl.int64)

    as_sampled = (token < 0) & (mode == _SAMPLED)
    if token < 0:
        if edited_row >= 0:
            row = edited + edited_row.to(tl.int64) * vocab_size
        peak = _peak(row, vocab_size, BLOCK)
        if tl.abs(peak) == float("inf"):
            token = tl.where(peak < 0, _NOTHING_ALLOWED, _NOT_FINITE)
        elif temperature == 0:
            mass = _masses(peak, peak, scale)
            token = _walk(row, vocab_size, peak, scale, peak, peak, any_id, mass, BLOCK)
            edge, edge_id = peak, token
        else:
            token, edge, edge_id, mass = _choose(entry, row, vocab_size, peak, scale, BLOCK)

    if (token >= 0) & ~as_sampled:
        # Mostly the softmax to report is the one that was sampled from, or at least has its peak.
        same_logits = (mass > 0) & (edited_row < 0) & (softmax_size == vocab_size)
        same_softmax = same_logits & (edge == lowest) & ((mode != _RAW) | (scale == 1))
        row, scale, edge, edge_id = raw_row, tl.where(mode == _RAW, 1.0, scale), lowest, any_id
        if ~same_logits:
            peak = _peak(row, softmax_size, BLOCK)
        if tl.abs(peak) == float("inf"):
            token = tl.full((), _NOT_FINITE, tl.int32)
        elif ~same_softmax:
            mass = _mass(row, softmax_size, peak, scale, edge, edge_id, BLOCK)
    tl.store(result, token)
    tl.store(result + 1, _log_prob(tl.load(row + token, token >= 0, float("nan")), peak, scale, mass))

    logit, top = tl.full((), float("inf"), tl.float32), any_id
    wanted = tl.where(token >= 0, tl.load(entry + _NUM_TOP), 0)
    for rank in range(1, width):
        if rank <= wanted:
            logit, top = _next_best(row, vocab_size, logit, top, BLOCK)
        shown = (rank <= wanted) & _within(logit, top, edge, edge_id)
        tl.store(result + 2 * rank, tl.where(shown, top, -1))
        tl.store(result + 2 * rank + 1, tl.where(shown, _log_prob(logit, peak, scale, mass), 0))
