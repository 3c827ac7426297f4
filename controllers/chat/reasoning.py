"""Where a model's reasoning starts and ends: its markers, and how far a sample has got."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from megaroll.controllers.tokenizer import Tokenizer

_HEADER_CHARACTERS = 16  # between a turn's special token and its reasoning, as in "assistant\n"
_LAST_TOKENS = 16  # hold a marker and the space after it


class Markers(NamedTuple):
    start: str
    end: str
    closing: str  # what ends reasoning that has used up its budget


THINK = Markers("<think>", "</think>", "</think>")
MISTRAL = Markers("[THINK]", "[/THINK]", "[/THINK]")
_FINAL = "<|channel|>final<|message|>"
HARMONY = Markers("<|channel|>analysis<|message|>", _FINAL, f"<|end|><|start|>assistant{_FINAL}")  # gpt-oss


class Phase(enum.Enum):
    UNDECIDED = enum.auto()  # the model may yet start to reason
    REASONING = enum.auto()
    ANSWER = enum.auto()


def markers_of(chat_template: str) -> Markers:
    return next((each for each in (HARMONY, MISTRAL) if each.start in chat_template), THINK)


def phase_after(tokenizer: Tokenizer, markers: Markers, prompt: Sequence[int]) -> Phase:
    """Templates open or close the reasoning for the model. A marker that a user's text only mentions does neither."""
    added = tokenizer.added_tokens
    own = markers.start + markers.closing * (markers is not HARMONY) + markers.end
    headers = (at for at in reversed(range(len(prompt))) if prompt[at] in added and added[prompt[at]] not in own)
    header = next(headers, None)
    tokens = prompt[-_LAST_TOKENS:] if header is None else prompt[header + 1 :]
    text = tokenizer.decode([token for token in tokens if token >= 0], False).rstrip()
    if text.endswith(markers.end):
        return Phase.ANSWER
    before, start, rest = text.partition(markers.start)
    if start and header is not None and len(before) <= _HEADER_CHARACTERS:  # the model goes on with a turn
        return Phase.ANSWER if markers.end in rest else Phase.REASONING
    return Phase.REASONING if text.endswith(markers.start) else Phase.UNDECIDED


class Position(NamedTuple):
    phase: Phase
    recent: str = ""  # the end of the phase's text, in which a marker may have begun
    num_reasoning_tokens: int = 0


class ReasoningTracker:
    """Follows one sample. A marker may be one token or several."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.markers = markers_of(tokenizer.template().source)
        self.position = Position(phase_after(tokenizer, self.markers, prompt))
        self._num_followed = 0

    def has_answer(self, generated: Sequence[int]) -> bool:
        """Whether more than space follows the reasoning, so that a stop string may end the sample."""
        for token in generated[self._num_followed :]:
            self.position = self.after(self.position, token)
        self._num_followed = len(generated)
        return self.position.phase is Phase.ANSWER and bool(self.position.recent)

    def after(self, position: Position, token: int) -> Position:
        phase, recent, count = position
        if phase is Phase.ANSWER and recent:
            return position
        start, end, closing = self.markers
        text = recent + _spelling(self.tokenizer, token)
        if phase is Phase.REASONING:
            if end in text:
                return Position(Phase.ANSWER, text.partition(end)[2].strip(), count)
            return Position(phase, text[-len(closing) :], count + 1)
        text = text.lstrip()
        if phase is Phase.UNDECIDED and text.startswith(start):
            return Position(Phase.REASONING)
        is_open = phase is Phase.UNDECIDED and start.startswith(text)
        return Position(phase if is_open else Phase.ANSWER, text, count)


@functools.lru_cache(1 << 16)
def _spelling(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.decode([token], False)
