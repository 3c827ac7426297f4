"""The settings that a row of input has for itself: sampling parameters, tools, a system prompt, template variables."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.cli import openai_batch
from megaroll.cli.flags import SamplingFlags
from megaroll.rows import field_key, parse_json

SAMPLING = tuple(field.name.removeprefix("no_") for field in dataclasses.fields(SamplingFlags))
_NAMES = (*SAMPLING, "sampling_params", "tools", "system_prompt", "chat_template_kwargs")
_ALIASES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens", "system": "system_prompt"}
_BY_KEY = {field_key(name): _ALIASES.get(name, name) for name in (*_NAMES, *_ALIASES)}
_TEXTS = ("system_prompt", "logprobs_mode")


def names_in(row: Any) -> list[str]:
    """The row's fields that could be settings, as it spells them."""
    cells = row.items() if isinstance(row, dict) else ()
    return [name for name, value in cells if field_key(name) in _BY_KEY and value not in (None, "", [], {})]


def of_row(row: Any) -> dict[str, Any]:
    """By our names. Those in `sampling_params` stand beside the others."""
    found = {}
    for spelled in names_in(row):
        name, value = _BY_KEY[field_key(spelled)], row[spelled]
        found[name] = _cell(name, value) if isinstance(value, str) and name not in _TEXTS else value
    found = {name: value for name, value in found.items() if value is not None}  # NaN is a table's empty cell
    for name, kind in (("sampling_params", dict), ("chat_template_kwargs", dict), ("tools", list), (_TEXTS[0], str)):
        if not isinstance(found.get(name, kind()), kind):
            shape = {dict: "a JSON object", list: "a JSON list", str: "text"}[kind]
            raise InvalidInputError(f"{name} must be {shape}, not {found[name]!r:.60}.")
    nested = {_ALIASES.get(name, name): each for name, each in found.pop("sampling_params", {}).items()}
    checks.known_names("sampling parameter", nested, SAMPLING)
    found |= {name: value for name, value in nested.items() if value is not None}
    # Tables turn 16 into 16.0 if the column has an empty cell.
    return {name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in found.items()}


def of_request(row: Mapping[str, Any]) -> dict[str, Any]:
    """Every field of a batch file's request counts, so an unknown one is refused."""
    body = openai_batch.body_of(row)
    checks.known_names("field", body, (*_NAMES, *_ALIASES, "prompt", "messages", "structured_output"))
    return of_row(body)


def _cell(name: str, text: str) -> Any:
    """A CSV file has only text."""
    parsed = parse_json(name, text.lower() if text.strip().lower() in ("true", "false") else text)
    return text if parsed.error or (name == "stop" and not isinstance(parsed.value, list)) else parsed.value
