"""Mono samples as the bytes of an audio file, whole or as they come."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from megaroll.base.extras import needing

_UNKNOWN_SIZE = 0xFFFFFFFF  # readers take a WAV file with these sizes to its end
_BLOCK_SAMPLES = 1 << 16  # libsndfile's Ogg encoders put a whole write on the stack


class Format(NamedTuple):
    media_type: str
    rate: int | None = None  # if it must have a certain one
    codec: tuple[str, str] | None = None  # libsndfile's container and encoding; None for 16-bit samples


FORMATS = {
    "wav": Format("audio/wav"),
    "flac": Format("audio/flac", None, ("FLAC", "PCM_16")),
    "mp3": Format("audio/mpeg", None, ("MP3", "MPEG_LAYER_III")),
    "opus": Format("audio/ogg", 48_000, ("OGG", "OPUS")),
    "pcm": Format("audio/pcm", 24_000),  # it has no header, and OpenAI's clients take it to have this rate
}


class Writer:
    """Encodes samples as they arrive. A compressed format returns its bytes at the end, once its header is known."""

    def __init__(self, name: str, rate: int) -> None:
        self._name = name
        self._format = FORMATS[name]
        self._rate = self._format.rate or rate
        self._resampler: Any = None
        self._started = False
        self._held = list[np.ndarray]()
        if name != "wav":
            with needing("speech"):
                import soundfile
                import soxr

            self._open = soundfile.SoundFile
            self._resampler = soxr.ResampleStream(rate, self._rate, 1) if self._rate != rate else None

    def write(self, samples: np.ndarray, last: bool) -> bytes:
        if self._resampler is not None:
            samples = self._resampler.resample_chunk(samples, last)
        samples = samples.clip(-1, 1)
        if self._format.codec is not None:
            self._held.append(samples)
            return self._compressed(np.concatenate(self._held), *self._format.codec) if last else b""
        data = np.rint(samples * 32767).astype("<i2").tobytes()
        if self._name == "wav" and not self._started:
            self._started = True
            return _wav_header(self._rate, len(data) if last else _UNKNOWN_SIZE) + data
        return data

    def _compressed(self, samples: np.ndarray, container: str, encoding: str) -> bytes:
        buffer = io.BytesIO()
        with self._open(buffer, "w", self._rate, 1, encoding, format=container) as file:
            for first in range(0, len(samples), _BLOCK_SAMPLES):
                file.write(samples[first : first + _BLOCK_SAMPLES])
        return buffer.getvalue()


def _wav_header(rate: int, num_bytes: int) -> bytes:
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    total = struct.pack("<I", min(num_bytes + 36, _UNKNOWN_SIZE))
    return b"RIFF" + total + b"WAVE" + layout + b"data" + struct.pack("<I", num_bytes)
