"""SGLang's POST /generate."""

import asyncio
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import structures
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.engines.frontend.outputs import Delta
from megaroll.server import answers, images
from megaroll.server.fields import MAX_LOGPROBS, Fields, prompts_of, sampling_params
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.routes.openai import likeliest, positions
from megaroll.server.service import Service

router = APIRouter()

_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "n", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
)


@router.post("/generate")
async def generate(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    if len(given := fields.some("text", "input_ids")) != 1:
        raise InvalidInputError("Give one of text and input_ids.")
    ((name, value),) = given.items()
    prompts = await asyncio.to_thread(prompts_of, name, value)
    is_batch = prompts[0] is not value
    if pictures := fields.take("image_data"):
        each = pictures if is_batch else [pictures]
        if not isinstance(each, list) or len(each) != len(prompts):
            raise InvalidInputError("For several prompts, image_data is a list with an entry for each.")
        loader = images.Loader(service, bare_base64=True)
        for index, entry in enumerate(each):
            sources = entry if isinstance(entry, list) else [] if entry is None else [entry]
            prompts[index] = MultimodalPrompt(prompts[index], [await loader.load(source) for source in sources])
    return (await asyncio.to_thread(_Generation, service, fields, prompts, is_batch)).response


class _Generation:
    def __init__(self, service: Service, fields: Fields, prompts: list[Any], is_batch: bool) -> None:
        self._model = service.model(fields.take("lora_path", default=fields.take("model")))
        self._id = fields.name("rid") or uuid.uuid4().hex
        self._logprobs = fields.take("return_logprob", bool, False)
        self._start = fields.integer("logprob_start_len", -1, default=-1)
        self._top = fields.integer("top_logprobs_num", 0, MAX_LOGPROBS, default=0)
        self._spells = fields.take("return_text_in_logprobs", bool, False)
        self._so_far: dict[int, Delta] = {}
        inner = fields.inner("sampling_params")
        self._keeps_stop = inner.take("no_stop_trim", bool, False)
        sampling = _sampling(inner)
        max_tokens = sampling.pop("max_tokens")
        params = sampling_params(
            self._model,
            max_tokens=max_tokens or None,
            top_logprobs=self._top if self._logprobs else 0,
            prompt_logprobs=self._logprobs and self._start >= 0,
            logprobs_mode=fields.take("logprobs_mode", str, service.settings.logprobs_mode or "scaled"),
            **fields.some("priority"),
            **sampling,
        )
        generation = GenerationRequest(
            prompts=prompts,
            params=params,
            streamed=fields.take("stream", bool, False),
            generates=max_tokens > 0,
            cache_salt=fields.name("cache_salt"),
            name=self._id,
        )
        fields.ignore("session_id", "log_metrics")
        fields.only(return_hidden_states=False, return_routed_experts=False)
        fields.done()
        self._params = params
        self._is_many = is_batch or params.n > 1
        if generation.streamed:
            self.response = answers.events(service.dispatcher, generation, self._event, cumulative=self._logprobs)
        else:
            self.response = answers.whole(service.dispatcher, generation, self._whole)

    def _whole(self, stream: OutputStream, results: list[Delta]) -> Any:
        replies = [self._reply(stream, result) for result in results]
        return replies if self._is_many else replies[0]

    def _event(self, stream: OutputStream, delta: Delta) -> list[dict[str, Any]]:
        """Each event repeats all of its sample so far."""
        if (sample := self._so_far.setdefault(delta.index, delta)) is not delta:
            sample.merge(delta)
        return [self._reply(stream, sample) | ({"index": delta.index} if self._is_many else {})]

    def _reply(self, stream: OutputStream, sample: Delta) -> dict[str, Any]:
        prompt = sample.prompt
        finish = sample.finish
        assert prompt is not None
        meta: dict[str, Any] = {
            "id": self._id,
            "finish_reason": finish and {"type": finish.reason},
            "prompt_tokens": len(prompt.tokens),
            "completion_tokens": len(sample.tokens),
            "cached_tokens": prompt.num_cached_tokens,
            "weight_version": finish and stream.weight_versions[sample.index],
        }
        if self._logprobs:
            scored: list[tuple[int, Any, Any]] = [(prompt.tokens[0], None, {})]
            scored += positions(prompt.tokens[1:], prompt.log_probs, prompt.top_logprobs)
            generated = list(positions(sample.tokens, sample.log_probs, sample.top_logprobs))
            for side, rows in (("input", scored[self._start :] if self._start >= 0 else []), ("output", generated)):
                meta[f"{side}_token_logprobs"] = [self._row(token, log_prob) for token, log_prob, _ in rows]
                if self._top:
                    tops = [[self._row(*pair) for pair in likeliest(top, self._top)] for _, _, top in rows]
                    meta[f"{side}_top_logprobs"] = [top or None for top in tops]
        return {"text": self._text(sample), "output_ids": sample.tokens, "meta_info": meta}

    def _text(self, sample: Delta) -> str:
        """The engine leaves out a stop string, and keeps an end token's text. Here no_stop_trim decides on both."""
        params = self._params
        controller = self._model.controller
        if sample.finish is None or sample.finish.reason != "stop" or controller.tokenizer is None:
            return sample.text
        if self._keeps_stop and params.stop:
            whole = controller.detokenize(sample.tokens, params.skip_special_tokens)
            start = whole.find(sample.text.lstrip()) + len(sample.text.lstrip())
            return sample.text + next((stop for stop in params.stop if whole.startswith(stop, start)), "")
        if self._keeps_stop or sample.tokens[-1] not in {*(params.stop_token_ids or ()), *controller._end_tokens}:
            return sample.text
        return sample.text.removesuffix(self._model.speller.text(sample.tokens[-1]))

    def _row(self, token: int, log_prob: float | None) -> list[Any]:
        return [log_prob, token, self._model.speller.text(token) if self._spells else None]


def _sampling(fields: Fields) -> dict[str, Any]:
    sampling = fields.some(*_SAME_NAMES, seed="sampling_seed", min_tokens="min_new_tokens")
    sampling["max_tokens"] = fields.integer("max_new_tokens", 0, default=128)
    if structure := fields.some("json_schema", "regex", grammar="ebnf"):
        sampling["structured_output"] = structures.from_fields(structure)
    fields.ignore("spaces_between_special_tokens")
    fields.done()
    return sampling
