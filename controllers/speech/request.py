"""A request for speech, and its result."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megaroll.controllers.request import Request
from megaroll.controllers.speech.params import SpeechParams
from megaroll.models.speech.codec import SAMPLE_RATE


class Voice(NamedTuple):
    """A reference's frames [time, codebook], and the position in the prompt of the first."""

    start: int
    frames: np.ndarray


@dataclass(kw_only=True, repr=False)
class SpeechRequest(Request):
    """`generated_tokens` has each frame's semantic token, and then the end token if it was sampled."""

    sampling_params: SpeechParams  # type: ignore[assignment]
    frames: list[list[int]] = field(default_factory=list)  # [time, codebook]
    frame_log_probs: list[list[float]] = field(default_factory=list)
    audio: np.ndarray | None = field(default=None, compare=False)
    sample_rate: int = SAMPLE_RATE
    voice: Voice | None = field(default=None, compare=False)

    PER_TOKEN = (*Request.PER_TOKEN, "frames", "frame_log_probs")

    def __repr__(self) -> str:
        ending = f"finish_reason={self.finish_reason!r}, error={self.error!r}"
        return f"SpeechRequest(prompt_index={self.prompt_index}, {len(self.frames)} frames, {ending})"

    def serialize(self) -> dict[str, Any]:
        audio = None if self.audio is None else self.audio.tolist()
        return super().serialize() | {"audio": audio, "sample_rate": self.sample_rate}

    def frames_at(self, start: int, end: int) -> list[tuple[int, Any]]:
        """Each audio position in [start, end), with its frame."""
        runs: list[tuple[int, Any]] = [*([self.voice] if self.voice else []), (len(self.prompt_tokens), self.frames)]
        return [
            (position, frames[position - first])
            for first, frames in runs
            for position in range(max(start, first), min(end, first + len(frames)))
        ]
