"""Rows of input to prompts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli import image_fields, openai_batch
from megaroll.rows import Row, cell, checked_row, field_key, iter_rows, parse_json, requiring_usable

FIELDS = ("prompt", "messages", "prompt_tokens")
_SHAREGPT = "conversations"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_TOKEN_ID = re.compile(r"(\d{1,18})(\.0+)?")


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str
    row: Any  # Echoed in the output.
    value: str | list[Any] | None  # Text, token ids or chat messages; None with an error.
    error: str | None = None
    images: tuple[str, ...] = ()  # Beside those within its messages.
    settings: Mapping[str, Any] | None = None  # Its row's own, where they apply.

    @property
    def is_chat(self) -> bool:
        return _is_list_of(dict, self.value)

    @property
    def is_request(self) -> bool:
        """Whether it is a line of an OpenAI batch file."""
        return openai_batch.is_request(self.row) and cell(self.row, *FIELDS) is None


def from_file(path: Path, *, chat: bool, field: str | None = None, encoding: str | None = None) -> Iterator[Prompt]:
    fields = (field,) if field else FIELDS
    rows = iter_rows(path, fields if field else (*fields, _SHAREGPT, "body"), encoding)
    prompts = (_prompt(row, fields, chat, path.parent) for row in rows)
    return requiring_usable(prompts, path, "prompts")


def from_flags(texts: list[str], token_lists: list[str], *, chat: bool) -> list[Prompt]:
    rows = [{"prompt": text} for text in texts] + [{"prompt_tokens": ids} for ids in token_lists]
    return [_prompt(checked_row(f"prompt {number}", row), FIELDS, chat, Path()) for number, row in enumerate(rows, 1)]


def with_system_prompt(prompt: str | list[Any], system_prompt: str | None) -> str | list[Any]:
    """A chat keeps its own system message, and token ids stay as they are."""
    if system_prompt and isinstance(prompt, str):
        return f"{system_prompt}\n\n{prompt}"
    if system_prompt and isinstance(prompt[0], dict) and prompt[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": system_prompt}, *prompt]
    return prompt


def _prompt(row: Row, fields: tuple[str, ...], chat: bool, folder: Path) -> Prompt:
    if row.error:
        return Prompt(row.place, row.value, None, row.error)
    record = row.value if isinstance(row.value, dict) else {fields[0]: row.value}
    try:
        value = image_fields.located(_value(record, fields), folder)
        images = image_fields.of_row(record, folder)
    except InvalidInputError as error:
        return Prompt(row.place, record, None, str(error))
    if chat and isinstance(value, str):
        value = [{"role": "user", "content": value}]
    return Prompt(row.place, record, value, images=images)


def _value(record: dict[str, Any], fields: tuple[str, ...]) -> str | list[Any]:
    wanted = set(map(field_key, fields))
    present = [name for name in record if field_key(name) in wanted]
    filled = [name for name in present if record[name] not in (None, "", [])]
    if not present and (inner := _within(record, fields)):
        return _value(inner, tuple(inner))
    if not present:
        raise InvalidInputError(f"the row has no {' or '.join(fields)}; add one, or name another with --prompt-field.")
    if not filled:
        raise InvalidInputError("the prompt is empty; give it at least one token.")
    if len(filled) > 1:
        raise InvalidInputError(f"the row has both {filled[0]} and {filled[1]}; choose one with --prompt-field.")

    name = filled[0]
    value = record[filled[0]]
    if field_key(name) == "prompttokens":
        if isinstance(value, str):  # A CSV cell or a flag: "1,2,3", "1 2 3" or "[1, 2, 3]".
            value = value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
        if isinstance(value, list):  # Tables turn 17 into 17.0 or "17".
            value = [int(match[1]) if (match := _TOKEN_ID.fullmatch(str(item))) else item for item in value]
        if not _is_list_of(int, value):
            raise InvalidInputError(f"{name} must be a list of token ids, not {record[name]!r:.60}.")
    elif field_key(name) == "messages":
        value = parse_json(name, value).value if isinstance(value, str) else value
        if not _is_list_of(dict, value):
            raise InvalidInputError(f"{name} must be a JSON list of chat messages, not {record[name]!r:.60}.")
    elif not (isinstance(value, str) or _is_list_of(int, value) or _is_list_of(dict, value)):
        raise InvalidInputError(f"{name} must be text, token ids or chat messages, not {value!r:.60}.")
    is_sharegpt = _is_list_of(dict, value) and all(turn.keys() >= {"from", "value"} for turn in value)
    return _from_sharegpt(value) if is_sharegpt else value


def _within(record: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """The fields that hold the prompt of a row that has none at its top."""
    if fields != FIELDS:
        return {} if (value := cell(record, *fields)) is None else {fields[0]: value}
    if openai_batch.is_request(record):
        return {name: value for name, value in record["body"].items() if name in FIELDS}
    return {} if (turns := cell(record, _SHAREGPT)) is None else {"messages": turns}


def _from_sharegpt(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Such rows end with the answer that they teach, in whose place the model gives its own."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        role = _ROLES.get(speaker := str(turn["from"]).strip().lower(), speaker)
        if role == "function_call":
            called = parse_json(role, turn["value"]).value if isinstance(turn["value"], str) else turn["value"]
            calls = [{"function": each} for each in (called if isinstance(called, list) else [called])]
            messages.append({"role": "assistant", "tool_calls": calls})
        elif role in ("system", "user", "assistant", "tool"):
            messages.append({"role": role, "content": turn["value"]})
        else:
            raise InvalidInputError(f"a turn is from {turn['from']!r:.60}; name system, human, gpt or observation.")
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InvalidInputError("the conversation has only the model's turns; add a question.")
    return messages


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
