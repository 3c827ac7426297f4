"""What OpenAI's two text routes have in common, with vLLM's extra fields."""

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import structures
from megaroll.controllers.structures import Structure
from megaroll.engines.frontend.outputs import Delta, PromptOutput
from megaroll.server import answers
from megaroll.server.fields import MAX_LOGPROBS, Fields, sampling_params
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.service import Service
from megaroll.server.spelling import as_id, finite

_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "n", "seed", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "skip_special_tokens", "priority"),
    "thinking_token_budget",
)
_LABELS = ("user", "session_id", "request_id", "metadata", "store", "service_tier", "safety_identifier")


class Exchange:
    """One request and its answer. A route reads its own fields too, and then says what a choice is."""

    def __init__(self, service: Service, fields: Fields) -> None:
        self._service = service
        self._fields = fields
        self.model = service.model(fields.take("model"))
        self.streamed = fields.take("stream", bool, False)
        options = fields.inner("stream_options")
        self._wants_usage = options.take("include_usage", bool, False)
        self._wants_ids = fields.take("return_token_ids", bool, False)
        self.spell = as_id if fields.take("return_tokens_as_token_ids", bool) else self.model.speller.text
        self._prompt_logprobs = fields.integer("prompt_logprobs", 0, MAX_LOGPROBS)
        self.sampling = fields.some(*_SAME_NAMES)
        self.sampling["logprobs_mode"] = fields.take("logprobs_mode", str, service.settings.logprobs_mode or "raw")
        self.sampling["structured_output"] = _structure(fields)
        fields.ignore(*_LABELS, "prompt_cache_key", "prompt_cache_retention", "guided_decoding_backend")
        fields.only(use_beam_search=False, length_penalty=1, include_stop_str_in_output=False, bad_words=[])
        fields.only(spaces_between_special_tokens=True)

    def generation_request(
        self, prompts: list[Any], top_logprobs: int, scores_prompt: bool = False, **more: Any
    ) -> GenerationRequest:
        salt = self._fields.name("cache_salt")
        self._fields.done()
        params = sampling_params(
            self.model,
            top_logprobs=max(top_logprobs, self._prompt_logprobs or 0),
            prompt_logprobs=scores_prompt or self._prompt_logprobs is not None,
            **self.sampling,
        )
        return GenerationRequest(prompts=prompts, params=params, streamed=self.streamed, cache_salt=salt, **more)

    def choice(self, delta: Delta, /, **own: Any) -> dict[str, Any]:
        choice = {"index": delta.index, "finish_reason": delta.finish and delta.finish.reason, **own}
        if self._wants_ids:
            choice["token_ids"] = delta.tokens
        if delta.prompt is not None:
            if self._wants_ids:
                choice["prompt_token_ids"] = delta.prompt.tokens
            if self._prompt_logprobs is not None:
                choice["prompt_logprobs"] = self._ranked(delta.prompt)
        return choice

    def answer(
        self,
        generation: GenerationRequest,
        prefix: str,
        kind: str,
        choices: Callable[[Delta], Iterable[Any]],
        lifted: Iterable[str] = (),
    ) -> answers.Answer:
        """`lifted` names the fields that belong beside the choices, and not in them."""
        head = {"id": prefix + uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": self.model.name}

        def holding(some: list[dict[str, Any]]) -> dict[str, Any]:
            shared = {name: choice.pop(name) for name in lifted for choice in some if name in choice}
            return {**head, "choices": some, **shared}

        def whole(stream: OutputStream, results: list[Delta]) -> dict[str, Any]:
            return holding([choice for result in results for choice in choices(result)]) | {"usage": _usage(stream)}

        def events(_: OutputStream, delta: Delta) -> list[dict[str, Any]]:
            return [holding([choice]) for choice in choices(delta)]

        def closing(stream: OutputStream) -> list[dict[str, Any]]:
            return [holding([]) | {"usage": _usage(stream)}] if self._wants_usage else []

        if not generation.streamed:
            return answers.whole(self._service.dispatcher, generation, whole)
        return answers.events(self._service.dispatcher, generation, events, closing)

    def _ranked(self, prompt: PromptOutput) -> list[dict[int, Any] | None]:
        """vLLM's shape. A prompt's token that is not among the likeliest is ranked right after them."""
        rows: list[dict[int, Any] | None] = [None]
        for token, log_prob, top in positions(prompt.tokens[1:], prompt.log_probs, prompt.top_logprobs):
            ranks = {other: rank for rank, other in enumerate(top, 1)}
            shown = dict(likeliest(top, self._prompt_logprobs)) | {token: log_prob}
            rows.append(
                {
                    each: {"logprob": value, "rank": ranks.get(each, len(top) + 1), "decoded_token": self.spell(each)}
                    for each, value in shown.items()
                }
            )
        return rows


def positions(
    tokens: list[int], log_probs: list[float], tops: list[dict[int, float]]
) -> Iterable[tuple[int, float, dict[int, float]]]:
    """An aborted prompt may have fewer scores than tokens."""
    return zip(tokens, map(finite, log_probs), tops or [{}] * len(tokens), strict=False)


def likeliest(top: dict[int, float], count: int) -> list[tuple[int, float]]:
    return [(token, finite(log_prob)) for token, log_prob in top.items()][:count]


def _usage(stream: OutputStream) -> dict[str, Any]:
    return {
        "prompt_tokens": stream.prompt_tokens,
        "completion_tokens": stream.generated_tokens,
        "total_tokens": stream.prompt_tokens + stream.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stream.cached_tokens},
    }


def _structure(fields: Fields) -> Structure | None:
    newer = fields.inner("structured_outputs")
    spellings = [
        newer.some("regex", "choice", "grammar", "json_object", json_schema="json"),
        fields.some(json_schema="guided_json", regex="guided_regex", choice="guided_choice", grammar="guided_grammar"),
        _response_format(fields.inner("response_format")),
    ]
    newer.ignore("disable_fallback", "disable_any_whitespace")
    newer.only(disable_additional_properties=False)
    newer.done()
    if len(given := list(filter(None, spellings))) > 1:
        raise InvalidInputError("Give only one of response_format, structured_outputs and the guided_ fields.")
    return structures.from_fields(given[0]) if given else None


def _response_format(fields: Fields) -> dict[str, Any]:
    kind = fields.take("type", str, "text")
    if kind == "json_schema":
        described = fields.inner("json_schema")
        found = {"json_schema": described.need("schema"), "strict": described.take("strict", bool, False)}
    elif kind in ("text", "json_object"):
        found = {} if kind == "text" else {"json_object": True}
    else:
        raise InvalidInputError(f"response_format.type must be text, json_object or json_schema, not {kind!r:.60}.")
    fields.done()
    return found
