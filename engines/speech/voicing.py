"""Frames to sound, in the caller's thread and outside the scheduler's lock, so that other calls' steps go on."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.frontend.streaming import Chunk
from megaroll.models.speech.codec import Codec

logger = logging.getLogger(__name__)

SPOKEN = ("stop", "length")  # the reasons to finish after which there is audio
# A stream starts with single frames. The codec is quicker on several, so chunks grow with the audio already sent.
_MAX_CHUNK_FRAMES, _SENT_FOR_EACH_HELD = 8, 4


@dataclass(frozen=True, kw_only=True)
class SpeechChunk(Chunk):
    """Also has the new frames, and their samples."""

    frames: list[list[int]]
    frame_log_probs: list[list[float]]
    audio: np.ndarray
    sample_rate: int


@dataclass
class CodecState:
    """What the codec has made of one request."""

    request: SpeechRequest
    aborted: bool = False
    error: Failure | None = None
    num_sent: int = 0  # tokens
    num_known: int = 0
    state: dict[object, Any] = field(default_factory=dict)
    pieces: list[np.ndarray] = field(default_factory=list)

    @property
    def stopped(self) -> bool:
        return self.aborted or self.request.finish_reason == "abort"

    def extend(self, codec: Codec, frames: list[list[int]]) -> np.ndarray:
        """The samples of the next frames. It returns early if the request is aborted, or the codec fails."""
        start, pieces = len(self.pieces), codec.decode(np.array(frames), self.state)
        try:
            while not self.stopped and (piece := next(pieces, None)) is not None:
                self.pieces.append(piece)
        except Exception as error:
            logger.warning("Prompt %d failed in the codec: %r", self.request.prompt_index, error)
            self.error = Failure(FailureKind.CODEC, f"The codec failed with {error!r}.")
        return joined(self.pieces[start:])

    def chunk(self, codec: Codec, news: Chunk) -> SpeechChunk | None:
        """All that is new up to `news`, if it is time to send it."""
        request, self.num_known = self.request, self.num_known + len(news.tokens)
        due = min(self.num_sent // _SENT_FOR_EACH_HELD, _MAX_CHUNK_FRAMES)
        if news.finish_reason is None and self.num_known - self.num_sent < due:
            return None
        new, self.num_sent = slice(self.num_sent, self.num_known), self.num_known
        audio = self.extend(codec, [] if news.error else request.frames[new])
        if self.stopped:
            return None
        fields: dict[str, Any] = vars(news) | {
            "tokens": request.generated_tokens[new],
            "log_probs": request.generated_log_probs[new],
            "frames": request.frames[new],
            "frame_log_probs": request.frame_log_probs[new],
        }
        if self.error is not None:
            failed = copy.copy(request)  # a step that another thread runs may still hold the request itself
            failed.close("error", self.error)
            fields |= {"finish_reason": "error", "error": failed.error, "result": failed}
        elif news.finish_reason in SPOKEN:
            request.audio = joined(self.pieces)
        return SpeechChunk(**fields, audio=audio, sample_rate=request.sample_rate)


class Sounds:
    """Those of the calls that are open, by request id, so that an abort reaches the codec."""

    def __init__(self) -> None:
        self._open: dict[int, CodecState] = {}

    @contextlib.contextmanager
    def of(self, requests: Iterable[SpeechRequest]) -> Iterator[dict[int, CodecState]]:
        sounds = {request.request_id: CodecState(request) for request in requests}
        self._open.update(sounds)
        try:
            yield sounds
        finally:
            for request_id in sounds:
                del self._open[request_id]

    def abort(self, request_id: int) -> None:
        if (sound := self._open.get(request_id)) is not None:
            sound.aborted = True

    def abort_all(self) -> None:
        for request_id in list(self._open):
            self.abort(request_id)


def joined(pieces: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.float32), *pieces])
