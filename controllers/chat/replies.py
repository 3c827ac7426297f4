"""A model's reply as reasoning, content and tool calls. It is read the same way whole or piece by piece."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from megaroll.controllers.chat import tool_calls
from megaroll.controllers.chat.reasoning import HARMONY, Markers, Phase, markers_of, phase_after
from megaroll.controllers.chat.tool_calls import Call, Form, Schemas
from megaroll.controllers.tokenizer import Tokenizer

_SPACE = r"\s{0,8}"  # bounded, or a stream of spaces would be searched again and again
_HARMONY_TOKENS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>")
_VERBATIM = {"repeats": True, "content_args": {"strip": False}}


class Piece(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: Sequence[Call] = ()  # they come whole, in a reply's last piece


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: Sequence[Call]
    is_cut_short: bool  # whether it ends within its reasoning


class ReplyParser:
    """For all samples of a request. Unless it `separates`, the reasoning stays in the content, with its markers."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        schemas: Schemas,
        *,
        forced: Form | None = None,
        many_calls: bool = True,
        separates: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.schemas = schemas
        self.form = forced or (tool_calls.form_of(tokenizer.template()) if schemas else None)
        self.markers = markers_of(tokenizer.template().source)
        self.many_calls = many_calls
        self.separates = separates or self.markers is HARMONY  # whose markers are no text to show
        self.may_reason = separates or forced is None  # or else a grammar has forced the calls from the start
        needed = {*(self.form.markers if self.form else ())}
        needed |= {*(_HARMONY_TOKENS if self.markers is HARMONY else self.markers)} if self.may_reason else set()
        special = {*tokenizer.special_tokens.values()} - {""}
        # If a marker is a special token, all of them must stay in the text, and the reader hides the others.
        self.needs_special_tokens = bool(special & needed)
        self.hidden = _any_of(special - needed)
        self.special_markers = _any_of(special & needed)

    def reader(self, prompt: Sequence[int]) -> "ReplyReader":
        phase = phase_after(self.tokenizer, self.markers, prompt) if self.may_reason else Phase.ANSWER
        return ReplyReader(self, phase)

    def parse(self, prompt: Sequence[int], generated: Sequence[int], stops: Sequence[str] = ()) -> Reply:
        text = self.tokenizer.decode(list(generated), False)
        if stops:  # the tokens still have the stop string that ended them
            known = len(self.tokenizer.decode(list(generated[:-1]), False))
            starts = (text.find(stop, max(0, known - len(stop) + 1)) for stop in stops)
            text = text[: min((start for start in starts if start >= 0), default=None)]
        return self.reader(prompt).read(self.hidden.sub("", text))


class ReplyReader:
    """For one sample. Text is passed on until a call begins. The rest is held, and is text if it has no valid call."""

    def __init__(self, parser: ReplyParser, phase: Phase) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser = parser
        fields = _reasoning_fields(parser.markers, phase, parser.separates)
        if (form := parser.form) is not None:
            place = r"(?!\A)" * (phase is Phase.REASONING)
            place += rf"(?<=\A|{re.escape(parser.markers.end)}{_SPACE})" * form.starts_answer
            if form.starts_answer and fields.pop("answer", None):  # gpt-oss's forced calls fill its final channel
                place = tool_calls.HARMONY_TURN + re.escape(parser.markers.end)
            fields["calls"] = {"open_pattern": rf"{place}(?={_SPACE}{form.start})", **_VERBATIM}
        fields["content"] = _VERBATIM
        self._regions = ResponseParser({"start_anchor": parser.markers.start, "fields": fields}, prefix="")
        self._held: list[str] = []
        self._in_reasoning = phase is Phase.REASONING

    def read(self, text: str) -> Reply:
        piece = self.feed(text, is_last=True)
        return Reply(*piece, is_cut_short=self._in_reasoning and self._parser.markers.end not in text)

    def feed(self, text: str, is_last: bool = False) -> Piece:
        if self._parser.needs_special_tokens:
            text = self._parser.hidden.sub("", text)
        events = self._regions.feed(text)
        return self._with_calls(self._piece(events + self._regions.finalize()[1])) if is_last else self._piece(events)

    def _with_calls(self, last: Piece) -> Piece:
        parser = self._parser
        text, calls = "".join(self._held), []
        if text and parser.form is not None:
            try:
                found, rest = parser.form.read(text.strip(), parser.schemas)
                calls = list(map(self._checked, found))
                text = rest if calls else text
            except (ValueError, RecursionError):
                calls = []
        return Piece(last.reasoning, last.content + text, calls if parser.many_calls else calls[:1])

    def _piece(self, events: list[dict[str, Any]]) -> Piece:
        reasoning = content = ""
        for event in events:
            field, text = event["field"], event.get("text", "")
            if event["type"] == "region_open" and field == "reasoning":
                self._in_reasoning = True
            elif field == "calls":
                self._in_reasoning = False
                self._held.append(text)
            elif field == "reasoning" and self._parser.separates:
                reasoning += text
            else:
                content += text
        return Piece(reasoning, self._parser.special_markers.sub("", content))

    def _checked(self, call: Call) -> Call:
        if not isinstance(call.name, str) or call.name not in self._parser.schemas:
            raise ValueError
        if not isinstance(call.arguments, dict):
            raise ValueError
        json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()  # it may escape half a surrogate pair
        return call


def as_message(reply: Reply, salt: object) -> dict[str, Any]:
    """The assistant's message for the chat's history. `salt` makes its calls' ids differ from other turns'."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [as_tool_call(call, (salt, index)) for index, call in enumerate(reply.calls)]
    return message


def as_tool_call(call: Call, salt: object) -> dict[str, Any]:
    id = call.id or xxhash.xxh3_64_hexdigest(repr((salt, call)).encode())[:9]  # the length that Mistral's requires
    return {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reasoning_fields(markers: Markers, phase: Phase, separates: bool) -> dict[str, Any]:
    """Fields of a response template. Reasoning can only start a reply, so a marker in the answer is text."""
    start, end = re.escape(markers.start), re.escape(markers.end)
    if phase is Phase.ANSWER:
        return {}
    if markers is HARMONY:
        opening = tool_calls.HARMONY_TURN + start + r"|\A" * (phase is Phase.REASONING)
        answer = tool_calls.HARMONY_TURN + r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>"
        return {
            "reasoning": {"open_pattern": opening, "close": "<|end|>", **_VERBATIM},
            "answer": {"open_pattern": answer, "close": "<|end|>", **_VERBATIM},
        }
    optional = "?" * (phase is Phase.REASONING)
    if separates:
        opening, closing = rf"\A(?:{_SPACE}{start}){optional}\n?", rf"\n?{end}{_SPACE}"
    else:
        opening, closing = rf"\A(?=(?:{_SPACE}{start}){optional})", rf"(?<={end})"
    return {"reasoning": {"open_pattern": opening, "close_pattern": closing, **_VERBATIM}}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")
