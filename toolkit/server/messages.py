"""What passes between the core, on rank 0's event loop, and the ranks that run the model. All of it pickles."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megaroll.base.errors import Failure
from megaroll.controllers.request import Request


@dataclass(slots=True, kw_only=True)
class Delta:
    """What is new of one sample. Without streaming there is one, which is all of it."""

    index: int = 0  # among its request's samples, in prompt order and then sample order
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    opening: "Opening | None" = None  # in a sample's first
    ending: "Ending | None" = None  # in its last

    def absorb(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.log_probs += later.log_probs
        self.top_logprobs += later.top_logprobs
        self.ending = later.ending


class Opening(NamedTuple):
    prompt_index: int
    sample_index: int
    tokens: list[int]
    log_probs: list[float]  # from the second token on, if they were asked for
    top_logprobs: list[dict[int, float]]
    num_cached_tokens: int


class Ending(NamedTuple):
    reason: str
    failure: Failure | None
    num_tokens: int
    weight_version: str
    first_token_seconds: float
    decode_seconds: float


class Cursor:
    """How much of a request has been handed over. A modality may bring its own, with a subclass of Delta."""

    def __init__(self) -> None:
        self._tokens = self._characters = 0

    def advance(self, request: Request) -> Delta:
        delta = Delta(
            text=(request.generated_text or "")[self._characters :],
            tokens=request.generated_tokens[self._tokens :],
            log_probs=request.generated_log_probs[self._tokens :],
            top_logprobs=(request.generated_top_logprobs or [])[self._tokens :],
        )
        self._tokens += len(delta.tokens)
        self._characters += len(delta.text)
        return delta


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a client asks for, in no dialect."""

    prompts: list[Any]  # as the engine's Intake takes them
    params: Any
    settings: dict[str, Any] = field(default_factory=dict)  # the tokenizer's
    streamed: bool = False
    generates: bool = True  # False only scores the prompts
    cache_salt: str | None = None
    name: str | None = None  # by which it can be aborted
    cursor: type[Cursor] = Cursor

    @property
    def samples_a_prompt(self) -> int:
        return int(getattr(self.params, "n", 1))


class Job(NamedTuple):
    """One replica's share of an order."""

    id: int
    order: Order  # with that share's prompts alone
    prompt_indexes: list[int]


class Abort(NamedTuple):
    id: int


class Command(NamedTuple):
    """For all ranks, which obey commands in the order of their ids, between steps."""

    id: int
    name: str
    arguments: dict[str, Any]


class Nudge(NamedTuple):
    """Asks the first of the replicas that share experts, which alone waits for work, to start a round."""

    hub: int


class Prepared(NamedTuple):
    """A job has become requests, or failed to."""

    id: int
    failure: Failure | None


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0


class News(NamedTuple):
    load: Load
    deltas: list[tuple[int, Delta]]  # with their jobs' ids


class State(NamedTuple):
    asleep: bool = False
    ready: bool = True  # awake, and with its weights
    weight_version: str = "0"


class Obeyed(NamedTuple):
    id: int
    failure: Failure | None
    state: State
    has_work: bool
