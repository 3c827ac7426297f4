"""A request's sampling metadata, and the logits processing that runs before the sampling kernel."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.request import Request
from megaroll.ops import sampler_types

SamplingMetadata = tuple[int | float, ...]  # one record of sampler_types.SAMPLING_METADATA, which describes the fields

_MODES = {name: index for index, name in enumerate(sampler_types.LOGPROBS_MODES)}
FAILURES = {
    sampler_types.NOT_FINITE: Failure(
        FailureKind.NOT_FINITE, "The logits hold NaN or infinity; check the weights, and any bias or logits processor."
    ),
    sampler_types.EDITS_NOT_FINITE: Failure(
        FailureKind.INVALID_INPUT, "logit_bias or a penalty turned the logits into NaN or infinity; use milder values."
    ),
    sampler_types.NOTHING_ALLOWED: Failure(
        FailureKind.NO_TOKEN_ALLOWED,
        "Every token is ruled out; loosen logit_bias, min_tokens, structured_output or logits_processor.",
    ),
}


def new_metadata(
    *,
    row: int,
    seed: int = 0,
    temperature: float = 0.0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    edited_row: int = sampler_types.NONE,
    sample: int = 0,
    position: int = 0,
    top_k: int = 0,
    mode: int = _MODES["raw"],
    target: int = sampler_types.NONE,
    num_top: int = 0,
    mask_row: int = sampler_types.NONE,
) -> SamplingMetadata:
    """The defaults sample greedily. This runs for every token, and a plain tuple builds faster than a NamedTuple."""
    return seed, temperature, top_p, min_p, row, edited_row, sample, position, top_k, mode, target, num_top, mask_row


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def metadata_to_sample(
    request: Request, row: int, position: int, mask_row: int = sampler_types.NONE
) -> SamplingMetadata:
    """For sampling the token at `position` from row `row` of the logits."""
    params = request.sampling_params
    return new_metadata(
        seed=request.decoding.seed,
        temperature=params.temperature,
        top_p=params.top_p,
        min_p=params.min_p,
        row=row,
        sample=request.sample_index,
        position=position,
        top_k=params.top_k,
        mode=_MODES[params.logprobs_mode],
        num_top=params.top_logprobs,
        mask_row=mask_row,
    )


def metadata_to_score(request: Request, row: int, token: int) -> SamplingMetadata:
    """For the log-probability of a given token. Top-k, top-p and min-p do not apply, whatever the mode."""
    params = request.sampling_params
    return new_metadata(
        temperature=params.temperature,
        row=row,
        mode=_MODES["raw" if request.decoding.scores_raw else params.logprobs_mode],
        target=max(token, 0),  # Megatron also reads a negative placeholder as token 0
        num_top=params.top_logprobs,
    )


def as_array(rows: list[SamplingMetadata]) -> np.ndarray:
    return np.array(rows, dtype=sampler_types.SAMPLING_METADATA)


def needs_logits_processing(request: Request) -> bool:
    params = request.sampling_params
    if (processing := request.decoding.logits_processing) is None:
        return bool(params.logits_processor)
    is_below_min_tokens = len(request.generated_tokens) < params.min_tokens
    return bool(processing.has_penalty or params.logit_bias or params.logits_processor or is_below_min_tokens)


@torch.no_grad()  # a processor may run a model of its own
def process_logits(request: Request, logits: Tensor) -> None:
    """Apply the bias, the penalties and the processor in place, for the request's next token."""
    params = request.sampling_params
    generated = request.generated_tokens
    if (processing := request.decoding.logits_processing) is not None:
        processing.apply(request.prompt_tokens, generated, logits)
    if params.logits_processor is not None:
        returned = params.logits_processor(list(generated), logits)
        if isinstance(returned, Tensor) and returned is not logits:  # transformers' processors return a new tensor
            logits.copy_(returned.reshape(logits.shape))
