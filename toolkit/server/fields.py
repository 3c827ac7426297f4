"""A request's JSON fields. A field that no route reads is refused by name, since it might have changed the result.

This is not a pydantic model, because `SamplingParams` already validates most values for the Python API, and because
pydantic reports every error: a large, malformed body would cost seconds, where this stops at the first.
"""

from typing import Any

from fastapi import Request

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.params import SamplingParams
from megaroll.server.service import Model, Service
from megaroll.web.bodies import parse_object, read_body, to_json

MAX_LOGPROBS = 128
MAX_STOP_CHARACTERS = 4096  # a stream looks for the start of each stop string after every token
MAX_NAME_CHARACTERS = 1024
_ADAPTER_FIELDS = ("lora", "lora_name", "lora_path", "lora_request", "adapter")
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """A field whose value is null counts as absent."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise InvalidInputError(f"{prefix.rstrip('.')} must be an object, not {values!r:.60}.")
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._nulls = {name for name, value in values.items() if value is None}
        self._known: list[str] = []  # the names to suggest for a typo, which leaves out ignored fields

    @classmethod
    async def of(cls, request: Request) -> "Fields":
        return await read_body(await request.body(), lambda body: cls(parse_object(body)))

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        self._known.append(name)
        value = self._values.pop(name, None)
        if value is not None and kind is not None and not isinstance(value, kind):
            raise InvalidInputError(f"{self._prefix}{name} must be {_KINDS[kind]}, not {value!r:.60}.")
        return default if value is None else value

    def peek(self, name: str) -> Any:
        """The value, which is left for another reader."""
        return self._values.get(name)

    def put(self, name: str, value: Any) -> None:
        if value is not None:
            self._values[name] = value

    def with_values(self, values: dict[str, Any]) -> "Fields":
        """A copy of what is still unread, and these."""
        return Fields(dict.fromkeys(self._nulls) | self._values | values, self._prefix)

    def num_bytes(self) -> int:
        """Of what is still unread, as JSON."""
        return len(to_json(self._values))

    def is_null(self, name: str) -> bool:
        return name in self._nulls

    def need(self, name: str, kind: type | None = None) -> Any:
        if (value := self.take(name, kind)) is None:
            raise InvalidInputError(f"The field {self._prefix}{name} is missing; add it.")
        return value

    def integer(self, name: str, low: int, high: int | None = None, default: int | None = None) -> Any:
        value = self.take(name, default=default)
        return None if value is None else checks.integer(self._prefix + name, value, low, high)

    def name(self, name: str) -> str | None:
        """A short string that the server keeps."""
        value: str | None = self.take(name, str)
        checks.integer(f"The length of {name}", len(value or ""), high=MAX_NAME_CHARACTERS)
        return value

    def cache_salt(self) -> str | None:
        """SGLang's `extra_key` is a second one."""
        salt = self.name("cache_salt")
        extra = self.name("extra_key")
        return repr((salt, extra)) if extra else salt

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, default={}), f"{self._prefix}{name}.")

    def some(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Take the named fields that are present. `renamed` maps our name for a field to this API's name for it."""
        pairs = {name: name for name in names} | renamed
        return {ours: value for ours, theirs in pairs.items() if (value := self.take(theirs)) is not None}

    def ignore(self, *names: str) -> None:
        """Accept and discard fields that cannot change the result."""
        for name in names:
            self._values.pop(name, None)

    def only(self, **off_values: Any) -> None:
        """Accept each field of an unsupported feature only with the given value, which turns the feature off."""
        for name, off in off_values.items():
            if self._values.pop(name, off) != off:
                raise InvalidInputError(f"{self._prefix}{name} is not supported; leave it out.")

    def off(self, *names: str) -> None:
        """Like `only`, for features that false or an empty value turns off."""
        for name in names:
            value = self._values.pop(name, False)
            if value is not False and value not in ("", [], {}):
                raise InvalidInputError(f"{self._prefix}{name} is not supported; leave it out.")

    def done(self) -> None:
        for name in self._values:
            if name in _ADAPTER_FIELDS and "model" in self._known:
                raise InvalidInputError(f"Unknown field {name!r}; give the adapter's name as the model.")
            checks.known_names("field", [self._prefix + name[:100]], [self._prefix + known for known in self._known])


def prompts_of(service: Service, name: str, value: Any) -> list[Any]:
    """A string, token ids, or a list of either. Never chat messages, whose parts could name files."""
    is_many = isinstance(value, list) and bool(value) and isinstance(value[0], str | list)
    prompts = value if is_many else [value]
    if len(prompts) > (most := service.settings.max_queue):
        raise InvalidInputError(f"The request has {len(prompts):,} prompts, but --max-queue is {most:,}.")
    for prompt in prompts:
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and {*map(type, prompt)} <= {int}):
            raise InvalidInputError(f"{name} must be a string, token ids or a list of them, not {prompt!r:.60}.")
    return list(prompts)


def has_filter(params: SamplingParams) -> bool:
    return params.top_k > 0 or params.top_p < 1 or params.min_p > 0


def sampling_params(model: Model, **given: Any) -> SamplingParams:
    """Build SamplingParams, within the limits that keep one client from slowing the steps of all."""
    if isinstance(stop := given.get("stop"), str | list):
        given["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text != ""]
    if isinstance(bias := given.get("logit_bias"), dict) and any(len(key) > 18 for key in bias):
        raise InvalidInputError("A key of logit_bias is no token id; correct it.")
    params = SamplingParams(lora=model.lora, **given)
    checks.integer("The length of all stop strings", sum(map(len, params.stop or ())), high=MAX_STOP_CHARACTERS)
    return params
