"""A request as the scheduler sees it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from megaroll.controllers.request import Request

NO_DRAFT: list[int] = []  # never changed; a list for each sequence and step would keep the garbage collector busy


class Draft(NamedTuple):
    """What an MTP layer expects after a sequence of `length` tokens that ends in `last_token`."""

    length: int
    last_token: int
    tokens: list[int]
    chances: list[float]  # of each token together with those before it


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    notify: Callable[[], None]  # called when the request has new output for its caller
    tokens: list[int]  # all the tokens that are fed to the model
    to_score: range = range(0)  # the positions whose logits are still needed to score the next token
    generates: bool = True

    num_computed: int = 0  # tokens whose KV is in `blocks`, or will be once the steps in flight have run
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full blocks
    num_published: int = 0
    writable_until: int = 0  # its next positions before this one lie in a block that it alone holds
    rank: tuple[int, int] = (0, 0)  # the waiting queue's, while it runs
    was_admitted: bool = False
    in_flight: bool = False
    abort_after_step: bool = False

    # For layers with a sliding window: a second block table, whose first `num_passed` blocks have been given back.
    window_blocks: list[int] = field(default_factory=list)
    num_passed: int = 0
    # For recurrent layers: the slot with the state after `num_computed` tokens, and others by their number of tokens.
    state_slot: int | None = None
    other_states: dict[int, int] = field(default_factory=dict)  # for its forks if it scores, else for its draft tokens
    latest_snapshots: dict[bool, bytes] = field(default_factory=dict)  # their keys, by whether the edge is a sparse one
    # For both: the numbers of blocks after which it left an earlier prompt, and after which its own prompt ends.
    likely_hits: tuple[int, ...] = ()

    # While it runs it has a sequence slot, under which a GPU keeps its state from step to step.
    slot: int = -1
    num_sent_blocks: int = 0  # this many first `blocks` are in that slot's block table
    num_counted: int | None = None  # generated tokens that the slot's penalties know; None before its first edit
    sampling_record: bytes = b""  # its sampling metadata, once it decodes with nothing else to send

    # Forks wait, without blocks, until their parent has computed the tokens that they share with it.
    # They are the other samples of a prompt, or the members of a shared-prefix group, which form a tree.
    forks: list["Sequence"] = field(default_factory=list)
    parent: "Sequence | None" = None
    num_shared: int = 0  # this many first tokens are also the parent's

    # For speculative decoding.
    samples: list["Sequence"] = field(default_factory=list)  # all those of its prompt
    token_string: str = ""  # one character for each token
    draft: Draft | None = None  # from its last step
    num_drafts: int = 0
    num_draft_hits: int = 0  # those whose first token was sampled

    @classmethod
    def of(cls, request: Request, notify: Callable[[], None]) -> "Sequence":
        prompt = request.prompt_tokens
        continuation = request.decoding.continuation
        first = 0 if request.sampling_params.prompt_logprobs else len(prompt) - 1
        if request.sampling_params.routed_experts:  # routing is recorded only for rows with logits
            first = min(first, len(request.routed_experts or ()))
        if continuation is None:  # a resumed request has tokens already
            return cls(request, notify, prompt + request.generated_tokens, range(first, len(prompt) - 1))
        tokens = (prompt + continuation)[:-1]
        return cls(request, notify, tokens, range(first, len(tokens)), generates=False)

    def copy_prompt_results(self, parent: "Sequence") -> None:
        """Take what the prefill of another sample of the same prompt has found, so that it is not computed again."""
        for name in ("prompt_log_probs", "prompt_top_logprobs", "routed_experts"):
            if (values := getattr(parent.request, name)) is not None:
                setattr(self.request, name, list(values))
        self.request.num_cached_tokens = parent.request.num_cached_tokens
        self.to_score = range(0)
        self.was_admitted = True

    @property
    def finished(self) -> bool:
        return self.request.finish_reason is not None

    @property
    def num_slots(self) -> int:
        """The sequence slots of the batch that it and its forks will take."""
        return 1 + (len(self.forks) if self.generates else sum(fork.num_slots for fork in self.forks))

    @property
    def first_logits(self) -> int:
        """The first position that must run, even if its KV is cached, because its logits are needed."""
        return min((positions.start for _, positions in self.scored()), default=len(self.tokens) - 1)

    def scored(self, start: int = 0, end: int | None = None) -> Iterator[tuple["Sequence", range]]:
        """The sequences that still need logits from positions in [start, end), with those positions. Forks go first."""
        end = len(self.tokens) if end is None else end
        for fork in () if self.generates else self.forks:
            yield from fork.scored(start, min(end, fork.num_shared))
        if positions := range(max(start, self.to_score.start), min(end, self.to_score.stop)):
            yield self, positions


class ScheduledChunk(NamedTuple):
    """The tokens [start, end) of a sequence in one step, and the draft tokens that are fed after them."""

    sequence: Sequence
    start: int
    end: int
    draft: list[int]
