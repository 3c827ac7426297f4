"""What a server's client may ask of a position's logits, beyond its token and the likeliest ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megaroll.base.errors import Failure, FailureKind

MAX_KEPT_TOKENS = 1 << 25  # a loose filter keeps most of the vocabulary at every position
TOO_MANY_KEPT = Failure(
    FailureKind.INVALID_INPUT,
    f"The kept sets would hold over {MAX_KEPT_TOKENS:,} tokens; lower top_p or top_k, or ask for fewer samples.",
)


class Wanted(NamedTuple):
    """Of one position."""

    kept_set: bool = False
    rank: bool = False
    tokens: Sequence[int] = ()


class Detail(NamedTuple):
    """Of one position. What was not wanted is None."""

    kept_set: np.ndarray | None = None  # the ids that the token was sampled from, after top-k, top-p and min-p
    rank: int | None = None  # of the scored token; the likeliest has 1
    log_probs: np.ndarray | None = None  # of the wanted tokens


@dataclass(frozen=True, kw_only=True)
class DetailOptions:
    kept_sets: bool = False  # of the generated tokens
    prompt_ranks: bool = False
    prompt_start: int = 0  # no details are wanted of earlier positions
    tokens: Sequence[int] = ()  # to score at every position
    tokens_by_position: Sequence[Sequence[int]] = ()  # or others at each position of the prompt

    def of_prompt(self, position: int) -> Wanted | None:
        tokens = self.tokens_at(position)
        is_wanted = position >= self.prompt_start and (self.prompt_ranks or tokens)
        return Wanted(rank=self.prompt_ranks, tokens=tokens) if is_wanted else None

    def of_generated(self) -> Wanted | None:
        return Wanted(kept_set=self.kept_sets, tokens=self.tokens) if self.kept_sets or self.tokens else None

    def tokens_at(self, position: int) -> Sequence[int]:
        return self.tokens_by_position[position] if position < len(self.tokens_by_position) else self.tokens


@dataclass
class Allowance:
    """Shared by the samples of a client's request."""

    num_kept_tokens: int = MAX_KEPT_TOKENS


@dataclass
class Details:
    """Of one sample."""

    options: DetailOptions
    allowance: Allowance
    prompt: dict[int, Detail]  # by position; the samples of a prompt share it, since only one of them scores the prompt
    generated: list[Detail] = field(default_factory=list)

    def append(self, detail: Detail) -> bool:
        """Returns whether there was room for it."""
        self.generated.append(detail)
        self.allowance.num_kept_tokens -= 0 if detail.kept_set is None else len(detail.kept_set)
        return self.allowance.num_kept_tokens >= 0
