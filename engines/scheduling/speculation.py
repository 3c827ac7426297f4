"""Speculative decoding: which draft tokens fill a step's spare rows. They come from n-gram lookup or an MTP layer.

A draft token is accepted only if the seeded sampler picks that very token, so drafts change the speed and nothing else.
"""

import sys
from abc import ABC, abstractmethod

from megaroll.base.rounding import cdiv
from megaroll.engines.scheduling.sequence import Draft, ScheduledChunk, Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_MATCH_LENGTH = _MATCH_LENGTHS[-1]
_MAX_SOURCES = 16
_LEARNING_RATE = 0.04
# The share of its time that one more row adds to a memory-bound step, with a margin.
_ROW_COST = 0.08
_ROW_COST_WITH_EXPERTS = 0.4  # a row then reads weights of its own
_MAX_MTP_DEPTH = 3
_MIN_MTP_ACCEPTANCE = 0.12  # below it, the MTP layer takes more time than it saves
_MIN_ACCEPTANCE_TO_GO_DEEPER = 0.25

Candidate = tuple[float, int, int]  # the chance that a draft token is accepted, its chunk's index, and the token


class Drafter(ABC):
    def __init__(self, spare_rows: int) -> None:
        self.spare_rows = spare_rows  # a step of up to this many rows costs little more than one of a single row
        self.is_active = True

    @abstractmethod
    def propose(self, chunks: list[ScheduledChunk]) -> list[list[int]]:
        """A draft for each chunk. The step's spare rows go to the likeliest tokens, if those are worth a row."""

    @abstractmethod
    def learn(self, sequence: Sequence) -> None:
        """After a step of the sequence is committed."""

    def depths(self, chunks: list[ScheduledChunk]) -> list[int] | None:
        """How many tokens the MTP layer may draft after each chunk; None if it need not run in this step."""
        return None

    def forget_rates(self) -> None:  # noqa: B027
        """Drop what earlier requests have taught it."""

    def _num_spare(self, chunks: list[ScheduledChunk]) -> int:
        return self.spare_rows - sum(chunk.end - chunk.start for chunk in chunks)


class NgramDrafter(Drafter):
    """Looks for a sequence's last tokens in its own earlier ones, and in the other samples of its prompt."""

    def __init__(self, spare_rows: int) -> None:
        super().__init__(spare_rows)
        self.forget_rates()
        # For each sequence in flight: its length, that of its match, and the tokens that followed the match.
        self._matches: dict[Sequence, tuple[int, int, list[int]]] = {}

    def forget_rates(self) -> None:
        # By match length: how often the token after such a match turned out to be the sampled one.
        self._acceptance_rates = [min(0.9, 0.1 * length) for length in range(_MAX_MATCH_LENGTH + 1)]

    def propose(self, chunks: list[ScheduledChunk]) -> list[list[int]]:
        if (num_spare := self._num_spare(chunks)) <= 0:
            return [[] for _ in chunks]
        min_chance = min(0.5, _ROW_COST * (1 + len(chunks)))
        candidates: list[Candidate] = []
        for index, (sequence, _, end, _) in enumerate(chunks):
            if not _samples_alone(sequence, end):
                continue
            match_length, following = _longest_match(sequence, num_spare)
            self._matches[sequence] = (end, match_length, following)
            chance = 1.0
            for offset, token in enumerate(following[: _room(sequence)]):
                chance *= self._acceptance_rates[min(match_length + offset, _MAX_MATCH_LENGTH)]
                if chance > min_chance:
                    candidates.append((chance, index, token))
        return _likeliest(candidates, num_spare, len(chunks))

    def learn(self, sequence: Sequence) -> None:
        """Compare the last match with the sampled tokens. Matches that were not drafted count too, so rates recover."""
        start, match_length, following = self._matches.pop(sequence, (0, 0, []))
        sampled = sequence.tokens[start : start + len(following)]
        for offset, (predicted, token) in enumerate(zip(following, sampled, strict=False)):
            index = min(match_length + offset, _MAX_MATCH_LENGTH)
            self._acceptance_rates[index] += _LEARNING_RATE * ((predicted == token) - self._acceptance_rates[index])
            if predicted != token:
                break


class MtpDrafter(Drafter):
    """Feeds what the MTP layer drafted in a sequence's last step.

    The layer needs the keys of all earlier tokens, so it cannot pause: it gives up on a sequence whose drafts miss.
    With `in_lockstep`, other replicas share its experts, and it runs exactly once in every step.
    """

    def __init__(self, spare_rows: int, has_experts: bool = False, in_lockstep: bool = False) -> None:
        super().__init__(spare_rows)
        self._row_cost = _ROW_COST_WITH_EXPERTS if has_experts else _ROW_COST
        self._in_lockstep = in_lockstep
        self._in_flight: dict[Sequence, Draft] = {}

    def propose(self, chunks: list[ScheduledChunk]) -> list[list[int]]:
        min_chance = min(0.5, self._row_cost * len(chunks))
        candidates: list[Candidate] = []
        for index, (sequence, _, end, _) in enumerate(chunks):
            if (draft := sequence.draft) is None or not _samples_alone(sequence, end):
                continue
            sequence.draft = None
            # The layer does not wait for a logits processor, which may have changed the token.
            if (draft.length, draft.last_token) != (end, sequence.tokens[-1]):
                continue
            self._in_flight[sequence] = draft
            for token, chance in zip(draft.tokens[: _room(sequence)], draft.chances, strict=False):
                if chance > min_chance:
                    candidates.append((chance, index, token))
        return _likeliest(candidates, max(0, self._num_spare(chunks)), len(chunks))

    def learn(self, sequence: Sequence) -> None:
        if (draft := self._in_flight.pop(sequence, None)) is not None:
            sequence.num_drafts += 1
            sequence.num_draft_hits += sequence.tokens[draft.length : draft.length + 1] == draft.tokens[:1]

    def depths(self, chunks: list[ScheduledChunk]) -> list[int] | None:
        depths = [_depth_that_pays(chunk.sequence) for chunk in chunks]
        self.is_active = any(depths)
        if not (self.is_active or self._in_lockstep):
            return None
        if not 0 < len(chunks) < self.spare_rows:
            return [0] * len(chunks)
        most = 1 if self._in_lockstep else cdiv(self.spare_rows, len(chunks)) - 1
        return [
            min(depth, most, max(1, _room(sequence) - len(draft) - 1)) if _samples_alone(sequence, end) else 0
            for depth, (sequence, _, end, draft) in zip(depths, chunks, strict=True)
        ]


def _depth_that_pays(sequence: Sequence) -> int:
    """By its acceptance so far, which counts as if it had begun with three hits in six."""
    acceptance = (sequence.num_draft_hits + 3) / (sequence.num_drafts + 6)
    if not sequence.generates or acceptance < _MIN_MTP_ACCEPTANCE:
        return 0
    return _MAX_MTP_DEPTH if acceptance > _MIN_ACCEPTANCE_TO_GO_DEEPER else 1


def _samples_alone(sequence: Sequence, end: int) -> bool:
    return sequence.generates and not sequence.forks and end == len(sequence.tokens)


def _room(sequence: Sequence) -> int:
    """For draft tokens, beside the one token that a step gives anyway."""
    request = sequence.request
    return request.decoding.max_tokens - len(request.generated_tokens) - 1


def _likeliest(candidates: list[Candidate], count: int, num_chunks: int) -> list[list[int]]:
    """A chunk's candidates come in order, and their chances never rise."""
    drafts: list[list[int]] = [[] for _ in range(num_chunks)]
    for _, index, token in sorted(candidates, key=lambda candidate: -candidate[0])[:count]:
        drafts[index].append(token)
    return drafts


def _longest_match(sequence: Sequence, count: int) -> tuple[int, list[int]]:
    """The length of the longest earlier occurrence of the sequence's suffix, and the `count` tokens after it."""
    ours = _token_string(sequence)
    best_length = 0
    following: list[int] = []
    for source in [sequence, *(other for other in sequence.samples[:_MAX_SOURCES] if other is not sequence)]:
        text = _token_string(source)
        for length in _MATCH_LENGTHS:
            if length <= best_length:
                continue
            if length > len(ours) or (at := text.rfind(ours[-length:], 0, len(text) - 1)) < 0:
                break
            best_length = length
            following = source.tokens[at + length : at + length + count]
            if source is sequence:  # a match that reaches the sequence's own end is a loop, so it is repeated
                following = (following * count)[:count]
    return best_length, following


def _token_string(sequence: Sequence) -> str:
    """Its tokens as characters, so that `str.rfind` does the searching."""
    if new := sequence.tokens[len(sequence.token_string) :]:
        sequence.token_string += "".join([chr(token % sys.maxunicode) for token in new])
    return sequence.token_string
