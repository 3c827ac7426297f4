"""How a request is sampled."""

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from megaroll.base import checks, vllm_names
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.structures import Structure
from megaroll.ops.sampler_types import LOGPROBS_MODES

MAX_SAMPLES = 65536
MAX_TOP_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
_INT32 = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in this order: bias, penalties, logits processor, grammar, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    max_tokens: int | None = 16
    min_tokens: int = 0
    n: int = 1
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    priority: int = 0
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    routed_experts: bool = False
    logits_processor: Callable[[list[int], Any], object] | None = None
    structured_output: Structure | None = None
    lora: LoRARequest | None = None
    logprobs_mode: str = "raw"
    after_reasoning: bool = False  # stop strings and the structure begin where the reasoning ends
    thinking_token_budget: int | None = None

    def __new__(cls, **given: Any) -> "SamplingParams":
        checks.known_names("sampling parameter", given, [field.name for field in fields(cls)], vllm_names.hint)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checked = {
            "temperature": checks.number("temperature", self.temperature, 0),
            "top_p": checks.positive("top_p", self.top_p, 1),
            "top_k": max(0, checks.integer("top_k", self.top_k, -1, _INT32)),
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "max_tokens": None if self.max_tokens is None else checks.integer("max_tokens", self.max_tokens, 1),
            "min_tokens": checks.integer("min_tokens", self.min_tokens, 0),
            "n": checks.integer("n", self.n, 1, MAX_SAMPLES),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, -(2**63), 2**64 - 1),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty),
            "repetition_penalty": checks.positive("repetition_penalty", self.repetition_penalty),
            "logit_bias": _logit_bias(self.logit_bias),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _token_ids(self.stop_token_ids),
            "priority": checks.integer("priority", self.priority),
            "top_logprobs": checks.integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
        }
        if self.thinking_token_budget is not None:
            checked["thinking_token_budget"] = checks.integer("thinking_token_budget", self.thinking_token_budget, 0)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        for name in ("ignore_eos", "skip_special_tokens", "prompt_logprobs", "routed_experts", "after_reasoning"):
            checks.flag(name, getattr(self, name))
        checks.one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens is {self.min_tokens} but max_tokens is {self.max_tokens}; raise it.")
        if self.thinking_token_budget is not None and self.structured_output and not self.after_reasoning:
            raise InvalidInputError("A structure leaves no room for thinking_token_budget; also set after_reasoning.")
        if self.logits_processor is not None and not callable(self.logits_processor):
            raise InvalidInputError("logits_processor must be a function of (generated_ids, logits).")
        if not isinstance(self.structured_output, Structure | None):
            raise InvalidInputError(
                "structured_output must be a JsonSchema, JsonObject, Regex, Choice or Grammar, "
                f"not {self.structured_output!r:.60}."
            )
        if not isinstance(self.lora, LoRARequest | None):
            raise InvalidInputError(f"lora must be a LoRARequest(name, id, path), not {self.lora!r:.60}.")

    @classmethod
    def greedy(cls, **given: Any) -> "SamplingParams":
        """Always the likeliest token."""
        if given.setdefault("temperature", 0.0) != 0:
            raise InvalidInputError("Greedy sampling has temperature 0; leave it out, or use SamplingParams(...).")
        return cls(**given)


def from_megatron(theirs: Any, prompt_length: int) -> SamplingParams:
    """Megatron's own SamplingParams, with its meanings: `top_p=0` is off, and `termination_id` replaces EOD."""
    max_tokens = megatron_max_tokens(theirs, prompt_length)
    stop_token_ids = list(getattr(theirs, "stop_token_ids", None) or ())
    end = theirs.termination_id
    return SamplingParams(
        temperature=theirs.temperature,
        top_k=theirs.top_k,
        top_p=theirs.top_p or 1.0,
        max_tokens=1 if max_tokens == 0 else max_tokens,
        seed=getattr(theirs, "seed", None),
        stop=theirs.stop_words,
        stop_token_ids=stop_token_ids + ([end] if end is not None and end >= 0 else []),
        ignore_eos=end is not None,
        prompt_logprobs=theirs.return_log_probs and not theirs.skip_prompt_log_probs,
        top_logprobs=theirs.top_n_logprobs,
    )


def megatron_max_tokens(theirs: Any, prompt_length: int) -> int | None:
    """It may be 0, which is how Megatron is asked for the prompt's log-probabilities alone."""
    if (total := getattr(theirs, "num_tokens_total", None)) is not None:
        return checks.integer("num_tokens_total, which counts the prompt,", total, prompt_length) - prompt_length
    count = theirs.num_tokens_to_generate
    return None if count is None else checks.integer("num_tokens_to_generate", count, 0)


def _logit_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise InvalidInputError("logit_bias must be a dict from token ids to numbers.")
    checked = {}
    for key, value in bias.items():
        if isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key):  # JSON makes strings of the keys
            key = int(key)
        token = checks.integer("A logit_bias key", key, 0)
        bans = isinstance(value, numbers.Real) and value == -math.inf
        checked[token] = -math.inf if bans else checks.number("A logit_bias value", value)
    return checked


def _stop_strings(stop: object) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise InvalidInputError(f"stop must be a string or a list of them, none empty, not {stop!r:.60}.")
    checks.integer("The number of stop strings", len(strings), high=MAX_STOP_STRINGS)
    return tuple(strings)


def _token_ids(ids: object) -> tuple[int, ...]:
    if ids is not None and not isinstance(ids, list | tuple | set | frozenset | range):
        raise InvalidInputError(f"stop_token_ids must be a list of token ids, not {ids!r:.60}.")
    return tuple(sorted({checks.integer("A stop token id", token, 0) for token in ids or ()}))
