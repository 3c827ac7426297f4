"""The forms that prompts come in: a string, token ids or chat messages, alone or in a list."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
EMPTY = "The prompt is empty; give it at least one token."


def as_list(prompts: Any, name: str = "prompts") -> list[Any]:
    """A bare string, one list of token ids or one conversation counts as one prompt."""
    prompts = plain(prompts)
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes | set) or not isinstance(prompts, Iterable):
        raise InvalidInputError(f"{name} must be a string or a list, not a {type(prompts).__name__}.")
    items = [plain(item) for item in prompts]
    # A list of prompts may begin with a bad one, such as a table's NaN for an empty cell.
    is_bare = items and isinstance(items[0], numbers.Number | Mapping)
    return [items] if is_bare and not any(isinstance(item, str | list | tuple) for item in items) else items


def plain(value: Any) -> Any:
    """Tensors and arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def token_ids(ids: Any, vocab_size: int) -> list[int]:
    if not isinstance(ids, list | tuple | range):
        raise InvalidInputError(f"A prompt is a string, token ids or chat messages, not {ids!r:.60}.")
    if {*map(type, ids)} - {int}:
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise InvalidInputError(f"Token ids must be integers, but one is {token!r:.60}.")
        ids = [int(token) for token in ids]
    check_in_vocabulary(ids, vocab_size, "Token id")
    return list(ids)


def check_in_vocabulary(ids: Iterable[int], vocab_size: int, what: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise InvalidInputError(f"{what} {token} is outside the vocabulary; use ids from 0 to {vocab_size - 1}.")
