"""One sample of one prompt: the request while it runs, and the result afterwards."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from megaroll.base.errors import Failure
from megaroll.base.prefix_hash import Salt
from megaroll.controllers.chat.reasoning import ReasoningTracker
from megaroll.controllers.details import Details
from megaroll.controllers.detokenizer import Detokenizer
from megaroll.controllers.guide import TokenGuide
from megaroll.controllers.logits_processing import LogitsProcessing
from megaroll.controllers.lora import Adapter
from megaroll.controllers.params import SamplingParams
from megaroll.models.compat import InferenceRequest, Status


class PatchGrid(NamedTuple):
    """Under mRoPE, a placeholder's tokens take their places in this grid, counted from its position id."""

    columns: int
    time: int = 0


class MultimodalPlaceholder(NamedTuple):
    """Embeddings for `length` positions from `start`, in place of those of the tokens there."""

    start: int
    length: int
    key: bytes  # a digest of the source: equal keys are encoded once
    load: Callable[[], Tensor]  # gives the source, of which `LanguageModel.encode` makes the embeddings
    position_delta: int = 0  # how far the position ids of the tokens after it move back
    grid: PatchGrid | None = None


@dataclass(kw_only=True)
class Decoding:
    """What the controller keeps of a request until it finishes."""

    seed: int = 0
    max_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None
    streamed: bool = False
    continuation: list[int] | None = None  # tokens to score, in place of sampling any
    salts: list[Salt] = field(default_factory=list)  # what the prefix cache's keys must cover besides the tokens
    placeholders: list[MultimodalPlaceholder] = field(default_factory=list)
    logits_processing: LogitsProcessing | None = None
    guide: TokenGuide | None = None
    reasoning: ReasoningTracker | None = None  # if stop strings wait for the answer
    adapter: Adapter | None = None
    token_text: Callable[[int], str] | None = None  # set if Megatron's `top_n_logprobs` are wanted
    scores_raw: bool = False  # score given tokens without the temperature, whatever the mode, as vLLM and SGLang do
    details: Details | None = None

    @property
    def num_added_tokens(self) -> int:
        """How many tokens the adapter adds to the model's vocabulary."""
        return 0 if self.adapter is None else self.adapter.num_added_tokens

    def set_adapter(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.salts.append((0, adapter.digest))

    def add_placeholder(self, placeholder: MultimodalPlaceholder) -> None:
        self.placeholders.append(placeholder)
        self.salts.append(
            (placeholder.start, b"%b %d %a" % (placeholder.key, placeholder.position_delta, placeholder.grid))
        )


@dataclass(kw_only=True, repr=False)
class Request(InferenceRequest):
    sampling_params: SamplingParams
    prompt_tokens: list[int] = field(default_factory=list)
    generated_text: str | None = None
    generated_tokens: list[int] = field(default_factory=list)
    generated_log_probs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    prompt_log_probs: list[float] | None = None
    generated_top_logprobs: list[dict[int, float]] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    routed_experts: list[list[list[int]]] | None = None  # [every token but the last, expert layer, top-k]
    prompt_index: int = 0
    sample_index: int = 0
    num_cached_tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None
    failure: Failure | None = field(default=None, compare=False)  # internal: `error` with its kind
    decoding: Decoding = field(default_factory=Decoding, compare=False)

    # The lists that grow as tokens are generated.
    PER_TOKEN: ClassVar[tuple[str, ...]] = (
        "generated_tokens",
        "generated_log_probs",
        "weight_versions",
        "generated_top_logprobs",
    )

    def __repr__(self) -> str:
        names = ("prompt_index", "sample_index", "generated_text", "generated_tokens", "finish_reason", "error")
        return f"Request({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def serialize(self) -> dict[str, Any]:
        """The result as plain data. Megatron's own method needs Megatron's parameters."""
        names = ("request_id", "prompt_index", "sample_index", "prompt_tokens", "generated_text")
        of_prompt = ("prompt_log_probs", "prompt_top_logprobs", "routed_experts", "num_cached_tokens")
        return {name: getattr(self, name) for name in (*names, *self.PER_TOKEN, *of_prompt, "finish_reason", "error")}

    def close(self, reason: str, failure: Failure | None = None) -> None:
        self.finish_reason = reason
        self.failure = failure
        self.error = None if failure is None else failure.message
        self.status = Status.FAILED if reason == "error" else Status.COMPLETED
        self.generated_length = len(self.generated_tokens)
        if (text_of := self.decoding.token_text) is not None:
            self.generated_top_n_logprobs = _by_text(self.generated_top_logprobs, text_of)
            self.prompt_top_n_logprobs = _by_text(self.prompt_top_logprobs, text_of)
        self.decoding = Decoding()

    def snapshot(self) -> Self:
        """A copy that later steps leave as it is, for a reader in another thread."""
        result = copy.copy(self)
        for name in self.PER_TOKEN:
            setattr(result, name, copy.copy(getattr(self, name)))
        return result

    def refused(self, failure: Failure) -> Self:
        """A copy that failed before it was tokenized."""
        names = ("request_id", "prompt", "sampling_params", "prompt_index", "sample_index", "arrival_time")
        result = type(self)(**{name: getattr(self, name) for name in names})
        result.close("error", failure)
        return result


def _by_text(positions: list[dict[int, float]] | None, text_of: Callable[[int], str]) -> list[dict[str, float]] | None:
    """Tokens that decode alike, such as parts of a character, share the entry of the likeliest."""
    if positions is None:
        return None
    spelt: list[dict[str, float]] = [{} for _ in positions]
    for entries, position in zip(spelt, positions, strict=True):
        for token, log_prob in position.items():
            entries.setdefault(text_of(token), log_prob)
    return spelt
