"""OpenAI's POST /v1/chat/completions."""

import asyncio
import json
import secrets
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.chat.replies import ReplyReader, as_tool_call
from megaroll.engines.frontend.outputs import Delta
from megaroll.server import conversations
from megaroll.server.fields import MAX_LOGPROBS, Fields
from megaroll.server.routes import chat_dialects
from megaroll.server.routes.openai import Exchange
from megaroll.server.service import Service
from megaroll.server.spelling import likeliest, positions
from megaroll.server.tools import Tools

router = APIRouter()


@router.post("/v1/chat/completions")
@router.post("/chat/completions")  # where Megatron RL posts
async def chat(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    chat_dialects.translate_functions(fields)
    messages = await conversations.read(service, fields)
    return (await asyncio.to_thread(_Chat, service, fields, messages)).response


class _Chat(Exchange):
    def __init__(self, service: Service, fields: Fields, messages: list[dict[str, Any]]) -> None:
        super().__init__(service, fields)
        tools = Tools(fields)
        separates = fields.take("separate_reasoning", bool, service.settings.separate_reasoning)
        self._shows_reasoning = fields.take("include_reasoning", bool, True)
        self._readers: dict[int, ReplyReader] = {}
        self._top_logprobs = fields.integer("top_logprobs", 0, MAX_LOGPROBS, default=0)
        self._logprobs = fields.take("logprobs", bool, False)
        if self._top_logprobs and not self._logprobs:
            raise InvalidInputError("top_logprobs needs logprobs to be true; set it.")
        older = fields.integer("max_tokens", 1)
        self.sampling["max_tokens"] = fields.integer("max_completion_tokens", 1, default=older)
        self.sampling["after_reasoning"] = separates
        self._parser = tools.parser(self.model.controller, self.sampling, separates)
        fields.only(echo=False, modalities=["text"])
        settings = conversations.template_settings(fields, tools.definitions)
        top_logprobs = self._top_logprobs if self._logprobs else None
        generation = chat_dialects.generation_request(self, fields, messages, top_logprobs, settings)
        kind = "chat.completion.chunk" if self.streamed else "chat.completion"
        self.response = self.answer(
            generation, "chatcmpl-", kind, self._choices, ("prompt_token_ids", "prompt_logprobs")
        )

    def _choices(self, delta: Delta) -> list[dict[str, Any]]:
        message: dict[str, Any] = {} if self.streamed else {"role": "assistant"}
        message |= self._parts(delta)
        calls_tools = "tool_calls" in message and delta.finish is not None and delta.finish.reason == "stop"
        overrides = {"finish_reason": "tool_calls"} if calls_tools else {}
        own = {"delta" if self.streamed else "message": message, "logprobs": self._scores(delta), **overrides}
        # The role has a chunk of its own, as OpenAI's client counts a first chunk's log-probabilities twice.
        role = {"index": delta.index, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        return [role] * (self.streamed and delta.prompt is not None) + [self.choice(delta, **own)]

    def _parts(self, delta: Delta) -> dict[str, Any]:
        if self._parser is None:
            return {"content": delta.text}
        if delta.prompt:
            self._readers[delta.index] = self._parser.reader(delta.prompt.tokens)
        piece = self._readers[delta.index].feed(delta.text, is_last=delta.finish is not None)
        parts: dict[str, Any] = {"content": piece.content}
        if piece.reasoning and self._shows_reasoning:  # vLLM's name, and SGLang's and DeepSeek's
            parts["reasoning"] = parts["reasoning_content"] = piece.reasoning
        if piece.calls:
            calls = [as_tool_call(call, secrets.token_bytes()) for call in piece.calls]
            for index, call in enumerate(calls):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                call |= {"index": index} if self.streamed else {}
            parts |= {"content": piece.content or None, "tool_calls": calls}
        return parts

    def _scores(self, delta: Delta) -> dict[str, Any] | None:
        if not self._logprobs:
            return None
        content = [
            self._entry(token, log_prob)
            | {"top_logprobs": [self._entry(*pair) for pair in likeliest(top, self._top_logprobs)]}
            for token, log_prob, top in positions(delta.tokens, delta.log_probs, delta.top_logprobs)
        ]
        return {"content": content}

    def _entry(self, token: int, log_prob: float) -> dict[str, Any]:
        return {"token": self.spell(token), "logprob": log_prob, "bytes": list(self.model.speller.bytes(token))}
