"""Chat messages as clients write them, in the one form that a given chat template reads correctly.

Templates fail in silence: Qwen3's renders a list of parts as an empty turn, and SmolVLM's does that to a string.
So each template is probed once.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError

Message = Mapping[str, Any]

PROBE = "probe_7f3c9a1e"
PROBE_ARGUMENTS = {"text": "a b", "count": 3}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_QUESTION = {"role": "user", "content": "Hello."}
# These are arguments of `apply_chat_template`, and no variables of a template. The first would run a client's Jinja.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "conversations", "tools", "tokenize", "tokenizer_kwargs", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    "sanitize_control_tokens",
}


class ChatTemplate:
    """`render` applies the template, whose text is `source`, to messages."""

    def __init__(self, source: str, render: Callable[[list[Any]], str]) -> None:
        self.source = source
        self._render = render
        self._names_in_ids = "<|tool_call_argument_begin|>" in source  # Kimi's writes a call's id, and not its name
        self._reasoning_key = next((key for key in _REASONING_KEYS if re.search(rf"[.'\"]{key}\b", source)), None)
        as_text, as_parts = ([{"role": "user", "content": content}] for content in (PROBE, _as_parts(PROBE)))
        self._needs_parts = self._probe(as_text) is None and self._probe(as_parts) is not None
        self.probe_call: str | None = None  # a conversation that ends in a call to PROBE, if the template writes calls
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": PROBE, "arguments": PROBE_ARGUMENTS}}
        for self._arguments_as_text in (False, True):
            if text := self._probe(self.normalized([_QUESTION, {"role": "assistant", "tool_calls": [call]}])):
                self.probe_call = text
                return
        self._arguments_as_text = False

    def normalized(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        normalized = list(map(self._message, joined(messages)))
        if self._names_in_ids:
            _put_names_in_ids(normalized)
        return normalized

    def _message(self, given: Message) -> dict[str, Any]:
        # Templates ask whether a key is there, and clients send back the nulls of an API's answers.
        message = {key: value for key, value in given.items() if value is not None and value != []}
        message.setdefault("content", "")
        if message["role"] == "developer" and "developer" not in self.source:
            message["role"] = "system"
        reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
        if reasoning is not None and self._reasoning_key is not None:
            message.setdefault(self._reasoning_key, reasoning)
        if isinstance(message.get("tool_calls"), list | tuple):
            message["tool_calls"] = list(map(self._call, message["tool_calls"]))
        if self._needs_parts and isinstance(message["content"], str):
            message["content"] = _as_parts(message["content"])
        return message

    def _call(self, call: Any) -> Any:
        """OpenAI writes a call's arguments as JSON text, and most templates take them as an object."""
        if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
            return call
        arguments = function.get("arguments") or {}
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # the template gets it as it is
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            arguments = json.dumps(arguments, ensure_ascii=False) if self._arguments_as_text else arguments
        return {"type": "function", **call, "function": {**function, "arguments": arguments}}

    def _probe(self, messages: list[Any]) -> str | None:
        with contextlib.suppress(Exception):  # a template may raise anything
            return text if PROBE in (text := self._render(messages)) else None
        return None


def joined(messages: Sequence[Message]) -> list[Message]:
    """The messages, checked, with content that is only text as one string."""
    for message in messages:
        is_message = isinstance(message, Mapping) and "role" in message
        if not is_message or not {"content", "tool_calls"} & {*message}:
            raise InvalidInputError(f"A chat message needs a role and content, but one is {message!r:.80}.")
    return [
        {**message, "content": _content(message["content"])} if _has_parts(message) else message for message in messages
    ]


def check_variables(variables: Mapping[str, Any]) -> None:
    """For those that come from a client or a data file."""
    if refused := sorted(variables.keys() & _NOT_VARIABLES):
        raise InvalidInputError(f"chat_template_kwargs cannot set {refused[0]}; leave it out.")


def check_only_text(messages: Sequence[Message]) -> None:
    """A list without types is a template's own form, such as a tool's results."""
    for part in (part for message in filter(_has_parts, joined(messages)) for part in message["content"]):
        if isinstance(part, Mapping) and "type" in part and _text_of(part) is None:
            raise InvalidInputError(f"This is a text model, but a message has the part {part!r:.60}; remove it.")


def _put_names_in_ids(messages: list[dict[str, Any]]) -> None:
    """A call that another model, a client or `tool_choice` made gets the id that Kimi would have given it."""
    ids: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            if isinstance(call, dict) and isinstance(call.get("function"), dict):
                name, given = str(call["function"].get("name")), str(call.get("id"))
                has_name = re.fullmatch(rf"(functions\.)?{re.escape(name)}(:\d+)?", given)
                call["id"] = ids[given] = given if has_name else f"functions.{name}:{count}"
                count += 1
        if "tool_call_id" in message:
            message["tool_call_id"] = ids.get(str(message["tool_call_id"]), message["tool_call_id"])


def _has_parts(message: Message) -> bool:
    return isinstance(message.get("content"), list | tuple)


def _content(parts: Sequence[Any]) -> str | list[Any]:
    texts = [part if isinstance(part, str) else _text_of(part) for part in parts]
    if None not in texts:
        return "\n".join(map(str, texts))
    return [part if text is None else _as_parts(text)[0] for part, text in zip(parts, texts, strict=True)]


def _text_of(part: Any) -> str | None:
    is_text = isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
    return part["text"] if is_text else None


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
