"""Rows of input to prompts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli import image_fields
from megaroll.rows import Row, checked_row, field_key, iter_rows, parse_json, requiring_usable

FIELDS = ("prompt", "messages", "prompt_tokens")
_TOKEN_ID = re.compile(r"(\d{1,18})(\.0+)?")


@dataclass(frozen=True, slots=True)
class Prompt:
    place: str
    row: Any  # Echoed in the output.
    value: str | list[Any] | None  # Text, token ids or chat messages; None with an error.
    error: str | None = None
    images: tuple[str, ...] = ()  # Beside those within its messages.

    @property
    def is_chat(self) -> bool:
        return _is_list_of(dict, self.value)


def from_file(path: Path, *, chat: bool, field: str | None = None, encoding: str | None = None) -> Iterator[Prompt]:
    fields = (field,) if field else FIELDS
    prompts = (_prompt(row, fields, chat, path.parent) for row in iter_rows(path, fields, encoding))
    return requiring_usable(prompts, path, "prompts")


def from_flags(texts: list[str], token_lists: list[str], *, chat: bool) -> list[Prompt]:
    rows = [{"prompt": text} for text in texts] + [{"prompt_tokens": ids} for ids in token_lists]
    return [_prompt(checked_row(f"prompt {number}", row), FIELDS, chat, Path()) for number, row in enumerate(rows, 1)]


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
    return value


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
