"""Speculative decoding by n-gram lookup, in a sequence's own tokens and in the other samples of its prompt.

A draft token is accepted only if the seeded sampler picks that very token, so drafts change the speed and nothing else.
"""

import sys

from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_MATCH_LENGTH = _MATCH_LENGTHS[-1]
_MAX_SOURCES = 16
_LEARNING_RATE = 0.04
# The share of its time that one more row adds to a memory-bound step, with a margin.
_ROW_COST = 0.08


class Drafter:
    def __init__(self, spare_rows: int) -> None:
        self.spare_rows = spare_rows  # a step of up to this many rows costs little more than one of a single row
        self.forget_rates()
        # For each sequence in flight: its length, that of its match, and the tokens that followed the match.
        self._matches: dict[Sequence, tuple[int, int, list[int]]] = {}

    def forget_rates(self) -> None:
        # By match length: how often the token after such a match turned out to be the sampled one.
        self._acceptance_rates = [min(0.9, 0.1 * length) for length in range(_MAX_MATCH_LENGTH + 1)]

    def propose(self, chunks: list[ScheduledChunk]) -> list[list[int]]:
        """A draft for each chunk. The step's spare rows go to the likeliest tokens, if those are worth a row."""
        drafts: list[list[int]] = [[] for _ in chunks]
        num_spare = self.spare_rows - sum(chunk.end - chunk.start for chunk in chunks)
        if num_spare <= 0:
            return drafts
        min_chance = min(0.5, _ROW_COST * (1 + len(chunks)))
        candidates: list[tuple[float, int, int]] = []
        for index, (sequence, _, end, _) in enumerate(chunks):
            if not sequence.generates or sequence.forks or end < len(sequence.tokens):
                continue
            request = sequence.request
            match_length, following = _longest_match(sequence, num_spare)
            self._matches[sequence] = (end, match_length, following)
            room = request.decoding.max_tokens - len(request.generated_tokens) - 1
            chance = 1.0
            for offset, token in enumerate(following[:room]):
                chance *= self._acceptance_rates[min(match_length + offset, _MAX_MATCH_LENGTH)]
                if chance > min_chance:
                    candidates.append((-chance, index, token))
        for _, index, token in sorted(candidates, key=lambda candidate: candidate[0])[:num_spare]:
            drafts[index].append(token)
        return drafts

    def learn(self, sequence: Sequence) -> None:
        """Compare the last match with the sampled tokens. Matches that were not drafted count too, so rates recover."""
        start, match_length, following = self._matches.pop(sequence, (0, 0, []))
        sampled = sequence.tokens[start : start + len(following)]
        for offset, (predicted, token) in enumerate(zip(following, sampled, strict=False)):
            index = min(match_length + offset, _MAX_MATCH_LENGTH)
            self._acceptance_rates[index] += _LEARNING_RATE * ((predicted == token) - self._acceptance_rates[index])
            if predicted != token:
                break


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
