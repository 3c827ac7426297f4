"""A request's output as a series of deltas. Streams, the server and the other ranks all read it in this form."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from megaroll.base.errors import Failure
from megaroll.controllers.details import Detail
from megaroll.controllers.request import Request
from megaroll.controllers.speech.request import SpeechRequest


class PromptOutput(NamedTuple):
    """What is known of a sample's prompt once it has been prefilled."""

    prompt_index: int
    sample_index: int
    tokens: list[int]
    log_probs: list[float]  # from the second token on, if they were asked for
    top_logprobs: list[dict[int, float]]
    num_cached_tokens: int
    details: dict[int, Detail] | None = None  # by position; only a server fills it in


class Finish(NamedTuple):
    reason: str
    failure: Failure | None
    num_tokens: int  # of the whole sample
    routed_experts: list[list[list[int]]] | None
    # Only a server fills these in.
    matched: str | int | None = None  # the stop string or token
    details: list[Detail] | None = None


@dataclass(slots=True)
class Delta:
    """What one sample has gained since its previous delta. A sample that is not streamed has a single delta."""

    index: int  # the number by which the reader knows the sample
    text: str
    tokens: list[int]
    log_probs: list[float]
    top_logprobs: list[dict[int, float]]
    weight_versions: list[int]
    frames: list[list[int]]  # this list and the next are empty unless the model speaks
    frame_log_probs: list[list[float]]
    prompt: PromptOutput | None = None  # in a sample's first delta
    finish: Finish | None = None  # in its last delta

    def merge(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.log_probs += later.log_probs
        self.top_logprobs += later.top_logprobs
        self.weight_versions += later.weight_versions
        self.frames += later.frames
        self.frame_log_probs += later.frame_log_probs
        self.finish = later.finish

    def __reduce__(self) -> tuple[Callable[..., "Delta"], tuple[object, ...]]:
        """Ranks send a delta for every streamed token, and pickle's default form for slots is much slower."""
        return Delta, _field_values(self)


_field_values = operator.attrgetter(*Delta.__slots__)


class Cursor:
    """How much of a request one reader has been given."""

    __slots__ = ("_index", "_is_first", "_num_characters", "_num_tokens", "_reader_has_copy", "request")

    def __init__(self, request: Request, index: int, reader_has_copy: bool = False) -> None:
        """A reader with its own copy of the request is not sent the prompt, nor tokens that a resumed request had."""
        self.request = request
        self._index = index
        self._reader_has_copy = reader_has_copy
        self._is_first = True
        self._num_tokens = len(request.generated_tokens) if reader_has_copy else 0
        self._num_characters = 0

    def advance(self) -> Delta:
        """Take what is new. The request must not change meanwhile."""
        request = self.request
        start = self._num_tokens
        text = (request.generated_text or "")[self._num_characters :]
        tokens = request.generated_tokens[start:]
        log_probs = request.generated_log_probs[start:]
        top_logprobs = request.generated_top_logprobs[start:] if request.generated_top_logprobs else []
        delta = Delta(self._index, text, tokens, log_probs, top_logprobs, request.weight_versions[start:], [], [])
        self._num_tokens += len(tokens)
        self._num_characters += len(text)
        if isinstance(request, SpeechRequest):
            delta.frames = request.frames[start:]
            delta.frame_log_probs = request.frame_log_probs[start:]
        if self._is_first:
            self._is_first = False
            delta.prompt = self._prompt_output()
        if request.finish_reason is not None:
            delta.finish = Finish(request.finish_reason, request.failure, self._num_tokens, request.routed_experts)
        return delta

    def apply(self, delta: Delta) -> None:
        """On the reader's side: bring this copy of the request up to date with the copy that made `delta`."""
        request = self.request
        if delta.text or request.generated_text:
            # Truncated first, because a local abort may have added the text that a stream was holding back.
            request.generated_text = (request.generated_text or "")[: self._num_characters] + delta.text
            self._num_characters += len(delta.text)
        request.generated_tokens += delta.tokens
        request.generated_log_probs += delta.log_probs
        request.weight_versions += delta.weight_versions
        if request.generated_top_logprobs is not None:
            request.generated_top_logprobs += delta.top_logprobs
        if isinstance(request, SpeechRequest):
            request.frames += delta.frames
            request.frame_log_probs += delta.frame_log_probs
        if (prompt := delta.prompt) is not None:
            request.num_cached_tokens = prompt.num_cached_tokens
            if request.prompt_log_probs is not None:
                request.prompt_log_probs = prompt.log_probs
            if request.prompt_top_logprobs is not None:
                request.prompt_top_logprobs = prompt.top_logprobs
        if (finish := delta.finish) is not None:
            request.routed_experts = finish.routed_experts
            request.close(finish.reason, finish.failure)

    def _prompt_output(self) -> PromptOutput:
        request = self.request
        return PromptOutput(
            request.prompt_index,
            request.sample_index,
            [] if self._reader_has_copy else request.prompt_tokens,
            list(request.prompt_log_probs or ()),
            list(request.prompt_top_logprobs or ()),
            request.num_cached_tokens,
        )
