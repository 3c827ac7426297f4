"""The parameters of `megaroll generate`: for all prompts by flags, and for one by its row."""

import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli import openai_batch, row_settings
from megaroll.cli.flags import option
from megaroll.cli.prompts import Prompt, with_system_prompt
from megaroll.rows import field_key, parse_json

if TYPE_CHECKING:
    from megaroll.controllers.lora import LoRARequest
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.structures import Structure

logger = logging.getLogger(__name__)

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

    def __init__(
        self,
        params: "SamplingParams",
        structure: "Structure | None",
        lora: Path | None,
        system_prompt: str | None,
        uses_rows: bool,
    ) -> None:
        """A row's sampling parameters, tools, system prompt and template variables count only if it `uses_rows`."""
        self._system_prompt = system_prompt
        self._uses_rows = uses_rows
        self._carried: dict[str, None] = {}
        self._adapters: dict[str, LoRARequest] = {}
        adapter = None if lora is None else self._adapter(str(lora))
        self.shared = dataclasses.replace(params, structured_output=structure, lora=adapter)

    def settings(self) -> dict[str, str | None]:
        """What a resumed run must repeat."""
        structure = self.shared.structured_output
        lora = self.shared.lora
        digest = hashlib.sha256(repr(structure).encode()).hexdigest()
        return {"structured_output": digest if structure else None, "lora": os.fspath(lora.path) if lora else None}

    def checked(self, prompts: Iterable[Prompt], warns: bool) -> Iterator[Prompt]:
        """Each prompt with its settings and system prompt, or with an error if its row has a malformed one."""
        for prompt in prompts:
            try:
                yield prompt if prompt.value is None else self._completed(prompt, prompt.value)
            except InvalidInputError as error:
                yield dataclasses.replace(prompt, value=None, error=str(error))
        if self._carried and warns:
            names = ", ".join(self._carried)
            logger.warning("These fields are only copied to the output: %s. To apply them, pass --row-settings.", names)

    def _completed(self, prompt: Prompt, value: str | list[Any]) -> Prompt:
        from megaroll.controllers.chat.messages import check_variables
        from megaroll.controllers.chat.tool_calls import schemas_of

        own = {}
        if prompt.is_request:
            own = row_settings.of_request(prompt.row)
        elif self._uses_rows:
            own = row_settings.of_row(prompt.row)
        else:
            self._carried |= dict.fromkeys(row_settings.names_in(prompt.row))
        if (system_prompt := own.get("system_prompt", self._system_prompt)) and isinstance(value[0], int):
            raise InvalidInputError("token ids cannot take a system prompt; give the row as text or messages.")
        if not prompt.is_chat and (for_chat := sorted(own.keys() & {"tools", "chat_template_kwargs"})):
            raise InvalidInputError(f"{for_chat[0]} needs a chat; add --chat, or give the row as messages.")
        check_variables(own.get("chat_template_kwargs", {}))
        if "tools" in own:
            schemas_of(own["tools"])
        prompt = dataclasses.replace(prompt, value=with_system_prompt(value, system_prompt), settings=own or None)
        self._without_adapter(prompt), self._path_of(prompt)
        return prompt

    def num_samples(self, prompt: Prompt) -> int:
        return int((prompt.settings or {}).get("n", self.shared.n))

    def of(self, prompt: Prompt) -> "SamplingParams":
        params = self._without_adapter(prompt)
        return dataclasses.replace(params, lora=self._adapter(path)) if (path := self._path_of(prompt)) else params

    def _without_adapter(self, prompt: Prompt) -> "SamplingParams":
        own = {name: value for name, value in (prompt.settings or {}).items() if name in row_settings.SAMPLING}
        if (structure := self._structure_of(prompt)) is not None:
            own["structured_output"] = structure
        return dataclasses.replace(self.shared, **own) if own else self.shared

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
    row = openai_batch.body_of(prompt.row) if prompt.is_request else prompt.row
    cells = row.items() if isinstance(row, dict) else ()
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
