"""A chat's tools, and the structure that forces a call."""

from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.chat import tool_calls
from megaroll.controllers.chat.replies import ReplyParser
from megaroll.controllers.structures import JsonSchema
from megaroll.controllers.text import TextGenerationController
from megaroll.server.fields import Fields

MAX_TOOLS = 256


class Tools:
    def __init__(self, fields: Fields) -> None:
        self.definitions = fields.take("tools", list) or None
        checks.integer("The number of tools", len(self.definitions or ()), high=MAX_TOOLS)
        functions = [Fields(tool, "tools.").inner("function") for tool in self.definitions or ()]
        empty = {"type": "object", "properties": {}, "additionalProperties": False}
        self._schemas = {each.need("name", str): each.take("parameters", dict) or empty for each in functions}
        self._strict = all(each.take("strict", bool) for each in functions)
        self._many = fields.take("parallel_tool_calls", bool, True)
        self._forced: dict[str, Any] | None = None
        self._form = self._choose(fields.take("tool_choice", default="auto"))

    def parser(
        self, controller: TextGenerationController, sampling: dict[str, Any], separates: bool
    ) -> ReplyParser | None:
        """None if replies are only content. `sampling` gets what the parser needs."""
        if not (self._schemas or separates):
            return None
        if self._forced is not None:
            if sampling["structured_output"] is not None:
                raise InvalidInputError("tool_choice forces a call, so the answer can have no other structure.")
            sampling["structured_output"] = JsonSchema(self._forced, self._strict)
        parser = controller.reply_parser(self._schemas, forced=self._form, many_calls=self._many, separates=separates)
        if parser.needs_special_tokens:
            sampling["skip_special_tokens"] = False
        return parser

    def _choose(self, choice: Any) -> tool_calls.Form | None:
        """The form of a forced call."""
        if isinstance(choice, dict):
            name = Fields(choice, "tool_choice.").inner("function").need("name", str)
            if name not in self._schemas:
                raise InvalidInputError(f"tool_choice names {name!r:.60}, which is not among the tools; add it.")
            self._forced = {"type": "object"} | self._schemas[name]
            return tool_calls.arguments_of(name)
        checks.one_of("tool_choice", choice, ("auto", "none", "required"))
        if choice == "required":
            if not self._schemas:
                raise InvalidInputError("tool_choice is required, but there are no tools; add some.")
            self._forced = self._list_of_calls()
            return tool_calls.JSON_LIST
        if choice == "none":
            self._schemas = {}
        return None

    def _list_of_calls(self) -> dict[str, Any]:
        definitions = {}
        calls = []
        for number, (name, schema) in enumerate(self._schemas.items()):
            place = f"#/$defs/{number}"
            definitions[str(number)] = {"type": "object"} | _moved(schema, place)
            properties = {"name": {"const": name}, "arguments": {"$ref": place}}
            calls.append(
                {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
            )
        most = {} if self._many else {"maxItems": 1}
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _moved(value: Any, place: str) -> Any:
    """A schema whose references to its own parts hold once it stands at `place` in another."""
    if isinstance(value, list):
        return [_moved(item, place) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, place) for key, item in value.items() if key not in ("$id", "$schema")}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved
