"""Sampling a frame's semantic token: a penalty, filters before the temperature, and repetition-aware sampling."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.controllers.sampling import SamplingMetadata, new_metadata
from megaroll.controllers.speech.params import MAX_TOP_K
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.ops.interface import Kernels
from megaroll.ops.sampler_types import SamplerOutput

PENALTY_WINDOW = 16  # frames
DUPLICATE_WINDOW = 4  # frames


class Penalty(NamedTuple):
    factor: float
    codes: list[int]


def metadata_to_sample(request: SpeechRequest, row: int, position: int) -> tuple[SamplingMetadata, Penalty]:
    """For sampling the token at `position` from row `row` of the logits."""
    params = request.sampling_params
    recent = [frame[0] for frame in request.frames[-PENALTY_WINDOW:]]
    last = recent[-DUPLICATE_WINDOW:]
    has_duplicate = len(set(last)) < len(last)
    metadata = new_metadata(
        seed=request.decoding.seed,
        temperature=params.ras_temperature if has_duplicate else params.temperature,
        top_p=params.ras_top_p if has_duplicate else params.top_p,
        row=row,
        edited_row=row,
        position=position,
        top_k=params.top_k,
    )
    return metadata, Penalty(params.repetition_penalty, recent)


def greedy(row: int) -> SamplingMetadata:
    return new_metadata(row=row)


def sample(kernels: Kernels, logits: Tensor, metadata: np.ndarray, penalties: list[Penalty]) -> SamplerOutput:
    """Sample one token from each row of `logits`. The log-probabilities are from before the penalty and filters."""
    size = logits.shape[1]
    factors = np.ones(logits.shape, np.float32)
    for row, (factor, codes) in zip(factors, penalties, strict=True):
        row[codes] = factor
    penalty = torch.from_numpy(factors).to(logits.device)
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    # The kernel's own top-p comes after the temperature, and keeps the token that crosses it.
    metadata = metadata.copy()
    metadata["top_k"] = _nucleus_sizes(penalized.topk(min(MAX_TOP_K, size)).values.cpu().numpy(), metadata)
    metadata["top_p"] = 1.0
    return kernels.sample(logits, metadata, size, size, penalized)


def _nucleus_sizes(best: np.ndarray, metadata: np.ndarray) -> np.ndarray:
    """For each row, how many of the sorted logits fit within top-p of the top-k's probability mass; at least one."""
    counts = np.minimum(metadata["top_k"], best.shape[1])
    with np.errstate(invalid="ignore"):  # the kernel reports logits that are not finite
        masses = np.exp(best.astype(np.float64) - best[:, :1]).cumsum(axis=1)
    limits = metadata["top_p"] * masses[np.arange(len(best)), counts - 1]
    return (masses <= limits[:, None]).sum(axis=1).clip(1, counts)
