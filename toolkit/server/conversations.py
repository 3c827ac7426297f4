"""A client's chat messages and template settings, made safe for the engine, whose controller normalizes them."""

import asyncio
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.chat.messages import check_variables
from megaroll.controllers.image_prompts import PART_TYPES, SETTINGS, VIDEO_PART_TYPES, source_of
from megaroll.engines.frontend.intake import TokenizerSettings, tokenizer_settings
from megaroll.server import images
from megaroll.server.fields import Fields
from megaroll.server.service import Service
from megaroll.web.bodies import HttpError, parse_object

MAX_MESSAGES = 16384  # with their parts


async def read(service: Service, fields: Fields) -> list[dict[str, Any]]:
    messages = fields.need("messages", list)
    loader = images.Loader(service)
    checks.integer("The number of messages", len(messages), 1, MAX_MESSAGES)
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages):
        raise InvalidInputError("Each of messages must be an object with a role; correct them.")
    lists = [value for m in messages for value in (m.get("content"), m.get("tool_calls")) if isinstance(value, list)]
    checks.integer("The number of messages and their parts", len(messages) + sum(map(len, lists)), high=MAX_MESSAGES)
    conversation = [message | {"content": await _content(message.get("content"), loader)} for message in messages]
    if with_calls := [message for message in conversation if message.get("tool_calls") is not None]:
        await asyncio.to_thread(_parse_calls, with_calls)  # their arguments may be most of a large body
    return conversation


def template_settings(fields: Fields, tools: list[Any] | None) -> TokenizerSettings:
    variables = fields.take("chat_template_kwargs", dict, {})
    check_variables(variables)
    for name in ("add_generation_prompt", "continue_final_message"):
        if (value := fields.take(name, bool)) is not None:
            variables[name] = value
    fields.only(chat_template=None, add_special_tokens=False)
    return tokenizer_settings(False, fields.some("documents", "reasoning_effort") | variables, tools)


async def _content(content: Any, loader: images.Loader) -> str | list[dict[str, Any]]:
    """Parts are made anew, so that no key of a client's reaches the engine."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise InvalidInputError(f"A message's content must be a string or a list of parts, not {content!r:.60}.")
    parts: list[dict[str, Any]] = []
    for part in content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in PART_TYPES + VIDEO_PART_TYPES:
            kind = "image" if kind in PART_TYPES else "video"
            settings = {name: part[name] for name in SETTINGS if part.get(name) is not None}
            loader.check_pixels(settings, kind == "video")
            parts.append({"type": kind, kind: await loader.load(source_of(part)), **settings})
        elif kind in ("text", "input_text") and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise InvalidInputError(
                f"A message's parts must be of type text, image_url or video_url, but one is {part!r:.80}."
            )
    return parts


def _parse_calls(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        message["tool_calls"] = list(map(_call, Fields(message).take("tool_calls", list)))


def _call(call: Any) -> dict[str, Any]:
    """Arguments that are no JSON object are refused."""
    function = Fields(call, "tool_calls.").inner("function")
    name = function.need("name", str)
    arguments = function.take("arguments", default={})
    try:
        arguments = parse_object(arguments.encode()) if isinstance(arguments, str) else arguments
    except HttpError:
        raise InvalidInputError(
            f"The arguments of the call to {name!r:.60} are no JSON object; correct them."
        ) from None
    return {**call, "function": {"name": name, "arguments": arguments}}
