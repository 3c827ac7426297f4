"""The prompt in a request's body, in any dialect. Nothing is refused here: the worker judges the request."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from megaroll.web.bodies import to_json

_PROMPT_FIELDS = ("prompt", "input_ids", "token_ids", "text", "prompts")
_SCOPE_FIELDS = (
    "model",
    "lora_path",
    "cache_salt",
    "chat_template_kwargs",
    "image_data",
    "images",
    "features",
    "extra_key",
)
_MESSAGE_FIELDS = ("role", "name", "tool_calls", "tool_call_id")
_MAX_SEQUENCES = 65_536
_MAX_PARTS = 16_384  # the most parts read from a chat, since a two-byte part can become a long digest


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any


@dataclass(frozen=True)
class Prompt:
    value: str | list[Any] | Chat  # the first of the request's prompts; a list should hold token ids
    scope: bytes  # a digest of what else shapes its KV
    num_prompts: int
    num_sequences: int
    characters: bytes  # of a text or a chat


def read_prompt(fields: Mapping[str, Any]) -> Prompt:
    value: Any
    num_prompts = 1
    if isinstance(messages := fields.get("messages"), list) and not fields.get("input_ids"):
        value = Chat(list(_flattened(messages)), fields.get("tools"))
    else:
        value = next(filter(None, map(fields.get, _PROMPT_FIELDS)), "")
        if isinstance(value, list) and isinstance(value[0], str | list):
            num_prompts = len(value)
            value = value[0]
    sampling = fields.get("sampling_params")
    sampling = sampling[0] if isinstance(sampling, list) and sampling else sampling
    n = (sampling if isinstance(sampling, dict) else fields).get("n")
    value = value if isinstance(value, str | list | Chat) else ""
    return Prompt(
        value,
        xxhash.xxh3_128_digest(to_json([fields.get(name) or None for name in _SCOPE_FIELDS])),
        num_prompts,
        min(num_prompts * (n if type(n) is int and n > 0 else 1), _MAX_SEQUENCES),
        _characters(value),
    )


def _characters(value: str | list[Any] | Chat) -> bytes:
    """As under a chat template, a conversation is a prefix of its later turns."""
    if not isinstance(value, Chat):
        return value.encode() if isinstance(value, str) else b""
    return b"".join(map(to_json, [value.tools, *value.messages]))


def _flattened(messages: list[Any]) -> Iterator[dict[str, Any]]:
    parts_left = _MAX_PARTS
    for message in messages[:_MAX_PARTS]:
        if isinstance(message, dict) and parts_left:
            content = message.get("content")
            parts = content[:parts_left] if isinstance(content, list) else [content or ""]
            parts_left -= len(parts)
            kept = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name)}
            yield kept | {"content": "".join(map(_text_of, parts))}


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if isinstance(text, str):
        return text
    # An image's digest stands in its place. It is repeated, since the image fills blocks of the worker's cache.
    return xxhash.xxh3_128_hexdigest(to_json(part)) * 16
