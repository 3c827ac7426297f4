"""Tool calls in a model's text, in the forms that the supported families' chat templates teach.

transformers has a response parser, but it needs a `response_template`, which these families' tokenizers lack.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
from typing import Any, NamedTuple

Schemas = dict[str, dict[str, Any]]  # of the tools' parameters, by name
Call = tuple[Any, Any]  # a name and its arguments

_DECODER = json.JSONDecoder()
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_NAME_AND_ARGS = re.compile(r"([^\[\]{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")


class Format(NamedTuple):
    markers: tuple[str, ...]  # the first starts the calls; with none, the whole answer is calls, or holds none
    read: Callable[[str, Schemas], tuple[list[Call], str]]  # one or more calls, and the text after them


class CallReader:
    """Text is passed on until a call may begin. The rest is held, and is text after all if it holds no valid call."""

    def __init__(self, form: Format, schemas: Schemas, many: bool, hidden: re.Pattern[str] | None = None) -> None:
        self._format = form
        self._schemas = schemas
        self._many = many
        self._hidden = hidden
        self._held = ""
        self._in_calls = form.read is not _llama and not form.markers
        self._is_text = False

    def feed(self, text: str) -> str:
        self._held += self._hidden.sub("", text) if self._hidden else text
        if self._in_calls:
            return ""
        free = self._free_length()
        text = self._held[:free]
        self._held = self._held[free:]
        return text

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The text that was held back, and the calls in OpenAI's shape."""
        try:
            calls, rest = self._format.read(self._held.strip(), self._schemas) if self._in_calls else ([], self._held)
            shaped = [self._shaped(name, arguments) for name, arguments in calls]
        except (ValueError, RecursionError):
            return self._held, []
        return rest, shaped if self._many else shaped[:1]

    def _free_length(self) -> int:
        held = self._held
        if not self._format.markers:
            start = held.lstrip().removeprefix("<|python_tag|>")
            if not self._is_text and (not start or start[0] == "{"):
                self._in_calls = bool(start)
                return 0
            self._is_text = True
            return len(held)
        marker = self._format.markers[0]
        if (at := held.find(marker)) >= 0:
            self._in_calls = True
        else:
            at = len(held) - max(size for size in range(len(marker)) if held.endswith(marker[:size]))
        return len(held[:at].rstrip())  # the space before a call belongs to it

    def _shaped(self, name: Any, arguments: Any) -> dict[str, Any]:
        if not isinstance(name, str) or name not in self._schemas or not isinstance(arguments, dict):
            raise ValueError
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # a model may escape half of a surrogate pair
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))  # as Mistral's requires
        return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def _value(text: str) -> tuple[Any, str]:
    value, end = _DECODER.raw_decode(text := text.lstrip())
    return value, text[end:].lstrip()


def _from_json(value: Any) -> list[Call]:
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError
    return [(call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls]


def _json_list(text: str, _: Schemas) -> tuple[list[Call], str]:
    return _from_json(json.loads(text)), ""


def _llama(text: str, _: Schemas) -> tuple[list[Call], str]:
    calls = []
    text = text.removeprefix("<|python_tag|>")
    while text.startswith("{"):
        value, text = _value(text)
        calls += _from_json(value)
        text = text.removeprefix(";").lstrip()
    return calls, text


def _tagged(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """Qwen's and Hermes's JSON, or Qwen3-Coder's XML, between <tool_call> tags."""
    calls = []
    between = ""
    while "<tool_call>" in text:
        before, _, text = text.partition("<tool_call>")
        between += before
        if match := _XML_CALL.match(text := text.lstrip()):
            properties = schemas.get(match[1], {}).get("properties")
            pairs = _XML_PARAMETER.findall(match[2])
            calls.append((match[1], {key: _typed(raw, properties, key) for key, raw in pairs}))
            text = text[match.end() :].lstrip()
        else:
            value, text = _value(text)
            calls += _from_json(value)
        text = text.removeprefix("</tool_call>").lstrip()
    return calls, between + text


def _typed(raw: str, properties: Any, key: str) -> Any:
    """XML has only text, so the tool's schema says whether 5 is a number."""
    described = properties.get(key) if isinstance(properties, dict) else None
    if not isinstance(described, dict):
        return raw
    options = described["anyOf"] if isinstance(described.get("anyOf"), list) else [described]
    if any(isinstance(option, dict) and "string" in str(option.get("type")) for option in options):
        return raw
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(raw, raw))
    except ValueError:
        return raw


def _mistral(text: str, _: Schemas) -> tuple[list[Call], str]:
    """A JSON list after the marker, or in newer models a marker, a name and [ARGS] for each call."""
    calls: list[Call] = []
    while text.startswith("[TOOL_CALLS]"):
        text = text.removeprefix("[TOOL_CALLS]")
        match = _NAME_AND_ARGS.match(text)
        value, text = _value(text[match.end() :] if match else text)
        calls += [(match[1].strip(), value)] if match else _from_json(value)
    return calls, text


def arguments_of(name: str) -> Format:
    return Format((), lambda text, _: ([(name, json.loads(text))], ""))


JSON_LIST = Format((), _json_list)
_BY_SIGN = {
    "<tool_call>": Format(("<tool_call>", "</tool_call>"), _tagged),
    "[TOOL_CALLS]": Format(("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), _mistral),
    '"parameters": ': Format((), _llama),
}


def format_of(chat_template: str) -> Format | None:
    return next((form for sign, form in _BY_SIGN.items() if sign in chat_template), None)
