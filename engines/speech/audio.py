"""Turns frames into audio, in the caller's thread and outside the scheduler's lock, so other calls keep stepping."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.frontend.outputs import Delta
from megaroll.engines.frontend.streaming import Chunk, as_chunk
from megaroll.models.speech.codec import Codec

logger = logging.getLogger(__name__)

REASONS_WITH_AUDIO = ("stop", "length")
# A stream starts with single frames. The codec is quicker on several, so chunks grow with the audio already sent.
_MAX_CHUNK_FRAMES = 8
_FRAMES_SENT_PER_FRAME_HELD = 4


@dataclass(frozen=True, kw_only=True)
class SpeechChunk(Chunk):
    """Also has the new frames, and their samples."""

    frames: list[list[int]]
    frame_log_probs: list[list[float]]
    audio: np.ndarray
    sample_rate: int


@dataclass
class CodecState:
    """The codec's progress on one request."""

    request: SpeechRequest
    aborted: bool = False
    failure: Failure | None = None
    unsent: Delta | None = None  # a stream's frames that are held back for a longer chunk
    num_sent_tokens: int = 0
    layer_states: dict[object, Any] = field(default_factory=dict)  # what the codec carries from frame to frame
    segments: list[np.ndarray] = field(default_factory=list)  # the audio so far

    @property
    def stopped(self) -> bool:
        return self.aborted or self.request.finish_reason == "abort"

    def decode(self, codec: Codec, frames: list[list[int]]) -> np.ndarray:
        """The samples of the next frames. It returns early if the request is aborted, or the codec fails."""
        start = len(self.segments)
        segments = codec.decode(np.array(frames), self.layer_states)
        try:
            while not self.stopped and (segment := next(segments, None)) is not None:
                self.segments.append(segment)
        except Exception as error:
            logger.warning("Prompt %d failed in the codec: %r", self.request.prompt_index, error)
            self.failure = Failure(FailureKind.CODEC, f"The codec failed with {error!r}.")
        return joined(self.segments[start:])

    def next_chunk(self, codec: Codec, delta: Delta) -> SpeechChunk | None:
        """Take a stream's next delta, and return a chunk if enough frames have gathered."""
        if self.unsent is not None:
            self.unsent.merge(delta)
            delta = self.unsent
        num_wanted = min(self.num_sent_tokens // _FRAMES_SENT_PER_FRAME_HELD, _MAX_CHUNK_FRAMES)
        if delta.finish is None and len(delta.tokens) < num_wanted:
            self.unsent = delta
            return None
        self.unsent = None
        self.num_sent_tokens += len(delta.tokens)

        request = self.request
        fields = vars(as_chunk(request, delta))
        audio = self.decode(codec, [] if fields["error"] else delta.frames)
        if self.stopped:
            return None
        if self.failure is not None:
            failed = copy.copy(request)  # a step that another thread runs may still hold the request itself
            failed.close("error", self.failure)
            fields |= {"finish_reason": "error", "error": failed.error, "result": failed}
        elif fields["finish_reason"] in REASONS_WITH_AUDIO:
            request.audio = joined(self.segments)
        fields |= {"frames": delta.frames, "frame_log_probs": delta.frame_log_probs}
        return SpeechChunk(**fields, audio=audio, sample_rate=request.sample_rate)


class CodecStates:
    """The states of all open calls, by request id, so that an abort reaches the codec."""

    def __init__(self) -> None:
        self._open: dict[int, CodecState] = {}

    @contextlib.contextmanager
    def open(self, requests: Iterable[SpeechRequest]) -> Iterator[dict[int, CodecState]]:
        states = {request.request_id: CodecState(request) for request in requests}
        self._open.update(states)
        try:
            yield states
        finally:
            for request_id in states:
                del self._open[request_id]

    def abort(self, request_id: int) -> None:
        if (state := self._open.get(request_id)) is not None:
            state.aborted = True

    def abort_all(self) -> None:
        for request_id in list(self._open):
            self.abort(request_id)


def joined(segments: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *segments])
