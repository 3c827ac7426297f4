"""Tool calls in a model's text, in the forms that the supported families' chat templates teach.

A form with delimiters is a response template for transformers' parser; tokenizers seldom ship their own. Bare JSON is
read by the JSON decoder, which alone knows where a value ends.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.chat.messages import PROBE, PROBE_ARGUMENTS, ChatTemplate

Schemas = dict[str, dict[str, Any]]  # of the tools' parameters, by name

_DECODER = json.JSONDecoder()
_NAME_AND_ARGS = re.compile(r"([^\[\]{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_NOT_TEXT = ["object", "array", "number", "boolean", "null"]
_PROBE_SCHEMAS = {PROBE: {"properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}}


class Call(NamedTuple):
    name: Any
    arguments: Any
    id: str | None = None  # if the model wrote one, which its template expects back


Read = Callable[[str, Schemas], tuple[list[Call], str]]  # returns the calls and the other text, or raises ValueError


class Form(NamedTuple):
    start: str  # a pattern for where the calls begin
    markers: tuple[str, ...]  # which must stay in the text, even if they are special tokens
    read: Read
    starts_answer: bool = False  # whether calls can begin only where the answer does


def schemas_of(tools: Iterable[Any]) -> Schemas:
    """`tools` are as a chat template takes them: OpenAI's objects, their functions alone, or Python functions."""
    from transformers.utils import get_json_schema

    schemas = {}
    for tool in tools:
        tool = get_json_schema(tool) if callable(tool) else tool
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise InvalidInputError(f"A tool needs a function with a name, but one is {tool!r:.80}; correct it.")
        schemas[function["name"]] = dict(function.get("parameters") or {})
    return schemas


def _value(text: str) -> tuple[Any, str]:
    value, end = _DECODER.raw_decode(text := text.lstrip())
    return value, text[end:].lstrip()


def _from_json(value: Any) -> list[Call]:
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) for call in calls):
        raise ValueError
    return [Call(call.get("name"), call.get("arguments", call.get("parameters", {}))) for call in calls]


def _llama(text: str, _: Schemas) -> tuple[list[Call], str]:
    calls = []
    text = text.removeprefix("<|python_tag|>")
    while text.startswith("{"):
        value, text = _value(text)
        calls += _from_json(value)
        text = text.removeprefix(";").lstrip()
    return calls, text


def _hermes(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    if text.removeprefix("<tool_call>").lstrip().startswith("<function="):
        return _QWEN_XML(text, schemas)
    calls = []
    between = ""
    while "<tool_call>" in text:
        before, _, text = text.partition("<tool_call>")
        between += before
        value, text = _value(text)
        calls += _from_json(value)
        text = text.removeprefix("</tool_call>").lstrip()
    return calls, between + text


def _mistral(text: str, _: Schemas) -> tuple[list[Call], str]:
    """A JSON list after the marker, or in newer models a marker, a name and [ARGS] for each call."""
    calls: list[Call] = []
    while text.startswith("[TOOL_CALLS]"):
        text = text.removeprefix("[TOOL_CALLS]")
        match = _NAME_AND_ARGS.match(text)
        value, text = _value(text[match.end() :] if match else text)
        calls += [Call(match[1].strip(), value)] if match else _from_json(value)
    return calls, text


def _delimited(opening: str, closing: str, marker: str, pair: str | None = None, **pair_settings: Any) -> Read:
    """A call's arguments are JSON, or else `pair` matches each. Other text must not have a `marker` of a call."""
    body: dict[str, Any] = {"content": "json"}
    if pair is not None:
        # The parser passes over what `pair` does not match, which would lose an argument.
        opening += rf"(?=(?:\s*{re.sub(r'[(][?]P<[a-z]+>', '(?:', pair)})*+\s*{closing})"
        body = {"content": "xml-inline", "content_args": {"tag_pattern": pair, **pair_settings}}
    call = {"function": {"name": "{name}", "arguments": "{content}"}} | ({"id": "{id}"} if "<id>" in opening else {})
    fields = {
        "calls": {"open_pattern": opening, "close_pattern": closing, "repeats": True, "transform": call, **body},
        "rest": {"repeats": True, "join": ""},
    }

    def read(text: str, schemas: Schemas) -> tuple[list[Call], str]:
        from transformers.utils.chat_parsing import parse_response

        tools = [{"name": name, "parameters": _types(schema)} for name, schema in schemas.items()] if pair else None
        found = parse_response(text, {"start_anchor": marker, "fields": fields}, prefix="", tools=tools)
        if marker in (rest := found.get("rest", "")):
            raise ValueError
        return [Call(**each["function"], id=each.get("id")) for each in found.get("calls", ())], rest

    return read


def _types(schema: dict[str, Any]) -> dict[str, Any]:
    """XML has only text, so the tool's schema says whether 5 is a number. What may be text stays text."""

    def is_text(described: Any) -> bool:
        if not isinstance(described, dict):
            return True
        if isinstance(target := described.get("$ref"), str):
            definitions = schema.get("$defs") or schema.get("definitions")
            described = definitions.get(target.rpartition("/")[2]) if isinstance(definitions, dict) else None
            return isinstance(described, dict) and "string" in str(described.get("type"))
        if isinstance(options := described.get("anyOf") or described.get("oneOf"), list):
            return any(map(is_text, options))
        values = described.get("enum") if isinstance(described.get("enum"), list) else ()
        return "string" in str(described.get("type")) or any(isinstance(value, str) for value in values or ())

    properties = given if isinstance(given := schema.get("properties"), dict) else {}
    kinds = {key: ["string"] if is_text(each) else _NOT_TEXT for key, each in properties.items()}
    return {"properties": {key: {"type": kind} for key, kind in kinds.items()}}


def _until(*markers: str) -> str:
    return rf"(?:(?!{'|'.join(markers)}).)*"


_BAR = "\uff5c"  # DeepSeek's tokens have the full-width bar
_CALLS, _CALL = (f"<{_BAR}tool\u2581{word}\u2581%s{_BAR}>" for word in ("calls", "call"))
_SEPARATOR = f"<{_BAR}tool\u2581sep{_BAR}>"
_DSML = f"{_BAR}DSML{_BAR} ?"
_KIMI = [f"<|tool_{name}|>" for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end")]
_KIMI.append("<|tool_calls_section_end|>")
_SECTION, _BEGIN, _ARGUMENTS, _END, _SECTION_END = map(re.escape, _KIMI)
HARMONY_TURN = r"(?:<\|start\|>assistant)?"
_RECIPIENT = HARMONY_TURN + r"(?:<\|channel\|>\w+)? ?to=functions\."

_QWEN_XML = _delimited(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    r"</function>\s*(?:</tool_call>)?",
    "<tool_call>",
    rf"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>{_until('</?parameter[=>]')}?)\n?</parameter>",
    value_parser={"name": "text", "args": {"strip": False}},
)
_GLM = _delimited(
    r"<tool_call>\s*(?P<name>[^<\s]+)",
    "</tool_call>",
    "<tool_call>",
    rf"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>{_until('<arg_key>', '</arg_value>')})</arg_value>",
)
_DEEPSEEK_V3 = _delimited(
    rf"(?:{_CALLS % 'begin'})?{_CALL % 'begin'}(?:function{_SEPARATOR}(?=[^{{\n]+\n```))?"
    rf"(?P<name>[^<\n]+)(?:\n```json|{_SEPARATOR})",
    rf"(?:```)?{_CALL % 'end'}\s*(?:{_CALLS % 'end'})?",
    f"<{_BAR}tool",
)
_DEEPSEEK_V4 = _delimited(
    rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]+)">',
    rf"</{_DSML}invoke>\s*(?:</{_DSML}\w*calls>)?",
    f"<{_BAR}DSML",
    rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<text>true|false)">'
    rf"(?P<value>{_until(f'</?{_DSML}')})</{_DSML}parameter>",
    value_parser_by={"group": "text", "parsers": {"false": {"name": "json"}}},
)
_KIMI_K2 = _delimited(
    rf"(?:{_SECTION}\s*)?{_BEGIN}\s*(?P<id>(?:functions\.)?(?P<name>[^<:\s]+)(?::\d+)?)\s*{_ARGUMENTS}",
    rf"{_END}\s*(?:{_SECTION_END})?",
    "<|tool_call",
)
_HARMONY = _delimited(_RECIPIENT + r"(?P<name>[^<\s]+)[^{]*?<\|message\|>", r"<\|call\|>", "to=functions.")

_TAGS = ("<tool_call>", "</tool_call>")
_DEEPSEEK_MARKERS = (*(token % word for token in (_CALLS, _CALL) for word in ("begin", "end")), _SEPARATOR)
# By what a chat template with that form has in its source. The first match counts.
_FORMS = {
    "<arg_key>": Form("<tool_call>", (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"), _GLM),
    "<tool_call>": Form("<tool_call>", _TAGS, _hermes),
    "[TOOL_CALLS]": Form(r"\[TOOL_CALLS\]", ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), _mistral),
    f"{_BAR}DSML": Form(f"<{_BAR}DSML", (f"{_BAR}DSML{_BAR}",), _DEEPSEEK_V4),
    _CALL % "begin": Form(f"<{_BAR}tool\u2581call", _DEEPSEEK_MARKERS, _DEEPSEEK_V3),
    _KIMI[1]: Form(r"<\|tool_call", tuple(_KIMI), _KIMI_K2),
    "<|call|>": Form(_RECIPIENT, ("<|call|>",), _HARMONY),
    '"parameters": ': Form(r"(?:<\|python_tag\|>)?\{", (), _llama, starts_answer=True),
}
JSON_LIST = Form(r"\S", (), lambda text, _: (_from_json(json.loads(text)), ""), starts_answer=True)


def arguments_of(name: str) -> Form:
    return JSON_LIST._replace(read=lambda text, _: ([Call(name, json.loads(text))], ""))


@functools.lru_cache(16)
def form_of(template: ChatTemplate) -> Form:
    """Raises for a form that we do not know, since its calls would pass for text."""
    form = next((form for sign, form in _FORMS.items() if sign in template.source), None)
    if form is None or (template.probe_call is not None and not _reads_back(form, template.probe_call)):
        raise InvalidInputError(
            "This model's chat template has no form of tool call that megaroll knows; leave the tools out, "
            "or on the server set tool_choice to required or to a function."
        )
    return form


def _reads_back(form: Form, conversation: str) -> bool:
    """Whether the call that the template itself wrote is read as it was given."""
    for start in re.finditer(form.start, conversation):
        try:
            if [call[:2] for call in form.read(conversation[start.start() :], _PROBE_SCHEMAS)[0]] == [
                (PROBE, PROBE_ARGUMENTS)
            ]:
                return True
        except ValueError:
            continue
    return False
