"""Our exceptions, and the failures of single requests. Each message names the cause and the fix, on one line."""

from enum import Enum, auto
from typing import NamedTuple


class MegarollError(Exception):
    """The base of every error that megaroll raises on purpose."""


class InvalidInputError(MegarollError, ValueError):
    """An option, parameter, prompt or input file that cannot be used as given."""


class CheckpointError(MegarollError):
    """A model that is missing, damaged or incomplete."""


class UnsupportedError(MegarollError):
    """An architecture setting or a feature that megaroll does not implement."""


class LayoutError(MegarollError):
    """A parallel layout that fits neither the model nor the number of ranks."""


class RankError(MegarollError):
    """Another rank failed, went away or made a different call."""


class FailureKind(Enum):
    """Why a request failed. Code branches on this, and never on the text of a message."""

    INVALID_INPUT = auto()  # the prompt, its parameters or its adapter cannot be used as given
    UNSUPPORTED = auto()  # it needs a feature or an extra that this installation lacks
    ADAPTER_LOAD = auto()  # the adapter was accepted, but its files could not be read again
    NOT_FINITE = auto()  # the logits hold NaN or infinity
    NO_TOKEN_ALLOWED = auto()  # the parameters rule out every token
    STRUCTURE = auto()  # the finished text does not fit the structured output
    LOGITS_PROCESSOR = auto()  # the user's logits processor raised
    TOKENIZER = auto()  # the generated tokens cannot be decoded
    NO_AUDIO = auto()  # a speech model ended before its first frame
    CODEC = auto()  # a speech model's codec raised
    INTERNAL = auto()  # a step or the server raised, such as for a lack of memory; the request is not at fault


class Failure(NamedTuple):
    """An error that ends one request and leaves the others running."""

    kind: FailureKind
    message: str


def one_line(error: BaseException) -> str:
    """Another library's error, short enough to quote within one of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}".rstrip(":. ")
