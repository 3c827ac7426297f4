"""What passes between the dispatcher, on rank 0's event loop, and the ranks that run the model. All of it pickles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megaroll.base.errors import Failure
from megaroll.controllers.details import DetailOptions
from megaroll.engines.frontend.intake import Params, TokenizerSettings
from megaroll.engines.frontend.outputs import Delta
from megaroll.engines.scheduling.scheduler import Load


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What a client asks for, whichever API it came through."""

    prompts: Sequence[object]  # as the engine's Intake takes them
    params: Params
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    streamed: bool = False
    generates: bool = True  # False only scores the prompts
    cache_salt: str | None = None
    name: str | None = None  # by which it can be aborted
    scores_raw: bool = False  # the prompts' log-probabilities ignore the temperature
    details: DetailOptions | None = None
    num_parts: int = 1  # of the client's request, which share its limits; this is one of them

    @property
    def samples_per_prompt(self) -> int:
        return int(getattr(self.params, "n", 1))

    @property
    def top_logprobs(self) -> int:
        return int(getattr(self.params, "top_logprobs", 0))


class Job(NamedTuple):
    """One replica's share of a request."""

    id: int
    generation: GenerationRequest  # with only the prompts of that share
    prompt_indexes: list[int]


class Abort(NamedTuple):
    id: int


class Command(NamedTuple):
    """For all ranks, which run commands between steps, in the order of their ids."""

    id: int
    name: str
    arguments: dict[str, Any]


class WakeUp(NamedTuple):
    """Asks rank 0 of an EP group to start a round. It is the only rank of the group that blocks on its inbox."""

    rank: int


class Prepared(NamedTuple):
    """A job has been turned into the engine's requests, or has been refused."""

    id: int
    failure: Failure | None


class FinishStats(NamedTuple):
    """What the leader notes when a sample finishes."""

    weight_version: str
    first_token_seconds: float
    decode_seconds: float


class Outputs(NamedTuple):
    """The outcome of one round. A delta's index counts its request's samples, in prompt order and then sample order."""

    load: Load | None  # None for a sample that was held back for its schema check
    deltas: list[tuple[int, Delta, FinishStats | None]]  # each after its job's id; a sample's last one has stats


class State(NamedTuple):
    asleep: bool = False
    ready: bool = True  # awake, and with its weights
    weight_version: str = "0"
    update_is_open: bool = False  # one that comes in buckets
    update_is_complete: bool = False  # all its tensors have come


class Reply(NamedTuple):
    """One rank's answer to a command."""

    id: int
    failure: Failure | None
    state: State
    has_work: bool


ToRank = Job | Abort | Command | WakeUp
FromRank = Prepared | Outputs | Reply | WakeUp
