"""The edits to a sample's logits that come before the sampling kernel: bias, penalties and `min_tokens`.

They run on the stepping thread, so no Python loop in a step may grow with the bias, the prompt or the output.
"""

import functools
import threading
from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from megaroll.controllers import prompts
from megaroll.controllers.params import SamplingParams
from megaroll.ops.sampler_types import NONE, SlotState

_CACHE_SIZE = 16  # the samples of a request start together, so they need only the latest few entries


class _Bias(NamedTuple):
    given: dict[int, float]
    tokens: np.ndarray
    values: np.ndarray


_biases: LRUCache[tuple[int, int], _Bias] = LRUCache(_CACHE_SIZE)  # by the mapping's id and the vocabulary's size
_biases_lock = threading.Lock()


class LogitsProcessing:
    """The state of one sample. Its arrays of the bias and the stop tokens are shared with the request's others."""

    def __init__(self, params: SamplingParams, stop_tokens: frozenset[int], vocab_size: int) -> None:
        self._params = params
        self.has_penalty = _has_penalty(params)
        self._bias = _shared_bias(params.logit_bias, vocab_size) if params.logit_bias else None
        self._stop_tokens = _shared_array(stop_tokens, vocab_size) if params.min_tokens else None
        self._prompt_tokens: np.ndarray | None = None  # the distinct ones
        self._generated = array("q")

    @staticmethod
    def is_asked_for(params: SamplingParams) -> bool:
        return bool(_has_penalty(params) or params.logit_bias or params.min_tokens)

    def slot_state(self, slot: int, prompt: list[int]) -> SlotState:
        """For a device that makes the edits itself."""
        distinct = self._distinct(prompt) if self._params.repetition_penalty != 1 else None
        bias = None if self._bias is None else (self._bias.tokens, self._bias.values)
        return SlotState(slot, distinct, self._stop_tokens, bias)

    def edit(self, slot: int, prompt_length: int) -> tuple[int | float, ...]:
        """A record of `LOGITS_EDIT`. It holds for all of the sample's tokens."""
        params = self._params
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty
        first_stop = min(prompt_length + params.min_tokens, 2**31 - 1)
        return *penalties, slot, self._bias is not None, self.has_penalty, first_stop, NONE, 0

    def apply(self, prompt: list[int], generated: list[int], logits: Tensor) -> None:
        """Edit the logits of the token after `generated`, in place."""
        params = self._params

        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(logits.device)

        if self._bias is not None:
            logits[on_device(self._bias.tokens)] += on_device(self._bias.values)
        penalizes_counts = params.presence_penalty or params.frequency_penalty
        if penalizes_counts or params.repetition_penalty != 1:
            generated_tokens, counts = self._counted(generated)
        if params.repetition_penalty != 1:
            seen = on_device(np.concatenate([self._distinct(prompt), generated_tokens]))
            values = logits[seen]
            penalty = torch.tensor(params.repetition_penalty, dtype=torch.float32, device=logits.device)
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if penalizes_counts and generated:
            penalties = params.presence_penalty + params.frequency_penalty * counts
            logits[on_device(generated_tokens)] -= on_device(penalties).float()
        if self._stop_tokens is not None and len(generated) < params.min_tokens:
            logits[on_device(self._stop_tokens)] = -torch.inf

    def _distinct(self, prompt: list[int]) -> np.ndarray:
        if self._prompt_tokens is None:
            tokens = np.array(prompt, np.int64)
            self._prompt_tokens = np.flatnonzero(np.bincount(tokens[tokens >= 0]) > 0)  # a placeholder may be negative
        return self._prompt_tokens

    def _counted(self, generated: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct generated tokens, and how often each occurs."""
        self._generated.fromlist(generated[len(self._generated) :])
        return np.unique(np.array(self._generated, np.int64), return_counts=True)


def _has_penalty(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


@functools.lru_cache(_CACHE_SIZE)
def shared_stop_tokens(given: tuple[int, ...], end_tokens: frozenset[int], vocab_size: int) -> frozenset[int]:
    """One set for all the samples of a request, since it may hold the whole vocabulary."""
    prompts.check_in_vocabulary(given, vocab_size, "Stop token")
    return frozenset(given) | end_tokens


@functools.lru_cache(_CACHE_SIZE)
def _shared_array(tokens: frozenset[int], vocab_size: int) -> np.ndarray:
    return np.array([token for token in tokens if token < vocab_size], np.int64)


def _shared_bias(bias: Mapping[int, float], vocab_size: int) -> _Bias:
    key = id(bias), vocab_size
    with _biases_lock:
        cached = _biases.get(key)
    if cached is not None and cached.given == bias:  # the caller may have edited it, and ids are reused
        return cached
    prompts.check_in_vocabulary(bias, vocab_size, "logit_bias token")
    values = torch.from_numpy(np.array(list(bias.values()), np.float64)).float()
    made = _Bias(dict(bias), np.array(list(bias), np.int64), values.numpy())
    with _biases_lock:
        _biases[key] = made
    return made
