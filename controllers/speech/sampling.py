"""The draw of a frame's semantic token: a penalty, filters before the temperature, and repetition-aware sampling."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.controllers.sampling import SamplingMetadata
from megaroll.controllers.speech.params import MAX_TOP_K
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.ops.interface import Kernels
from megaroll.ops.sampler_types import LOGPROBS_MODES, NONE, SamplerOutput

PENALTY_WINDOW, DUPLICATE_WINDOW = 16, 4  # frames
_RAW = LOGPROBS_MODES.index("raw")


class Penalty(NamedTuple):
    factor: float
    codes: list[int]


def draw(request: SpeechRequest, row: int, position: int) -> tuple[SamplingMetadata, Penalty]:
    """Draw the token at `position` from logits row `row`."""
    p, recent = request.sampling_params, [frame[0] for frame in request.frames[-PENALTY_WINDOW:]]
    last = recent[-DUPLICATE_WINDOW:]
    temperature, top_p = (p.temperature, p.top_p) if len(set(last)) == len(last) else (p.ras_temperature, p.ras_top_p)
    fields = (request.decoding.seed, temperature, top_p, 0.0, row, row, 0, position, p.top_k, _RAW, NONE, 0, NONE)
    return fields, Penalty(p.repetition_penalty, recent)


def greedy(row: int) -> SamplingMetadata:
    return (0, 0.0, 1.0, 0.0, row, NONE, 0, 0, 0, _RAW, NONE, 0, NONE)


def sample(kernels: Kernels, logits: Tensor, draws: np.ndarray, penalties: list[Penalty]) -> SamplerOutput:
    """One draw for each row of `logits`. The log-probabilities are those before the penalty and the filters."""
    size = logits.shape[1]
    factors = np.ones(logits.shape, np.float32)
    for row, (factor, codes) in zip(factors, penalties, strict=True):
        row[codes] = factor
    penalty = torch.from_numpy(factors).to(logits.device)
    edited = torch.where(logits > 0, logits / penalty, logits * penalty)
    # The kernel's own top-p comes after the temperature, and keeps the token that crosses it.
    draws = draws.copy()
    draws["top_k"] = _nucleus_sizes(edited.topk(min(MAX_TOP_K, size)).values.cpu().numpy(), draws)
    draws["top_p"] = 1.0
    return kernels.sample(logits, draws, size, size, edited)


def _nucleus_sizes(best: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """How many of each row's sorted logits hold no more than top-p of the top-k's mass; at least one."""
    counts = np.minimum(draws["top_k"], best.shape[1])
    with np.errstate(invalid="ignore"):  # the kernel reports logits that are not finite
        masses = np.exp(best.astype(np.float64) - best[:, :1]).cumsum(axis=1)
    limits = draws["top_p"] * masses[np.arange(len(best)), counts - 1]
    return (masses <= limits[:, None]).sum(axis=1).clip(1, counts)
