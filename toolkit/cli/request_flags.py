"""Structured output and adapters for `megaroll generate`: for all prompts by flags, and for one by its row."""

import dataclasses
import functools
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli.flags import option
from megaroll.cli.prompts import Prompt
from megaroll.rows import field_key, parse_json

if TYPE_CHECKING:
    from megaroll.controllers.lora import LoRARequest
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.structures import Structure

_MAX_FILE_BYTES = 8 << 20
_shape = functools.partial(option, "Structured output")


@dataclass(frozen=True, kw_only=True)
class RequestFlags:
    json_schema: Annotated[str | None, _shape("Generate JSON that matches this schema.", metavar="FILE|JSON")] = None
    no_strict: Annotated[
        bool, _shape("Allow schema keywords that decoding cannot enforce; validate them afterwards.", "--no-strict")
    ] = False
    json_object: Annotated[bool, _shape("Generate any JSON object.", "--json-object")] = False
    regex: Annotated[str | None, _shape("Generate text that matches this regex.", metavar="PATTERN")] = None
    choice: Annotated[list[str] | None, _shape("Generate one of these. Repeatable.", metavar="TEXT")] = None
    grammar: Annotated[str | None, _shape("Generate text in this Lark or GBNF grammar.", metavar="FILE|TEXT")] = None
    lora: Annotated[Path | None, option("Adapters", "The folder of a LoRA adapter.", metavar="DIR")] = None

    def __post_init__(self) -> None:
        given = (self.json_schema, self.json_object or None, self.regex, self.choice or None, self.grammar)
        if sum(value is not None for value in given) > 1:
            raise InvalidInputError("Choose one of --json-schema, --json-object, --regex, --choice and --grammar.")
        if self.no_strict and self.json_schema is None:
            raise InvalidInputError("--no-strict goes with --json-schema; give a schema, or leave it out.")
        if self.lora is not None and not self.lora.expanduser().is_dir():
            raise InvalidInputError(f"--lora {self.lora} is not a folder; give the one that the adapter was saved to.")

    def structure(self) -> "Structure | None":
        from megaroll.controllers import structures

        if self.json_schema is not None:
            is_text = self.json_schema.lstrip().startswith("{")
            return structures.JsonSchema(self.json_schema if is_text else _read(self.json_schema), not self.no_strict)
        if self.grammar is not None:
            is_text = ":" in self.grammar and not os.path.exists(self.grammar)
            return structures.Grammar(self.grammar if is_text else _read(self.grammar))
        if self.regex is not None:
            return structures.Regex(self.regex)
        return structures.Choice(self.choice) if self.choice else structures.JsonObject() if self.json_object else None


class RowParams:
    """The parameters of each prompt. Adapters get their ids in the order in which they are first named."""

    def __init__(self, params: "SamplingParams", structure: "Structure | None", lora: Path | None) -> None:
        self._adapters: dict[str, LoRARequest] = {}
        adapter = None if lora is None else self._adapter(str(lora))
        self.shared = dataclasses.replace(params, structured_output=structure, lora=adapter)

    def settings(self) -> dict[str, str | None]:
        """What a resumed run must repeat."""
        structure = self.shared.structured_output
        lora = self.shared.lora
        digest = hashlib.sha256(repr(structure).encode()).hexdigest()
        return {"structured_output": digest if structure else None, "lora": os.fspath(lora.path) if lora else None}

    def checked(self, prompt: Prompt) -> Prompt:
        """The prompt, with an error if its row asks for something malformed."""
        try:
            if prompt.error is None:
                self._structure_of(prompt), self._path_of(prompt)
        except InvalidInputError as error:
            return dataclasses.replace(prompt, value=None, error=str(error))
        return prompt

    def of(self, prompt: Prompt) -> "SamplingParams":
        structure = self._structure_of(prompt)
        path = self._path_of(prompt)
        shared = self.shared
        if structure is None and path is None:
            return shared
        lora = self._adapter(path) if path else shared.lora
        return dataclasses.replace(shared, structured_output=structure or shared.structured_output, lora=lora)

    def _structure_of(self, prompt: Prompt) -> "Structure | None":
        from megaroll.controllers.structures import from_fields

        if (value := _field(prompt, "structured_output")) is None:
            return None
        return from_fields(parse_json("structured_output", value).value if isinstance(value, str) else value)

    def _path_of(self, prompt: Prompt) -> str | None:
        if (path := _field(prompt, "lora")) is not None and (not isinstance(path, str) or "\0" in path):
            raise InvalidInputError(f"lora must be the folder of an adapter, not {path!r:.60}.")
        return path and path.strip()

    def _adapter(self, path: str) -> "LoRARequest":
        from megaroll.controllers.lora import LoRARequest

        folder = os.path.abspath(os.path.expanduser(path))
        return self._adapters.setdefault(folder, LoRARequest(path, len(self._adapters) + 1, folder))


def _field(prompt: Prompt, name: str) -> Any:
    cells = prompt.row.items() if isinstance(prompt.row, dict) else ()
    return next((value for key, value in cells if field_key(key) == field_key(name) and value not in (None, "")), None)


def _read(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InvalidInputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MB; give a smaller schema or grammar.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path:.200} ({error.strerror}); give a file, or the text.") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text; save it as such.") from None
