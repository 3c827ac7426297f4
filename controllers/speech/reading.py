"""Recordings, of any usual format, rate and number of channels, as mono samples."""

import contextlib
import hashlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.base.extras import needing

MAX_SECONDS = 120
MAX_FILE_BYTES = 256 << 20
MIN_RATE = 4_000
MAX_RATE = 384_000
_MAX_CHANNELS = 64
_LOUDEST = 16  # floats may pass full scale a little; far larger ones are unscaled integer samples
# FFmpeg's names for the allowed containers. Without this list it would also follow playlists.
_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,flac,mp3,aac,ogg,mov,matroska"


class Samples(NamedTuple):
    values: np.ndarray  # float32 [time]
    rate: int


Recording = bytes | Samples  # the first is a file's contents


def fetch(audio: Any) -> Recording:
    """From a path, a file's bytes, or a pair of samples and their rate."""
    if isinstance(audio, tuple | list) and len(audio) == 2:
        return _joined([(_floats(audio[0]), audio[1])])
    if isinstance(audio, str | os.PathLike):
        return read_file(audio)
    if not isinstance(audio, bytes | bytearray | memoryview):
        raise InvalidInputError(f"Audio is a path, a file's bytes, or (samples, sample_rate), not {audio!r:.60}.")
    _check_size(len(audio))
    return bytes(audio)


def read_file(path: Any) -> bytes:
    try:
        status = os.stat(path := os.path.expanduser(path))
        if stat.S_ISREG(status.st_mode):
            _check_size(status.st_size)
            with open(path, "rb") as file:
                return file.read(MAX_FILE_BYTES)
        cause = "it is not a regular file"
    except InvalidInputError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise InvalidInputError(f"Cannot read the recording {path:.200} ({cause}); check the path.")


def digest(recording: Recording) -> bytes:
    if isinstance(recording, bytes):
        return hashlib.blake2b(recording).digest()
    return hashlib.blake2b(recording.values.tobytes(), salt=b"%d" % recording.rate).digest()


def mono(recording: Recording, rate: int) -> np.ndarray:
    """At least one sample, in float32, at `rate`."""
    if (samples := samples_of(recording)).rate == rate:
        return samples.values
    with needing("speech"):
        import soxr

    resampled = soxr.resample(samples.values, samples.rate, rate)
    return resampled if len(resampled) else samples.values[:1]


def samples_of(recording: Recording) -> Samples:
    if isinstance(recording, Samples):
        return recording
    try:
        return _joined(_decoded(recording))
    except MegarollError:
        raise
    except Exception as error:  # FFmpeg has errors of its own
        cause = getattr(error, "strerror", None) or repr(error)
        raise InvalidInputError(
            f"Cannot read the recording ({cause.rstrip('.'):.200}); "
            "save it as WAV, FLAC, MP3, Ogg, AIFF, M4A, AAC or WebM."
        ) from error


def _decoded(data: bytes) -> Iterator[tuple[np.ndarray, int]]:
    """Uses PyAV, since soundfile truncates an MP3 whose header has no length, and garbles one read in blocks."""
    with needing("speech"):
        import av

    options = {"format_whitelist": _CONTAINERS}
    # Before PyAV 19, which dropped the argument, a tag that is not UTF-8 raises without it.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    with av.open(io.BytesIO(data), "r", container_options=options, **lenient) as file:
        as_floats = av.AudioResampler("flt")
        for packet in file.demux(audio=0) if file.streams.audio else ():
            # As players do, skip what does not decode: a tag amid the packets, or a truncated last packet.
            with contextlib.suppress(av.InvalidDataError):
                frames: Any = packet.decode()
                for block in (each for frame in frames for each in as_floats.resample(frame)):
                    yield block.to_ndarray().reshape(block.samples, -1), block.sample_rate


def _joined(blocks: Iterable[tuple[np.ndarray, Any]]) -> Samples:
    """Join blocks of [time, channels] and their rate. Samples are counted, since a header's length may be false."""
    parts = []
    count = 0
    rate = 0
    for block, given in blocks:
        rate = checks.integer("The recording's sample rate", given, MIN_RATE, MAX_RATE)
        count = count + len(block)
        if count > MAX_SECONDS * rate:
            raise InvalidInputError(f"The recording is longer than {MAX_SECONDS} seconds; shorten it.")
        parts.append(block.mean(axis=1, dtype=np.float32))
    if not count:
        raise InvalidInputError("The recording has no samples; give one of the voice.")
    if not np.isfinite(values := np.concatenate(parts)).all():
        raise InvalidInputError("The recording holds NaN or infinity; save it again.")
    if (peak := np.abs(values).max()) > _LOUDEST:
        raise InvalidInputError(f"The recording's samples reach {peak:.5g}; scale them to lie from -1 to 1.")
    return Samples(values, rate)


def _floats(samples: Any) -> np.ndarray:
    """[time], or time and channels in either order, as [time, channels]."""
    try:
        array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    except (TypeError, ValueError):
        array = np.array(None)
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind != "f" or array.ndim != 2 or min(array.shape) > _MAX_CHANNELS:
        raise InvalidInputError(
            f"Samples must be floats from -1 to 1, for one channel or a few, not {array.dtype} {list(array.shape)}."
        )
    return array.T if 0 < len(array) < array.shape[1] or not array.shape[1] else array


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise InvalidInputError(f"The recording has {num_bytes:,} bytes, and the most is {MAX_FILE_BYTES:,}; cut it.")
