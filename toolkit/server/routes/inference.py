"""vLLM's token-in, token-out routes, by which TRL gets sampling masks and sends images."""

import asyncio
import base64
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.engines.frontend.outputs import Delta
from megaroll.server import conversations, images
from megaroll.server.fields import MAX_LOGPROBS, Fields
from megaroll.server.routes import neutral
from megaroll.server.routes.openai import SAMPLING_FIELDS, Exchange
from megaroll.server.service import Service
from megaroll.server.spelling import as_id, likeliest, positions
from megaroll.web.bodies import json_response

router = APIRouter()


@router.post("/v1/chat/completions/render")
async def render(request: Request) -> Response:
    """The request to /inference/v1/generate that stands for a chat. Its `features` are the images themselves."""
    service = Service.of(request)
    fields = await Fields.of(request)
    model = service.model(fields.take("model"))
    messages = await conversations.read(service, fields)
    settings = conversations.template_settings(fields, fields.take("tools", list))
    sampling = fields.some(*SAMPLING_FIELDS, "max_tokens") | fields.some(max_tokens="max_completion_tokens")
    fields.off("stream")
    neutral.done(fields)

    def answer() -> Response:
        found: Any = model.controller.tokenize_prompt(messages, max_length=service.engine.max_length, **settings)
        tokens = found[0] if isinstance(found, tuple) else found  # a vision-language model's come with its images
        urls = [_data_url(image) for image in images.in_messages(messages)]
        features = {"images": urls} if urls else None
        return json_response(
            {"model": model.name, "token_ids": tokens, "features": features, "sampling_params": sampling}
        )

    return await asyncio.to_thread(answer)


@router.post("/inference/v1/generate")
async def generate(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    prompt: Any = fields.need("token_ids", list)
    if not {*map(type, prompt)} <= {int}:
        raise InvalidInputError(f"token_ids must be token ids, not {prompt!r:.60}.")
    features = fields.inner("features")
    sources = features.take("images", list, [])
    features.done()
    if sources:
        loader = images.Loader(service)
        prompt = MultimodalPrompt(prompt, [await loader.load(source) for source in sources])
    inner = fields.inner("sampling_params").with_values(fields.some("model", "cache_salt", "priority"))
    fields.off("stream")
    neutral.done(fields)
    return (await asyncio.to_thread(_Generation, service, inner, prompt)).response


class _Generation(Exchange):
    def __init__(self, service: Service, fields: Fields, prompt: Any) -> None:
        fields.off("stream")
        super().__init__(service, fields)
        self._logprobs = fields.integer("logprobs", 0, MAX_LOGPROBS)
        self.sampling["max_tokens"] = fields.integer("max_tokens", 1)
        generation = self.generation_request([prompt], self._logprobs or 0, kept_sets=True)
        self.response = self.answer(generation, "generate-", "generate", self._choices, ["prompt_logprobs"])

    def _choices(self, delta: Delta) -> list[dict[str, Any]]:
        assert delta.finish is not None
        masks = None
        if delta.finish.details is not None:
            masks = [detail.kept_set.tolist() for detail in delta.finish.details if detail.kept_set is not None]
        return [self.choice(delta, token_ids=delta.tokens, logprobs=self._scores(delta), sampling_mask=masks)]

    def _scores(self, delta: Delta) -> dict[str, Any] | None:
        if self._logprobs is None:
            return None
        content = [
            _entry(token, log_prob) | {"top_logprobs": [_entry(*pair) for pair in likeliest(top, self._logprobs)]}
            for token, log_prob, top in positions(delta.tokens, delta.log_probs, delta.top_logprobs)
        ]
        return {"content": content}


def _entry(token: int, log_prob: float) -> dict[str, Any]:
    """Clients read `token_id` from vLLM 0.32 on, and `token` before."""
    return {"token_id": token, "token": as_id(token), "logprob": log_prob}


def _data_url(image: str | bytes) -> str:
    return image if isinstance(image, str) else "data:;base64," + base64.b64encode(image).decode()
