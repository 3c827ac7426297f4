"""Validation of users' values, with messages in one style."""

import difflib
import numbers
from collections.abc import Callable, Collection, Iterable

from megaroll.base.errors import InvalidInputError, UnsupportedError


def integer(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    """Return `value` as an int, if it is a whole number within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidInputError(f"{name} must be an integer, not {value!r:.60}.")
    _check_bounds(name, int(value), low, high)
    return int(value)


def number(name: str, value: object, low: float | None = None, high: float | None = None) -> float:
    """Return `value` as a float, if it is finite and within the inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidInputError(f"{name} must be a number, not {value!r:.60}.")
    # This also refuses NaN, and an integer that no float holds.
    if not abs(value) < 1e300:  # type: ignore[operator]
        raise InvalidInputError(f"{name} must be finite, not {value!r:.60}.")
    _check_bounds(name, float(value), low, high)
    return float(value)


def positive(name: str, value: object, high: float | None = None) -> float:
    """Like `number`, for a value that must lie above zero."""
    result = number(name, value, high=high)
    if result <= 0:
        raise InvalidInputError(f"{name} must be above 0, not {result}.")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInputError(f"{name} must be True or False, not {value!r:.60}.")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}.")


def known_names(
    kind: str, given: Iterable[str], known: Collection[str], hint_for: Callable[[str], str | None] = lambda _: None
) -> None:
    """Refuse the first name that is not in `known`. If there is no `hint_for` it, suggest the nearest."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}."
            raise InvalidInputError(f"Unknown {kind} {name!r}; {hint_for(str(name)) or hint}")


def format_version(what: object, version: object, newest: int) -> None:
    """Refuse what a later release wrote. A value that is no version is damage, which the caller reports."""
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r:.60} is no format version")
    if version > newest:
        raise UnsupportedError(
            f"{what} has format version {version}, and this megaroll reads up to {newest}; upgrade megaroll."
        )


def _check_bounds(name: str, value: float, low: float | None, high: float | None) -> None:
    if low is not None and value < low:
        raise InvalidInputError(f"{name} must be at least {low}, not {value}.")
    if high is not None and value > high:
        raise InvalidInputError(f"{name} must be at most {high}, not {value}.")
