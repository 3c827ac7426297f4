"""Requests as draws for the sampling kernels, and the edits to their logits that come first."""

import hashlib
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.request import Request
from megaroll.ops import sampler_types

SamplingMetadata = tuple[int, float, float, float, int, int, int, int, int, int, int, int, int]  # as draws.DRAW

_MODES = {name: index for index, name in enumerate(sampler_types.LOGPROBS_MODES)}
FAILURES = {
    sampler_types.NOT_FINITE: Failure(
        FailureKind.NOT_FINITE, "The logits hold NaN or infinity; check the weights, and any bias or logits processor."
    ),
    sampler_types.NOTHING_ALLOWED: Failure(
        FailureKind.NO_TOKEN_ALLOWED,
        "Every token is ruled out; loosen logit_bias, min_tokens, structured_output or logits_processor.",
    ),
}


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def draw(request: Request, row: int, position: int, mask_row: int = sampler_types.NONE) -> SamplingMetadata:
    """Draw the token at `position` from logits row `row`."""
    p = request.sampling_params
    return (
        request.decoding.seed,
        p.temperature,
        p.top_p,
        p.min_p,
        row,
        sampler_types.NONE,  # edited_row
        request.sample_index,
        position,
        p.top_k,
        _MODES[p.logprobs_mode],
        sampler_types.NONE,  # target
        p.top_logprobs,
        mask_row,
    )


def score(request: Request, row: int, token: int) -> SamplingMetadata:
    """Report the log-probability of a given token. No filter applies, whatever the mode."""
    p = request.sampling_params
    return (
        0,  # seed
        p.temperature,
        1.0,  # top_p
        0.0,  # min_p
        row,
        sampler_types.NONE,  # edited_row
        0,  # sample
        0,  # position
        0,  # top_k
        _MODES[p.logprobs_mode],
        max(token, 0),  # Megatron too reads a negative placeholder as token 0
        p.top_logprobs,
        sampler_types.NONE,  # mask_row
    )


def as_array(rows: list[SamplingMetadata]) -> np.ndarray:
    return np.array(rows, dtype=sampler_types.SAMPLING_METADATA)


def needs_edits(request: Request) -> bool:
    p = request.sampling_params
    penalized = p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1
    return bool(penalized or p.logit_bias or p.logits_processor or len(request.generated_tokens) < p.min_tokens)


@torch.no_grad()  # a processor may run a model of its own
def edit(request: Request, logits: Tensor) -> None:
    """Apply the bias, the penalties and the processor in place, for the request's next token."""
    p, generated = request.sampling_params, request.generated_tokens

    def floats(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=logits.device)

    if p.logit_bias:
        logits[list(p.logit_bias)] += floats(list(p.logit_bias.values()))
    if p.repetition_penalty != 1:
        tokens = np.array(request.prompt_tokens + generated)
        seen = torch.from_numpy(tokens[tokens >= 0]).to(logits.device)  # a placeholder may be negative
        values, penalty = logits[seen], floats(p.repetition_penalty)
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if generated and (p.presence_penalty or p.frequency_penalty):
        counts = Counter(generated)
        logits[list(counts)] -= floats([p.presence_penalty + p.frequency_penalty * n for n in counts.values()])
    if len(generated) < p.min_tokens:
        logits[[token for token in request.decoding.stop_tokens if token < len(logits)]] = -torch.inf
    if p.logits_processor is not None:
        returned = p.logits_processor(list(generated), logits)
        if isinstance(returned, Tensor) and returned is not logits:  # as transformers' processors answer
            logits.copy_(returned.reshape(logits.shape))
