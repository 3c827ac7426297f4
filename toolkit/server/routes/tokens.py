"""vLLM's routes to the tokenizer. They do not wait for the engine."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts
from megaroll.server import conversations
from megaroll.server.fields import Fields
from megaroll.server.service import Service
from megaroll.web.bodies import json_response

router = APIRouter()

# lm-eval tokenizes a whole document, and then cuts it into windows, so max_length is no limit here.
MAX_TOKENIZED = 1 << 20  # characters to tokenize, or tokens to detokenize


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    model = service.model(fields.take("model"))
    spells = fields.take("return_token_strs", bool, False)
    settings: dict[str, Any]
    if (prompt := fields.take("prompt", str)) is not None:
        checks.integer("The length of prompt", len(prompt), high=MAX_TOKENIZED)
        settings = {"add_special_tokens": fields.take("add_special_tokens", bool, True)}
    else:
        prompt = await conversations.read(service, fields)
        template_settings = conversations.template_settings(fields, fields.take("tools", list))
        settings = {**template_settings, "max_length": service.engine.max_length}
    fields.done()

    def answer() -> Response:
        found: Any = model.controller.tokenize_prompt(prompt, **settings) if prompt else []
        tokens = found[0] if isinstance(found, tuple) else found  # a vision-language model's come with its images
        spelled = list(map(model.speller.text, tokens)) if spells else None
        limit = service.engine.max_length
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spelled})

    return await asyncio.to_thread(answer)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    fields = await Fields.of(request)
    controller = Service.of(request).model(fields.take("model")).controller
    tokens = fields.need("tokens", list)
    fields.done()
    checks.integer("The number of tokens", len(tokens), high=MAX_TOKENIZED)

    def answer() -> Response:
        return json_response({"prompt": controller.detokenize(prompts.token_ids(tokens, controller.vocab_size), False)})

    return await asyncio.to_thread(answer)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    if (tokenizer := Service.of(request).base.controller.tokenizer) is None:
        raise InvalidInputError("This model has no tokenizer; start the server with --tokenizer.")
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    found = {name: getattr(tokenizer, name, None) for name in names}
    return json_response(found | {"tokenizer_class": type(tokenizer).__name__})
