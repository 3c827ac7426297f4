"""A video, as a list of frames or a file, to the pictures that Qwen-VL's processors would give the tower."""

import contextlib
import hashlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.base.extras import install_hint
from megaroll.base.rounding import round_up
from megaroll.checkpoints.native_processors import MAX_FRAMES, VideoSettings, fitted
from megaroll.controllers import pictures
from megaroll.controllers.pictures import Picture
from megaroll.models.architecture import NativeVision

MAX_PIXELS = 1 << 29  # of the frames that the tower gets
MAX_SECONDS = 86_400  # on Qwen2.5-VL's time axis, whose length the RoPE table must have
MAX_DECODED_PIXELS = 1 << 35  # of all frames of a file: 9 minutes of 1080p at 30 frames a second
# FFmpeg also has formats that are lists of other files and of URLs.
_FORMATS = "mov,mp4,matroska,webm,avi,gif"
_MAX_VIDEO_TOKENS = {"qwen2_5_vl": 128000, "qwen3_vl": 768}


class Video(NamedTuple):
    """A private copy. A file stays compressed until its pictures are wanted."""

    digest: bytes
    content: bytes | tuple[Picture, ...]

    @property
    def num_bytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else sum(each.num_bytes for each in self.content)


class Sampled(NamedTuple):
    pictures: Tensor  # uint8 [frames, pictures of a frame, 3, height, width]
    times: list[float]  # of the middle of each frame, in seconds
    seconds_per_frame: float


def read(video: Any) -> Video:
    """From a list or an array of pictures, or from a file in any form that `pictures.read` takes one."""
    if not (isinstance(video, list | tuple) or getattr(video, "ndim", 0) == 4):
        if not pictures.is_file(video):
            raise InvalidInputError(f"it is a {type(video).__name__}; pass a list of frames, a path or bytes.")
        content = pictures.file_content(video)
        return Video(hashlib.sha256(b"video " + content).digest(), content)
    if not 1 <= len(video) <= MAX_FRAMES:
        raise InvalidInputError(f"it has {len(video):,} frames; pass from 1 to {MAX_FRAMES:,}.")
    frames = tuple(map(pictures.read, video))
    return Video(hashlib.sha256(b"frames " + b"".join(each.digest for each in frames)).digest(), frames)


def sample(video: Video, vision: NativeVision, settings: VideoSettings, check: Callable[[int], None]) -> Sampled:
    """`check` gets the number of pixels in all frames, before any is resized."""
    with _decoding():
        if isinstance(video.content, bytes):
            total, rate = _length(video.content)
            indexes = _chosen(total, rate, vision, settings)
            decoded = _decoded(video.content, indexes)
        else:
            total, rate = len(video.content), settings.fps
            indexes = list(range(total))
            decoded = (np.array(each.rgb()) for each in video.content)
        depth = vision.temporal_patch_size
        padded = indexes + indexes[-1:] * (-len(indexes) % depth)
        first = next(decoded)
        size = _size(first.shape[0], first.shape[1], len(indexes), vision, settings)
        check(len(padded) // depth * math.prod(size))
        resized = [_resized(first, size)]
        for picture in decoded:
            if picture.shape != first.shape:
                raise InvalidInputError("its frames differ in size; give all one size.")
            resized.append(_resized(picture, size))
    resized += resized[-1:] * (len(padded) - len(resized))
    times = [(padded[at] / rate + padded[at + depth - 1] / rate) / 2 for at in range(0, len(padded), depth)]
    return Sampled(torch.stack(resized).unflatten(0, (-1, depth)), times, depth / (len(indexes) / total * rate))


def patches(frame: Tensor, vision: NativeVision, settings: VideoSettings) -> Tensor:
    """One frame of `Sampled.pictures`, normalized, as `VisionLanguageModel.encode` takes it."""
    mean, std = (
        (torch.tensor(each, dtype=torch.float32, device="cpu") * (1 / settings.rescale_factor)).view(-1, 1, 1)
        for each in (settings.image_mean, settings.image_std)
    )
    square = vision.merge_size, vision.patch_size
    split = ((frame.float() - mean) / std).unflatten(3, (-1, *square)).unflatten(2, (-1, *square))
    return split.permute(2, 5, 3, 6, 1, 0, 4, 7).flatten(4).flatten(2, 3).contiguous()


def _chosen(total: int, rate: float, vision: NativeVision, settings: VideoSettings) -> list[int]:
    """Which pictures of a file to take."""
    count = settings.num_frames or min(max(total / rate * settings.fps, settings.min_frames), settings.max_frames)
    count = int(min(count, total))
    if vision.kind == "qwen3_vl":
        return np.linspace(0, total - 1, count).round().astype(int).tolist()
    depth = vision.temporal_patch_size
    count = min((round(count / depth) if settings.num_frames else count // depth), total // depth) * depth or count
    return torch.arange(0, total, total / count, dtype=torch.float32, device="cpu").int().tolist()[:count]


def _size(height: int, width: int, count: int, vision: NativeVision, settings: VideoSettings) -> tuple[int, int]:
    """Of each of `count` pictures."""
    step = vision.patch_size * vision.merge_size
    low, high = settings.min_pixels, settings.max_pixels
    cap = (settings.max_video_tokens or _MAX_VIDEO_TOKENS[vision.kind]) * step**2
    if vision.kind == "qwen2_5_vl":
        if settings.cap_pixels_per_frame:
            high = max(min(high, int(cap * 0.9) * vision.temporal_patch_size // count), int(low * 1.05))
        return fitted(height, width, step, low, high)
    if settings.cap_pixels_per_frame:
        high = max(min(cap, high // count), int(low * 1.05)) * count
    if min(height, width) < step:
        growth = max(step / height, step / width)
        height, width = int(height * growth), int(width * growth)
    return fitted(height, width, step, low, high, round_up(count, vision.temporal_patch_size))


def _resized(picture: np.ndarray, size: tuple[int, int]) -> Tensor:
    """With the function that torchvision calls, from which Pillow's is often one level off."""
    channels = torch.from_numpy(picture).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(channels, size, mode="bicubic", antialias=True)[0]


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except MegarollError:
        raise
    except Exception as error:  # decoders of damaged bytes can raise anything
        raise InvalidInputError(
            f"it is damaged, or no MP4, WebM, Matroska, AVI or GIF file ({error!s:.100}); save it again."
        ) from error


def _opened(content: bytes) -> Any:
    try:
        import av
    except ImportError:
        raise InvalidInputError(f"a video file needs PyAV; {install_hint('video')}, or pass its frames.") from None
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(pictures.MAX_PIXELS)}
    return av.open(io.BytesIO(content), options=options)


def _length(content: bytes) -> tuple[int, float]:
    """The number of pictures, and how many there are to a second. Nothing is decoded."""
    with _opened(content) as file:
        stream = file.streams.video[0]
        pictures.check_size(stream.width, stream.height)
        total = sum(packet.size > 0 and not packet.is_discard for packet in file.demux(stream))
        if total * stream.width * stream.height > MAX_DECODED_PIXELS:
            raise InvalidInputError(
                f"its {total:,} frames have more than {MAX_DECODED_PIXELS:,} pixels; shorten it, or pass some frames."
            )
        return total, float(stream.average_rate or stream.guessed_rate)


def _decoded(content: bytes, indexes: list[int]) -> Iterator[np.ndarray]:
    """Upright, and in RGB. `indexes` ascend."""
    wanted = set(indexes)
    with _opened(content) as file:
        stream = file.streams.video[0]
        size = stream.width, stream.height
        for index, frame in enumerate(file.decode(stream)):
            if (frame.width, frame.height) != size:  # which also keeps to the limit on pixels
                raise InvalidInputError("its frames differ in size; give all one size.")
            if index in wanted:
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)).copy()
            if index == indexes[-1]:
                return
    raise InvalidInputError("it is cut short; save it again.")
