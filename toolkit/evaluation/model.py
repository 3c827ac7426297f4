"""An engine as evaluation uses it: log-likelihoods and completions, where any failure is an error."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from megaroll.base.errors import CheckpointError, FailureKind, InvalidInputError
from megaroll.engines.core import EngineCore
from megaroll.engines.frontend.window import NumberedPrompt

if TYPE_CHECKING:
    from megaroll.controllers.lora import LoRARequest
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.request import Request
    from megaroll.engines.text import TextEngine

Pair = tuple[Any, list[int]]  # a context, as tokens or a MultimodalPrompt, and its continuation

NOTHING_TO_SCORE = "A continuation has no tokens, so its score of 0 would win any comparison; give it some text."
_TOKENS_PER_CALL = 1 << 21  # each token costs a few Python objects until its call ends
_PAIRS_WITH_IMAGES_PER_CALL = 256  # the pixels of more would be evicted, and processed again


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool
    num_tokens: int


class PromptError(InvalidInputError):
    """The prompt at `index` could not run."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class Model:
    """Under torchrun, every rank makes the same calls."""

    lora: "LoRARequest | None" = None  # for every request

    def __init__(self, engine: "TextEngine") -> None:
        engine.model.architecture.require_text("evaluation")
        self.engine = engine

    @property
    def tokenizer(self) -> Any:
        return EngineCore.of(self.engine).intake.controller_for(self.lora).tokenizer

    @property
    def end_token(self) -> int:
        named = [getattr(self.tokenizer, name, None) for name in ("eos_token_id", "eod")]
        for token in (*named, *self.engine.model.end_tokens):
            if token is not None:
                return int(token)
        raise InvalidInputError("The tokenizer has no end token to start a text with; name one that has.")

    @property
    def first_token(self) -> int:
        """What the first token of a text is conditioned on."""
        begin = getattr(self.tokenizer, "bos_token_id", None)
        return self.end_token if begin is None else begin

    def fitting(self, num_tokens: int) -> int:
        """`num_tokens`, capped at the engine's max_length."""
        return min(num_tokens, self.engine.max_length)

    def windows(self, tokens: Sequence[int]) -> Iterator[Pair]:
        """Rolling windows that predict every token but the first once. The last gets all the context that fits."""
        size = max(1, self.fitting(len(tokens) - 1))
        for start in range(1, len(tokens), size):
            end = min(start + size, len(tokens))
            window = list(map(int, tokens[end - size - 1 : end]))
            yield window[: start - end], window[start - end :]

    def likelihoods(self, pairs: Iterable[Pair], count: int) -> list[Likelihood]:
        """Score the pairs; `count` is their number, for progress. A context that is too long is left-truncated."""
        found: list[Likelihood] = []
        for chunk in _chunks(map(self._truncated, pairs)):
            found += self._score(chunk, len(found), count)
        return found

    def completions(self, prompts: list[Any], params: list["SamplingParams"], **inputs: Any) -> list[list["Request"]]:
        """The samples of each prompt. `inputs` are `images`, with a value for each, and the tokenizer's."""
        if "images" in inputs:
            from megaroll.controllers.image_prompts import multimodal_prompts

            if self.engine.model.architecture.vision is None:
                raise InvalidInputError("The questions have images, but this is a text model; remove them.")
            prompts = list(multimodal_prompts(prompts, inputs.pop("images")))
        found = {}
        params = params if self.lora is None else [dataclasses.replace(each, lora=self.lora) for each in params]
        numbered = map(NumberedPrompt, range(len(prompts)), prompts, params)
        for samples in EngineCore.of(self.engine).generate_as_finished(numbered, **inputs):
            found[samples[0].prompt_index] = samples
            self._report(len(found), len(prompts))
        ordered = [found[index] for index in range(len(prompts))]
        _check(sample for samples in ordered for sample in samples)
        return ordered

    def _truncated(self, pair: Pair) -> Pair:
        context, continuation = pair
        if not continuation:
            raise InvalidInputError(NOTHING_TO_SCORE)
        if _has_images(pair):  # they are never cut
            return pair
        room = self.fitting(len(context) + len(continuation) - 1) + 1 - len(continuation)
        if room < 1:
            raise InvalidInputError(
                f"A text to score has {len(continuation):,} tokens, but max_length is {self.engine.max_length:,}; "
                "raise it, or shorten the text."
            )
        return context[-room:], continuation

    def _score(self, pairs: list[Pair], num_done: int, count: int) -> list[Likelihood]:
        contexts, continuations = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        results = []
        for result in EngineCore.of(self.engine).score_as_finished(contexts, continuations, 1, self.lora):
            results.append(result)
            self._report(num_done + len(results), count)
        results.sort(key=lambda result: result.prompt_index)
        _check(results)
        return [
            Likelihood(math.fsum(result.generated_log_probs), _is_greedy(result), len(result.generated_tokens))
            for result in results
        ]

    def _report(self, num_done: int, count: int) -> None:
        """Called as the requests of a call finish."""


def _has_images(pair: Pair) -> bool:
    return not isinstance(pair[0], Sized)


def _chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    chunk = list[Pair]()
    size = 0
    for pair in pairs:
        if _has_images(pair) or (chunk and _has_images(chunk[-1])):
            if len(chunk) >= _PAIRS_WITH_IMAGES_PER_CALL:
                yield chunk
                chunk = []
                size = 0
            chunk.append(pair)
            continue
        if size > _TOKENS_PER_CALL and (
            pair[0] != chunk[-1][0] or len(pair[0]) == 1
        ):  # a question's choices stay together
            yield chunk
            chunk = []
            size = 0
        chunk.append(pair)
        size += len(pair[0]) + len(pair[1])
    if chunk:
        yield chunk


def _is_greedy(result: "Request") -> bool:
    likeliest = result.generated_top_logprobs or []
    return all(token in top for token, top in zip(result.generated_tokens, likeliest, strict=True))


def _check(results: Iterable["Request"]) -> None:
    """Raise for the first failed request. Call it only after the engine's call ends, so that all ranks raise."""
    for result in results:
        if result.failure is not None and result.failure.kind is FailureKind.NOT_FINITE:
            raise CheckpointError("The logits hold NaN or infinity; the weights are damaged, or training has diverged.")
        if result.error is not None:
            raise PromptError(result.error, result.prompt_index)
