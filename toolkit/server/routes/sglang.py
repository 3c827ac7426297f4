"""SGLang's POST /generate."""

import asyncio
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import structures
from megaroll.controllers.details import DetailOptions
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.engines.frontend.outputs import Delta
from megaroll.server import answers, images
from megaroll.server.fields import MAX_LOGPROBS, Fields, has_filter, prompts_of, sampling_params
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.routes import neutral
from megaroll.server.routes.meta_info import MetaInfo, routes_start, text_at_stop
from megaroll.server.service import Service

router = APIRouter()

_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "n", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
)
# In a batch, each of these may be a list with an entry for each prompt. The number is how deep one entry's lists go.
_PER_PROMPT = {
    **dict.fromkeys(("sampling_params", "rid", "lora_path", "cache_salt", "extra_key"), 0),
    **dict.fromkeys(("return_logprob", "logprob_start_len", "top_logprobs_num"), 0),
    "token_ids_logprob": 1,
    "token_ids_logprob_positions": 2,
}


@router.post("/generate")
async def generate(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    if len(given := fields.some("text", "input_ids")) != 1:
        raise InvalidInputError("Give one of text and input_ids.")
    ((name, value),) = given.items()
    prompts = await asyncio.to_thread(prompts_of, service, name, value)
    is_batch = prompts[0] is not value
    if pictures := fields.take("image_data"):
        each = pictures if is_batch else [pictures]
        if not isinstance(each, list) or len(each) != len(prompts):
            raise InvalidInputError("For several prompts, image_data is a list with an entry for each.")
        loader = images.Loader(service, bare_base64=True)
        for index, entry in enumerate(each):
            sources = entry if isinstance(entry, list) else [] if entry is None else [entry]
            prompts[index] = MultimodalPrompt(prompts[index], [await loader.load(source) for source in sources])
    return await asyncio.to_thread(_answer, service, fields, prompts, is_batch)


def _answer(service: Service, fields: Fields, prompts: list[Any], is_batch: bool) -> Response:
    names = [name for name, depth in _PER_PROMPT.items() if is_batch and _depth(fields.peek(name)) > depth]
    if not names:
        return _Generation(service, fields, prompts, is_batch).response
    lists = fields.some(*names)
    for name, entries in lists.items():
        if len(entries) != len(prompts):
            raise InvalidInputError(f"{name} has {len(entries):,} entries for {len(prompts):,} prompts; give one each.")
    if fields.num_bytes() * len(prompts) > service.settings.max_body_bytes:  # each part reads them anew
        raise InvalidInputError("Repeated for each prompt, the shared fields exceed --max-body-bytes; split the batch.")
    parts = []
    first_index = 0
    for index, prompt in enumerate(prompts):
        own = fields.with_values({name: entries[index] for name, entries in lists.items()})
        part = _Generation(service, own, [prompt], True, first_index, len(prompts))
        first_index += part.num_samples
        parts.append(part.response)
    return answers.Joined(parts)


def _depth(value: Any) -> int:
    """How many lists are nested, going by the first entry of each that has any content."""
    if not isinstance(value, list):
        return 0
    return 1 + _depth(next(filter(None, value), value[0] if value else None))


class _Generation:
    def __init__(
        self,
        service: Service,
        fields: Fields,
        prompts: list[Any],
        is_batch: bool,
        first_index: int = 0,
        num_parts: int = 1,
    ) -> None:
        self._model = service.model(fields.take("lora_path", default=fields.take("model")))
        self._first_index = first_index
        self._so_far: dict[int, Delta] = {}
        self._meta = meta = MetaInfo(
            model=self._model,
            id=fields.name("rid") or uuid.uuid4().hex,
            logprobs=fields.take("return_logprob", bool, False),
            prompt_start=fields.integer("logprob_start_len", -1, default=-1),
            num_top=fields.integer("top_logprobs_num", 0, MAX_LOGPROBS, default=0),
            spells=fields.take("return_text_in_logprobs", bool, False),
            routes_start=routes_start(fields),
        )
        inner = fields.inner("sampling_params")
        self._keeps_stop = inner.take("no_stop_trim", bool, False)
        custom = inner.inner("custom_params")
        wants_kept_sets = custom.take("return_top_p_token_ids", bool, False)
        custom.done()
        sampling = _sampling(inner)
        max_tokens = sampling.pop("max_tokens")
        wants_routes = meta.routes_start is not None
        # slime's trainer normalizes over the kept sets, so the rollout's log-probabilities must be too.
        implied = "sampled" if wants_kept_sets else service.settings.logprobs_mode or "scaled"
        mode = fields.take("logprobs_mode", str)
        scores_raw = mode is None and service.settings.logprobs_mode != "scaled"  # as in SGLang
        self._params = params = sampling_params(
            self._model,
            max_tokens=max_tokens or None,
            top_logprobs=meta.num_top if meta.logprobs else 0,
            prompt_logprobs=(meta.logprobs and meta.prompt_start >= 0) or (wants_routes and max_tokens == 0),
            routed_experts=wants_routes,
            logprobs_mode=implied if mode is None else mode,
            **fields.some("priority"),
            **sampling,
        )
        generation = GenerationRequest(
            prompts=prompts,
            params=params,
            streamed=fields.take("stream", bool, False),
            generates=max_tokens != 0,
            cache_salt=fields.cache_salt(),
            name=meta.id,
            scores_raw=scores_raw,
            details=self._details(fields, wants_kept_sets and has_filter(params)),
            num_parts=num_parts,
        )
        neutral.done(fields)
        self.num_samples = len(prompts) * params.n
        self._is_many = is_batch or params.n > 1
        if generation.streamed:
            self.response = answers.events(service.dispatcher, generation, self._event, cumulative=meta.logprobs)
        else:
            self.response = answers.whole(service.dispatcher, generation, self._whole)

    def _details(self, fields: Fields, kept_sets: bool) -> DetailOptions | None:
        tokens = self._token_ids("token_ids_logprob", fields.take("token_ids_logprob", default=[]))
        name = "token_ids_logprob_positions"
        by_position = [self._token_ids(name, ids) for ids in fields.take(name, list, [])]
        if not self._meta.logprobs or not (tokens or by_position):
            return DetailOptions(kept_sets=True) if kept_sets else None
        start = self._meta.prompt_start
        return DetailOptions(
            kept_sets=kept_sets,
            prompt_start=start + 1 if start >= 0 else 2**63,
            tokens=tokens,
            tokens_by_position=by_position,
        )

    def _token_ids(self, name: str, ids: Any) -> list[int]:
        if not isinstance(ids, list) or not {*map(type, ids)} <= {int}:
            raise InvalidInputError(f"{name} must list token ids, not {ids!r:.60}.")
        for bound in (min(ids, default=0), max(ids, default=0)):
            checks.integer(f"A token of {name}", bound, 0, self._model.controller.vocab_size - 1)
        return ids

    def _whole(self, stream: OutputStream, results: list[Delta]) -> Any:
        replies = [self._reply(stream, result) for result in results]
        return replies if self._is_many else replies[0]

    def _event(self, stream: OutputStream, delta: Delta) -> list[dict[str, Any]]:
        """Each event repeats all of its sample so far."""
        if (sample := self._so_far.setdefault(delta.index, delta)) is not delta:
            sample.merge(delta)
        return [self._reply(stream, sample) | ({"index": self._first_index + delta.index} if self._is_many else {})]

    def _reply(self, stream: OutputStream, sample: Delta) -> dict[str, Any]:
        text = text_at_stop(self._model, self._params, sample, self._keeps_stop)
        return {"text": text, "output_ids": sample.tokens, "meta_info": self._meta.of(stream, sample)}


def _sampling(fields: Fields) -> dict[str, Any]:
    sampling = fields.some(*_SAME_NAMES, seed="sampling_seed", min_tokens="min_new_tokens")
    sampling["max_tokens"] = fields.integer("max_new_tokens", 0, default=128)
    if structure := fields.some("json_schema", "regex", grammar="ebnf"):
        sampling["structured_output"] = structures.from_fields(structure)
    fields.ignore("spaces_between_special_tokens")
    neutral.done(fields)
    return sampling
