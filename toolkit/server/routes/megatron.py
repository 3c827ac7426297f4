"""PUT /api of Megatron's text generation server."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.engines.frontend.outputs import Delta
from megaroll.server import answers
from megaroll.server.fields import Fields, prompts_of, sampling_params
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.service import Service
from megaroll.server.spelling import finite

router = APIRouter()


@router.put("/api")
async def generate(request: Request) -> Response:
    return await asyncio.to_thread(_answer, Service.of(request), await Fields.of(request))


def _answer(service: Service, fields: Fields) -> Response:
    model = service.base
    prompts = prompts_of(service, "prompts", fields.need("prompts", list))
    count = fields.integer("tokens_to_generate", 0, default=64)
    seed = fields.integer("random_seed", -1, default=-1)
    scores = fields.take("logprobs", bool, False)
    sampling = fields.some("temperature", "top_k", "top_p")
    if sampling.get("top_p") == 0:
        del sampling["top_p"]
    add_bos = fields.take("add_BOS", bool)
    fields.ignore("no_log", "stop_token", "length_penalty")  # Megatron's server checks the last two, and uses neither
    fields.only(stop_on_eol=False, stop_on_double_eol=False, prevent_newline_after_colon=False)
    fields.only(top_p_decay=0, top_p_bound=0)
    fields.done()
    params = sampling_params(
        model,
        max_tokens=count or None,
        seed=None if seed < 0 else seed,
        prompt_logprobs=scores,
        logprobs_mode=service.settings.logprobs_mode or "raw",
        **sampling,
    )

    def render(_: OutputStream, results: list[Delta]) -> dict[str, Any]:
        reply: dict[str, list[Any]] = {"text": [], "tokens": [], "segments": [], "logprobs": []}
        for given, result in zip(prompts, results, strict=True):
            assert result.prompt is not None
            tokens = result.prompt.tokens + result.tokens
            reply["text"].append((given if isinstance(given, str) else model.text_of(given)) + result.text)
            reply["tokens"].append(tokens)
            reply["segments"].append(list(map(model.speller.text, tokens)))
            reply["logprobs"].append(list(map(finite, result.prompt.log_probs + result.log_probs)))
        return reply | ({} if scores else {"logprobs": None})

    inputs = [_with_bos(service, prompt) for prompt in prompts] if add_bos else prompts
    generation = GenerationRequest(prompts=inputs, params=params, generates=count > 0)
    return answers.whole(service.dispatcher, generation, render)


def _with_bos(service: Service, prompt: str | list[int]) -> list[int]:
    controller = service.base.controller
    tokens = controller.tokenize_text(prompt, max_length=service.engine.max_length) if prompt else []
    return controller.with_bos(tokens, True)
