"""The kinds of structured output. Each is validated on construction, before any model sees it."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import grammars, schemas

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_LEADING_FLAGS = re.compile(r"(?:\(\?[a-zA-Z]+\))*")
# Matches an escape or a character class (group 1, kept), or the whitespace and comments of a verbose pattern.
_VERBOSE_PART = re.compile(r"(\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?)|[ \t-\r]+|#[^\n]*", re.DOTALL)


class Structure:
    """Equal structures share their compiled grammar."""

    def __init__(self, grammar: str, *arguments: object) -> None:
        self.grammar = grammar
        self._arguments = arguments

    def fault(self, text: str) -> str | None:
        """Why a text that the grammar accepts is still invalid, or None if it is valid."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and (type(self), self._arguments) == (type(other), other._arguments)

    def __hash__(self) -> int:
        return hash(self._arguments)


class JsonSchema(Structure):
    """JSON that fits a schema: a dict, its text or a pydantic class.

    A keyword that cannot be enforced while sampling is refused, unless `strict` is False. It is then checked on the
    finished text, and a sample that breaks it ends with an error.
    """

    def __init__(self, schema: Any, strict: bool = True) -> None:
        self._text = schemas.as_text(schema)
        self._strict = checks.flag("strict", strict)
        super().__init__(schemas.translate(self._text, strict).grammar, self._text, strict)

    def fault(self, text: str) -> str | None:
        return schemas.translate(self._text, self._strict).fault(text)


class JsonObject(JsonSchema):
    """Any JSON object."""

    def __init__(self) -> None:
        super().__init__({"type": "object"})
        self._arguments = ()


class Regex(Structure):
    r"""Text that matches a pattern from start to end. `\d` means 0 to 9."""

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        if isinstance(pattern, re.Pattern):
            flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
            pattern = (f"(?{flags})" if flags else "") + grammars.checked_text("The pattern", pattern.pattern)
        super().__init__(_from_regex(grammars.checked_text("The pattern", pattern)), pattern)


class Choice(Structure):
    """Exactly one of some strings."""

    def __init__(self, options: Iterable[str]) -> None:
        if isinstance(options, str | bytes | Mapping) or not isinstance(options, Iterable):
            raise InvalidInputError(f"Choice takes a list of strings, not {options!r:.60}.")
        texts = tuple(sorted({grammars.checked_text("A choice", option) for option in options}))
        if not texts:
            raise InvalidInputError("The choice list is empty; give Choice at least one option.")
        grammars.checked_text("The choice list", "|".join(texts))
        super().__init__(_from_choices(texts), texts)


class Grammar(Structure):
    """Text that a context-free grammar derives: Lark from its `start` rule, or GBNF from `root`."""

    def __init__(self, text: str) -> None:
        super().__init__(_from_grammar(grammars.checked_text("The grammar", text)), text)


def from_fields(fields: Any) -> Structure:
    """From JSON such as `{"regex": "a+"}` or `{"json_schema": {...}, "strict": false}`."""
    kinds: dict[str, Any] = {"json_schema": JsonSchema, "regex": Regex, "choice": Choice, "grammar": Grammar}
    names = [*kinds, "json_object"]
    if not isinstance(fields, Mapping):
        raise InvalidInputError(f"structured_output must be an object with one of {', '.join(names)}.")
    checks.known_names("kind of structured output", fields, [*names, "strict"])
    given = [name for name in names if fields.get(name) is not None and fields[name] is not False]
    if len(given) != 1:
        raise InvalidInputError(f"structured_output takes exactly one of {', '.join(names)}.")
    if given == ["json_schema"]:
        return JsonSchema(fields["json_schema"], fields.get("strict", True))
    return JsonObject() if given == ["json_object"] else kinds[given[0]](fields[given[0]])


@functools.lru_cache(grammars.CACHE_SIZE)
def _from_regex(pattern: str) -> str:
    # Rust has no `a` flag, and a verbose pattern's line ends would be escaped, and so stop being ignored.
    body = _LEADING_FLAGS.sub("", pattern, count=1)
    flags = set(pattern[: len(pattern) - len(body)]) - set("(?)")
    if "x" in flags:
        body = _VERBOSE_PART.sub(r"\1", body)
    if others := "".join(sorted(flags - {"a", "x"})):
        body = f"(?{others}){body}"
    body = llguidance.regex_to_lark(body, "dws" if "a" in flags else "d")
    return _checked(f"start: /{body}/" if body else 'start: ""', f"The pattern {pattern!r:.80}")


@functools.lru_cache(grammars.CACHE_SIZE)
def _from_choices(texts: tuple[str, ...]) -> str:
    # One terminal for all, since the parser limits how many alternatives a rule has.
    literals = " | ".join(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in texts)
    return _checked(f"start: CHOICE\nCHOICE: {literals}", "The choice list")


@functools.lru_cache(grammars.CACHE_SIZE)
def _from_grammar(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise InvalidInputError("The grammar is empty; give it a start rule (Lark) or a root rule (GBNF).")
    if not _GBNF_RULE.search(text):
        return _checked(text, "The Lark grammar")
    try:
        lark = gbnf_to_lark(text)
    except Exception as error:  # its parser raises plain Exceptions too
        raise InvalidInputError(f"The GBNF grammar is invalid ({grammars.brief(str(error))}); correct it.") from None
    return _checked(lark, "The GBNF grammar")


def _checked(lark: str, what: str) -> str:
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    if compile_error := grammars.compile_error(grammar):
        raise InvalidInputError(f"{what} is invalid ({compile_error}); correct it.")
    return grammar
