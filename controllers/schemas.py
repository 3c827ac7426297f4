"""A JSON Schema as a grammar for sampling, and as a check of the finished text.

The check also runs in strict mode, since a grammar sees only the spelling: to it, "a" and "\\u0061" are different keys.
"""

import copy
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema
import regex
from llguidance import LLMatcher

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import grammars

_PATTERN_SECONDS = 1.0  # the timeout of a regex match, which may backtrack
_CHECK_SECONDS = 10.0  # of CPU time for a whole text, since references that fan out can take exponential time
_NEWEST = jsonschema.Draft202012Validator
_DRAFTS = {
    "draft-04": jsonschema.Draft4Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-07": jsonschema.Draft7Validator,
    "2019-09": jsonschema.Draft201909Validator,
}

_deadline: ContextVar[float] = ContextVar("deadline")  # of this thread's check


class Translation(NamedTuple):
    grammar: str
    validator: Any
    has_untimed_patterns: bool  # jsonschema's unevaluatedProperties matches those of patternProperties itself

    def fault(self, text: str) -> str | None:
        _deadline.set(time.thread_time() + _CHECK_SECONDS)
        try:
            validator = self.validator
            if self.has_untimed_patterns:
                validator = _rebuilt(validator, _with_keys_for_patterns(validator.schema, text))
            error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text)))
        except Exception as failure:
            return f"The output cannot be checked against the schema ({failure!r:.120}); simplify the schema."
        if error is None:
            return None
        return (
            f"The output breaks the schema's {error.validator or 'false'} at {error.json_path:.80} "
            f"({grammars.brief(error.message)}); sample again."
        )


def as_text(schema: Any) -> str:
    """Key order is kept, since properties are written in it."""
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            schema = json.loads(grammars.checked_text("The JSON schema", schema).removeprefix("\ufeff"))
        if schema is not True and not isinstance(schema, Mapping):
            raise InvalidInputError(f"A JSON schema is a dict, its text or a pydantic class, not {schema!r:.60}.")
        text = json.dumps({} if schema is True else dict(schema), ensure_ascii=False, allow_nan=False)
    except InvalidInputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"The schema is not JSON ({grammars.brief(str(error))}); correct it.") from None
    return grammars.checked_text("The JSON schema", text)


@functools.lru_cache(grammars.CACHE_SIZE)
def translate(text: str, strict: bool) -> Translation:
    try:
        validator = _validator(json.loads(text), strict)
        keywords = {keyword for part, _ in _parts(validator.schema) for keyword in part}
        has_untimed_patterns = keywords >= {"unevaluatedProperties", "patternProperties"}
        return Translation(_grammar(json.loads(text), strict), validator, has_untimed_patterns)
    except RecursionError:
        raise InvalidInputError("The JSON schema is nested too deeply; flatten it with $ref.") from None


def _validator(schema: dict[str, Any], strict: bool) -> Any:
    draft = _draft(schema)
    if error := jsonschema.exceptions.best_match(draft(draft.META_SCHEMA).iter_errors(schema)):
        raise InvalidInputError(
            f"The JSON schema is invalid at {error.json_path:.80} ({grammars.brief(error.message)}); correct it."
        )
    for part, resolver in _parts(schema):
        for keyword in ("$ref", "$dynamicRef"):
            try:
                resolver.lookup(part.get(keyword, "#"))
            except (referencing.exceptions.Unresolvable, ValueError, AttributeError):
                raise InvalidInputError(
                    f"The JSON schema's {keyword} {part[keyword]!r:.200} is not within it, and nothing is fetched; "
                    "put its target under $defs."
                ) from None
        try:
            regex.compile(part.get("pattern", ""))
        except regex.error as error:
            raise InvalidInputError(f"The schema's pattern {part['pattern']!r:.80} is invalid ({error}).") from None
    for part, _ in list(_parts(schema)):
        part.pop("$schema", None)  # it would switch back to jsonschema's own validator, which has no timeouts
    keywords = draft.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    return jsonschema.validators.extend(draft, {name: _timed(keyword) for name, keyword in keywords.items()})(
        schema,
        registry=referencing.Registry(),  # unlike the default one, it retrieves nothing
        format_checker=None if strict else _NEWEST.FORMAT_CHECKER,
    )


def _rebuilt(validator: Any, schema: dict[str, Any]) -> Any:
    """Unlike with `evolve`, references then lead into `schema`."""
    return type(validator)(schema, registry=referencing.Registry(), format_checker=validator.format_checker)


def _with_keys_for_patterns(schema: dict[str, Any], text: str) -> dict[str, Any]:
    """A schema with the same verdict on `text`, which lists the keys that its patternProperties match there."""
    keys: dict[str, Any] = {}
    json.loads(text, object_pairs_hook=keys.update)
    schema = copy.deepcopy(schema)
    for part, _ in list(_parts(schema)):
        for pattern, inner in part.pop("patternProperties", {}).items():
            matched = [key for key in keys if _matches(pattern, key)]
            part["properties"] = {key: {} for key in matched} | part.get("properties", {})
            part.setdefault("allOf", []).append({"properties": dict.fromkeys(matched, inner)})
    return schema


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def check(*arguments: Any) -> Any:
        _check_deadline()
        return keyword(*arguments)

    return check


def _check_deadline() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError(f"the check timed out after {_CHECK_SECONDS:g} s")


def _matches(pattern: str, text: str) -> bool:
    """jsonschema's own keywords use `re`, which has no timeout and holds the GIL while it backtracks."""
    _check_deadline()
    return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, schemas: dict[str, Any], value: Any, _: Any
) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, dict):
        for pattern, key in itertools.product(schemas, value):
            if _matches(pattern, key):
                yield from validator.descend(value[key], schemas[pattern], path=key, schema_path=pattern)


def _additional_properties(
    validator: Any, allowed: Any, value: Any, schema: dict[str, Any]
) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, dict):
        patterns = schema.get("patternProperties", ())
        unmatched = {key: item for key, item in value.items() if not any(_matches(each, key) for each in patterns)}
        named = {"properties": schema.get("properties", {})}
        yield from _NEWEST.VALIDATORS["additionalProperties"](validator, allowed, unmatched, named)


def _grammar(schema: dict[str, Any], strict: bool) -> str:
    schema.pop("x-guidance", None)  # it could switch enforcement off
    schema["$schema"] = _draft(schema).META_SCHEMA["$schema"]
    edits: list[Callable[[dict[str, Any]], None]] = [_drop_idle_keywords]
    errors = []
    for edit in edits if strict else [*edits, _drop_hard_patterns, _drop_combinations]:
        for part, _ in list(_parts(schema)):
            edit(part)
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_options(strict))
            errors.append(grammars.compile_error(grammar))
        except ValueError as error:
            errors.append(grammars.brief(str(error)))
        if errors[-1] is None:
            return grammar
        # llguidance reports every error as plain text, with no kind. A test pins this wording.
        if errors[-1].startswith("Unsatisfiable"):
            raise InvalidInputError(f"No JSON fits the schema ({errors[-1]}); correct it.")
    cause = str(errors[0]).replace(". Enable 'coerce_one_of' option to approximate oneOf with anyOf", "")
    cause = cause.replace("regex parse error", "pattern").replace("min/maxProperties", "minProperties, maxProperties")
    remedy = "leave that out, or pass strict=False to check it on the finished text" if strict else "simplify it"
    raise InvalidInputError(f"The JSON schema cannot be enforced while sampling ({cause}); {remedy}.")


def _options(strict: bool) -> Any:
    # With no free whitespace a model cannot pad forever, and the text between two values is forced.
    return {
        "whitespace_flexible": False,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": not strict,
        "coerce_one_of": not strict,
    }


def _drop_idle_keywords(part: dict[str, Any]) -> None:
    for keyword, idle in (("uniqueItems", False), ("minProperties", 0), ("propertyNames", {"type": "string"})):
        if part.get(keyword) == idle:
            del part[keyword]


def _drop_hard_patterns(part: dict[str, Any]) -> None:
    """Remove the patterns that llguidance cannot compile, such as those with a lookahead."""

    def is_hard(pattern: str) -> bool:
        return bool(grammars.compile_error(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})))

    if "pattern" in part and is_hard(part["pattern"]):
        del part["pattern"]
    if any(map(is_hard, part.get("patternProperties", ()))):
        del part["patternProperties"]
        part.pop("additionalProperties", None)


def _drop_combinations(part: dict[str, Any]) -> None:
    for keyword in ("allOf", "anyOf", "oneOf", "multipleOf"):
        part.pop(keyword, None)
    if len(part) > 1 and part.keys() & {"type", "properties", "required"}:
        part.pop("$ref", None)


def _draft(schema: dict[str, Any]) -> Any:
    """The schema's draft, found by its number alone, since people spell the `$schema` URL in many ways."""
    return next((draft for name, draft in _DRAFTS.items() if name in str(schema.get("$schema"))), _NEWEST)


def _parts(schema: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
    """The schema and all schemas within it, each with the resolver of its references."""
    draft = _draft(schema)
    root = referencing.jsonschema.specification_with(draft.ID_OF(draft.META_SCHEMA)).create_resource(schema)
    stack = [(root, referencing.Registry().resolver_with_root(root))]
    while stack:
        resource, resolver = stack.pop()
        yield resource.contents, resolver
        inner = [part for part in resource.subresources() if isinstance(part.contents, dict)]
        stack += [(part, resolver.in_subresource(part)) for part in inner]
