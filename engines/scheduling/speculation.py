"""Guessing a sequence's next tokens from its own text and from the other samples of its prompt.

A guess is kept only if the seeded sampler draws that very token, so guessing changes the speed and nothing else.
"""

import sys

from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_MAX_SOURCES = 16
_LEARNING_RATE = 0.04
# What one more row adds to a step that is bound by memory, as a share of it, with a margin.
_ROW_COST = 0.08


class Drafter:
    def __init__(self, spare_rows: int) -> None:
        self._spare_rows = spare_rows  # a step of up to this many rows costs little more than one of a single row
        # How often the token after a match of each length was the right guess.
        self._hit_rates = [min(0.9, 0.1 * length) for length in range(_MATCH_LENGTHS[-1] + 1)]
        self._guesses: dict[Sequence, tuple[int, int, list[int]]] = {}

    def propose(self, chunks: list[ScheduledChunk]) -> list[list[int]]:
        """A draft for each piece: the likeliest guesses, as far as the step has rows to spare and they pay."""
        spare = self._spare_rows - sum(chunk.end - chunk.start for chunk in chunks)
        drafts: list[list[int]] = [[] for _ in chunks]
        offers: list[tuple[float, int, int]] = []
        for index, (sequence, _, end, _) in enumerate(chunks if spare > 0 else ()):
            if not sequence.generates or sequence.forks or end < len(sequence.tokens):
                continue
            request = sequence.request
            length, guess = _longest_match(sequence, spare)
            self._guesses[sequence] = (end, length, guess)
            chance = 1.0
            for offset, token in enumerate(guess[: request.decoding.max_tokens - len(request.generated_tokens) - 1]):
                chance *= self._hit_rates[min(length + offset, _MATCH_LENGTHS[-1])]
                if chance > min(0.5, _ROW_COST * (1 + len(chunks))):
                    offers.append((-chance, index, token))
        for _, index, token in sorted(offers, key=lambda offer: offer[0])[: max(spare, 0)]:
            drafts[index].append(token)
        return drafts

    def learn(self, sequence: Sequence) -> None:
        """Compare the last guess with what came. Unused guesses count too, so drafting can start again."""
        start, length, guess = self._guesses.pop(sequence, (0, 0, []))
        for offset, (guessed, token) in enumerate(
            zip(guess, sequence.tokens[start : start + len(guess)], strict=False)
        ):
            index = min(length + offset, _MATCH_LENGTHS[-1])
            self._hit_rates[index] += _LEARNING_RATE * ((guessed == token) - self._hit_rates[index])
            if guessed != token:
                break


def _longest_match(sequence: Sequence, count: int) -> tuple[int, list[int]]:
    """The length of the longest earlier occurrence of the sequence's ending, and the `count` tokens after it."""
    ours, best, guess = _spell(sequence), 0, list[int]()
    for source in [sequence, *(other for other in sequence.samples[:_MAX_SOURCES] if other is not sequence)]:
        text = _spell(source)
        for length in _MATCH_LENGTHS:
            if length <= best:
                continue
            if length > len(ours) or (at := text.rfind(ours[-length:], 0, len(text) - 1)) < 0:
                break
            best, guess = length, source.tokens[at + length : at + length + count]
            if source is sequence:  # a match that runs into the present is a loop
                guess = (guess * count)[:count]
    return best, guess


def _spell(sequence: Sequence) -> str:
    """Its tokens as characters, so that `str.rfind` does the searching."""
    if new := sequence.tokens[len(sequence.spelling) :]:
        sequence.spelling += "".join([chr(token % sys.maxunicode) for token in new])
    return sequence.spelling
