"""What OpenAI's two text routes have in common, with vLLM's extra fields."""

import dataclasses
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import structures
from megaroll.controllers.details import DetailOptions
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.structures import Structure
from megaroll.engines.frontend.outputs import Delta, PromptOutput
from megaroll.server import answers
from megaroll.server.fields import MAX_LOGPROBS, Fields, has_filter, sampling_params
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.routes import neutral
from megaroll.server.routes.meta_info import text_at_stop
from megaroll.server.service import Service
from megaroll.server.spelling import as_id, likeliest, positions

SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "n", "seed", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "skip_special_tokens", "priority"),
    "thinking_token_budget",
)

Amendment = Callable[[OutputStream, Delta, dict[str, Any]], None]  # changes a choice in place, for another dialect


class Exchange:
    """One request and its answer. A route reads its own fields too, and then says what a choice is."""

    def __init__(self, service: Service, fields: Fields) -> None:
        self._service = service
        self._fields = fields
        self.model = service.model(fields.take("lora_path", default=fields.take("model")))
        self.name = fields.name("rid")
        self.amendments: list[Amendment] = []
        self.default_logprobs_mode = "raw"
        self.streamed = fields.take("stream", bool, False)
        options = fields.inner("stream_options")
        self._wants_usage = options.take("include_usage", bool, False)
        self._wants_running_usage = options.take("continuous_usage_stats", bool, False) and self._wants_usage
        options.ignore("include_obfuscation")
        options.off("include_internal_content")
        options.done()
        self._keeps_stop = fields.take("no_stop_trim", bool)
        if fields.take("include_stop_str_in_output", bool):
            self._keeps_stop = True
        self._counts: dict[int, tuple[int, int]] = {}  # each sample's tokens in the prompt and after it
        self._wants_ids = fields.take("return_token_ids", bool, False)
        self.spell = as_id if fields.take("return_tokens_as_token_ids", bool) else self.model.speller.text
        self._prompt_logprobs = fields.integer("prompt_logprobs", 0, MAX_LOGPROBS)
        self.sampling = fields.some(*SAMPLING_FIELDS)
        self.sampling["structured_output"] = _structure(fields)

    def generation_request(
        self, prompts: list[Any], top_logprobs: int, scores_prompt: bool = False, kept_sets: bool = False, **more: Any
    ) -> GenerationRequest:
        fields = self._fields
        salt = fields.cache_salt()
        asked = fields.take("logprobs_mode", str, self._service.settings.logprobs_mode)
        # lm-eval passes a task's own limit under transformers' name, beside its default under OpenAI's.
        if (max_new_tokens := fields.integer("max_new_tokens", 1)) is not None:
            self.sampling["max_tokens"] = max_new_tokens
        neutral.done(fields)
        params = sampling_params(
            self.model,
            top_logprobs=max(top_logprobs, self._prompt_logprobs or 0),
            prompt_logprobs=scores_prompt or self._prompt_logprobs is not None,
            logprobs_mode=self.default_logprobs_mode if asked is None else asked,
            **self.sampling,
        )
        details = DetailOptions(
            kept_sets=kept_sets and has_filter(params), prompt_ranks=self._prompt_logprobs is not None
        )
        return GenerationRequest(
            prompts=prompts,
            params=params,
            streamed=self.streamed,
            cache_salt=salt,
            name=self.name,
            scores_raw=asked is None and self.default_logprobs_mode != "raw",
            details=None if details == DetailOptions() else details,
            **more,
        )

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

        def amended(stream: OutputStream, delta: Delta) -> list[dict[str, Any]]:
            if self._keeps_stop is not None and delta.finish is not None:
                assert isinstance(generation.params, SamplingParams)
                text = text_at_stop(self.model, generation.params, delta, self._keeps_stop)
                delta = dataclasses.replace(delta, text=text)
            some = list(choices(delta))
            for amend in self.amendments:
                for choice in some:
                    amend(stream, delta, choice)
            return some

        def whole(stream: OutputStream, results: list[Delta]) -> dict[str, Any]:
            some = [choice for result in results for choice in amended(stream, result)]
            return holding(some) | {"usage": _usage(stream)}

        def events(stream: OutputStream, delta: Delta) -> list[dict[str, Any]]:
            usage = {"usage": self._running_usage(delta)} if self._wants_running_usage else {}
            return [holding([choice]) | usage for choice in amended(stream, delta)]

        def closing(stream: OutputStream) -> list[dict[str, Any]]:
            return [holding([]) | {"usage": _usage(stream)}] if self._wants_usage else []

        if not generation.streamed:
            return answers.whole(self._service.dispatcher, generation, whole)
        return answers.events(self._service.dispatcher, generation, events, closing)

    def _running_usage(self, delta: Delta) -> dict[str, int]:
        """Of the delta's own sample so far, as vLLM counts it."""
        before = (len(delta.prompt.tokens), 0) if delta.prompt else self._counts[delta.index]
        prompt, generated = self._counts[delta.index] = before[0], before[1] + len(delta.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _ranked(self, prompt: PromptOutput) -> list[dict[int, Any] | None]:
        """vLLM's shape."""
        rows: list[dict[int, Any] | None] = [None]
        details = prompt.details or {}
        for token, log_prob, top in positions(prompt.tokens[1:], prompt.log_probs, prompt.top_logprobs):
            ranks = {token: details[len(rows)].rank} | {other: rank for rank, other in enumerate(top, 1)}
            shown = dict(likeliest(top, self._prompt_logprobs)) | {token: log_prob}
            rows.append(
                {
                    each: {"logprob": value, "rank": ranks[each], "decoded_token": self.spell(each)}
                    for each, value in shown.items()
                }
            )
        return rows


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
        fields.some("json_schema", "regex", grammar="ebnf"),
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
