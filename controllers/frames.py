"""A prompt's images and videos as frames for a native-resolution tower, and the positions that those take."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.caches import lru_by_bytes
from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints import native_processors
from megaroll.checkpoints.native_processors import LIMITS, NativeProcessor, VideoSettings
from megaroll.controllers import image_prompts, pictures, tiles, videos
from megaroll.controllers.request import MultimodalPlaceholder, PatchGrid
from megaroll.controllers.tiles import ImageDict
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.models.architecture import NativeVision, Vision

# The keys of the pixels and of their grids in what transformers' processor returns, for images and for videos.
_DICT_KEYS = {False: ("pixel_values", "image_grid_thw"), True: ("pixel_values_videos", "video_grid_thw")}
_SECONDS = "second_per_grid_ts"


class Frames(NamedTuple):
    """One image, which is one frame, or one video."""

    is_video: bool
    keys: tuple[bytes, ...]  # a digest of each frame's pixels
    grid: tuple[int, int]  # the rows and columns of a frame's tokens
    patches: Callable[[int], Tensor]  # of a frame, as `VisionLanguageModel.encode` takes them
    seconds_per_frame: float = 0.0
    times: tuple[float, ...] | None = None  # of each frame, in seconds

    @property
    def num_tokens(self) -> int:
        return len(self.keys) * self.grid[0] * self.grid[1]


class _Processed(NamedTuple):
    frames: Frames
    patches: Callable[[int], Tensor]  # holds the pixels, which `frames` finds again through the cache
    num_bytes: int


class FrameReader:
    """What `TileReader` is to a tower of tiles. `processor` is a NativeProcessor, or one of transformers'."""

    def __init__(self, vision: NativeVision, tokenizer: Any, processor: Any) -> None:
        self.processor = getattr(processor, "image_processor", processor)
        native_processors.check_geometry(vision, self.processor)
        if isinstance(processor, NativeProcessor):
            self._video = processor.video
        else:
            given = getattr(processor, "video_processor", self.processor)
            self._video = native_processors.video_settings(vision, given.to_dict(), {})
        self._vision = vision
        self._text = Tokenizer(tokenizer)
        self.token = self.spelled_token = vision.image_token
        self.aliases = {self.token, Vision.image_token}
        self._tokens = vision.image_token, vision.video_token  # by `is_video`
        self._cache: MutableMapping[bytes, _Processed] = lru_by_bytes(tiles.CACHE_BYTES, lambda entry: entry.num_bytes)
        self._lock = threading.Lock()

    def marker(self, is_video: bool = False) -> str:
        """The model's own spelling of a placeholder."""
        vision = self._vision
        return (
            self._text.decode([vision.start_token, self._tokens[is_video], vision.end_token], False)
            if self._text
            else ""
        )

    def max_pixels(self, is_video: bool) -> int:
        """Of a part that has no limits of its own."""
        return self._video.max_pixels if is_video else self.processor.size[LIMITS["max_pixels"]]

    @property
    def max_frame_tokens(self) -> int:
        """Of an image or a video that has no limits of its own."""
        vision = self._vision
        pictures_in_limit = 1 if vision.kind == "qwen2_5_vl" else vision.temporal_patch_size
        pixels = max(self.max_pixels(False), self.max_pixels(True) // pictures_in_limit)
        return pixels // (vision.patch_size * vision.merge_size) ** 2

    def expand(
        self, tokens: list[int], images: Any, max_length: int | None = None, from_text: bool = False
    ) -> tuple[list[int], list[Frames]]:
        """Expand each placeholder token to one for each of its embeddings, unless `tokens` are expanded."""
        tokens = [self.token if token in self.aliases else token for token in tokens]
        marks = [token == self._vision.video_token for token in tokens if token in self._tokens]
        if image_prompts.is_image_dict(images):
            items = self.of_dict(images)
        elif len(sources := image_prompts.as_images(images)) > len(marks):
            raise image_prompts.mismatch(len(marks), len(sources))
        else:
            items = self._read_all(sources, max_length)
        is_expanded = len(marks) == sum(item.num_tokens for item in items)
        if is_expanded and not (from_text and len(marks) == len(items)):
            return tokens, _by_kind(items, marks, True)
        if len(marks) != len(items):
            raise image_prompts.mismatch(len(marks), len(items))
        if any(marks):  # otherwise an image's placeholder may also stand for a video
            items = _by_kind(items, marks, False)
        return self._spelled_out(tokens, items), items

    def placeholders(self, tokens: list[int], items: list[Frames]) -> list[MultimodalPlaceholder]:
        """One multimodal placeholder for each frame. `tokens` and `items` are the results of `expand`."""
        self._check_duration(items)
        found = []
        start = 0
        for item in items:
            token = self._tokens[item.is_video]
            size = item.grid[0] * item.grid[1]
            times = self._time_ids(item)
            for index, key in enumerate(item.keys):
                start = tokens.index(token, start) if times is None or not index else start
                if tokens[start : start + size] != [token] * size:
                    raise image_prompts.mismatch(sum(map(tokens.count, self._tokens)), len(items))
                # The frames of a video on the time axis all count from one position id.
                time = 0 if times is None else times[index]
                num_positions = max(time + 1, *item.grid) if times is None or index == len(times) - 1 else 0
                load = functools.partial(item.patches, index)
                grid = PatchGrid(item.grid[1], time)
                found.append(MultimodalPlaceholder(start, size, key, load, size - num_positions, grid))
                start += size
        return found

    def image_dict(self, items: list[Frames]) -> ImageDict:
        """As transformers' processor returns it."""
        vision = self._vision
        tensors = {}
        with torch.inference_mode(False):  # see ImageDict
            for is_video, (pixels, grids) in _DICT_KEYS.items():
                own = [item for item in items if item.is_video == is_video]
                frames = [item.patches(index).flatten(0, 2) for item in own for index in range(len(item.keys))]
                sizes = [[len(item.keys), *(vision.merge_size * side for side in item.grid)] for item in own]
                if own or not is_video:
                    tensors[pixels] = torch.cat([torch.empty(0, vision.pixels_per_patch, device="cpu"), *frames])
                    tensors[grids] = torch.tensor(sizes, dtype=torch.long, device="cpu").view(-1, 3)
                if own and is_video and vision.tokens_per_second is not None:
                    tensors[_SECONDS] = torch.tensor([item.seconds_per_frame for item in own], device="cpu")
        return ImageDict(items, tensors)

    def of_dict(self, given: Mapping[str, Any]) -> list[Frames]:
        if isinstance(given, ImageDict) and given.unedited is not None:
            return given.unedited
        return [item for is_video in _DICT_KEYS for item in self._of_tensors(given, is_video)]

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    def _of_tensors(self, given: Mapping[str, Any], is_video: bool) -> list[Frames]:
        vision = self._vision
        names = _DICT_KEYS[is_video]
        if given.get(names[0]) is None:
            return []
        try:
            pixels = torch.as_tensor(given[names[0]]).detach().to("cpu", torch.float32, copy=True).contiguous()
            grids = torch.as_tensor(given[names[1]]).reshape(-1, 3).tolist()
            stated = given.get(_SECONDS) if is_video else None
            seconds = [1.0] * len(grids) if stated is None else torch.as_tensor(stated).flatten().tolist()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(f"{names[0]} and {names[1]} must both be tensors ({error!r:.100}).") from error
        side = vision.merge_size
        fit = all(
            isinstance(count, int)
            and min(count, rows, columns) > 0
            and (is_video or count == 1)
            and not (rows % side or columns % side)
            for count, rows, columns in grids
        )
        counts = [count * rows * columns for count, rows, columns in grids]
        if not fit or len(seconds) != len(grids) or pixels.shape != (sum(counts), vision.pixels_per_patch):
            raise InvalidInputError(
                f"{names[0]} has shape {list(pixels.shape)}, which does not fit {names[1]} {grids!r:.60} and patches "
                f"of {vision.pixels_per_patch} numbers; pass what the model's own processor returns."
            )
        items = []
        for (count, rows, columns), part, step in zip(
            grids, pixels.split(counts) if counts else (), seconds, strict=True
        ):
            grid = rows // side, columns // side
            frames = part.view(count, *grid, side**2, -1)
            step = checks.number(_SECONDS, step, 0) if is_video else 0.0
            items.append(Frames(is_video, tuple(map(_key, frames)), grid, functools.partial(_copy, frames), step))
        return items

    def _read_all(self, sources: list[Any], max_length: int | None) -> list[Frames]:
        items: list[Frames] = []
        room = max_length or None
        for number, given in enumerate(sources, 1):
            source, is_video, options = image_prompts.unpacked(given)
            try:
                if is_video:
                    video = videos.read(source)
                    checks.known_names("setting of a video", options, ["fps", *LIMITS])
                    settings = dataclasses.replace(self._video, **options)
                    process = functools.partial(self._process_video, video, settings)
                    digest = video.digest + repr(settings).encode()
                else:
                    picture = pictures.read(source)
                    checks.known_names("setting of an image", options, list(LIMITS))
                    limits = [options.get(name, self.processor.size[key]) for name, key in LIMITS.items()]
                    native_processors.check_limits(*limits)
                    process = functools.partial(self._process_image, picture, *limits)
                    digest = picture.digest + repr(limits).encode()
                items.append(self._processed(digest, process, room).frames)
                _check_room(items[-1].num_tokens, room)
            except InvalidInputError as error:
                kind = "video" if is_video else "image"
                raise InvalidInputError(f"Cannot use {kind} {number}{pictures.label(source)}: {error}") from error
            room = None if room is None else room - items[-1].num_tokens
        return items

    def _processed(self, digest: bytes, process: Callable[[int | None], _Processed], room: int | None) -> _Processed:
        with self._lock:
            if digest in self._cache:
                return self._cache[digest]
        entry = process(room)
        frames = entry.frames._replace(patches=lambda index: self._processed(digest, process, None).patches(index))
        entry = entry._replace(frames=frames)
        with self._lock:
            self._cache[digest] = entry
        return entry

    def _process_image(self, picture: pictures.Picture, low: int, high: int, room: int | None) -> _Processed:
        vision = self._vision
        image = picture.rgb()
        step = vision.patch_size * vision.merge_size
        size = image.height, image.width
        height, width = native_processors.fitted(*size, step, low, high) if self.processor.do_resize else size
        _check_room(height * width // step**2, room)
        if height * width > pictures.MAX_PIXELS:
            raise InvalidInputError(f"it would have more than {pictures.MAX_PIXELS:,} pixels; lower min_pixels.")
        try:
            made = self.processor(image, size={"shortest_edge": low, "longest_edge": high})
            rows, columns = (int(side) // vision.merge_size for side in made["image_grid_thw"][0][1:])
            pixels = torch.from_numpy(np.ascontiguousarray(made["pixel_values"], np.float32))
            pixels = pixels.view(rows, columns, vision.merge_size**2, vision.pixels_per_patch)
        except Exception as error:
            raise InvalidInputError(f"the image processor failed ({error!r:.200}); check its settings.") from error
        frames = Frames(False, (_key(pixels),), (rows, columns), lambda _: pixels)
        return _Processed(frames, frames.patches, pixels.nbytes + picture.num_bytes)

    def _process_video(self, video: videos.Video, settings: VideoSettings, room: int | None) -> _Processed:
        vision = self._vision
        step = vision.patch_size * vision.merge_size

        def check(num_pixels: int) -> None:
            _check_room(num_pixels // step**2, room)
            if num_pixels > videos.MAX_PIXELS:
                raise InvalidInputError(f"it would have more than {videos.MAX_PIXELS:,} pixels; lower max_pixels.")

        sampled, times, seconds = videos.sample(video, vision, settings, check)
        grid = sampled.shape[-2] // step, sampled.shape[-1] // step

        def patches(index: int) -> Tensor:
            return videos.patches(sampled[index], vision, settings)

        frames = Frames(True, tuple(map(_key, sampled)), grid, patches, seconds, tuple(times))
        return _Processed(frames, patches, sampled.nbytes + video.num_bytes)

    def _check_duration(self, items: list[Frames]) -> None:
        """A prompt's videos follow one another on the time axis, so their sum decides the RoPE table's length."""
        seconds = sum(item.seconds_per_frame * (len(item.keys) - 1) for item in items)
        if self._vision.tokens_per_second is not None and seconds > videos.MAX_SECONDS:
            raise InvalidInputError(
                f"The prompt's videos last more than {videos.MAX_SECONDS:,} seconds; correct their fps, or send fewer."
            )

    def _time_ids(self, item: Frames) -> list[int] | None:
        """Each frame's place on mRoPE's time axis, if the model spreads a video along it."""
        if (rate := self._vision.tokens_per_second) is None or not item.is_video:
            return None
        interval = np.float32(rate) * np.float32(item.seconds_per_frame)  # transformers' precision decides the ties
        return (np.arange(len(item.keys), dtype=np.float32) * interval).astype(int).tolist()

    def _spelled_out(self, tokens: list[int], items: list[Frames]) -> list[int]:
        vision = self._vision
        each = iter(items)
        expanded: list[int] = []
        is_closed = False  # the next token is an end token, which has been written
        for at, token in enumerate(tokens):
            if token not in self._tokens:
                expanded += [] if is_closed else [token]
                is_closed = False
            elif not (item := next(each)).is_video or vision.tokens_per_second is not None:
                expanded += [self._tokens[item.is_video]] * item.num_tokens
            else:
                # Qwen3-VL writes each frame's time, and puts the start and end tokens around the frame.
                if is_closed := at > 0 and tokens[at - 1 : at + 2 : 2] == [vision.start_token, vision.end_token]:
                    expanded.pop()
                if item.times is None:
                    raise InvalidInputError("A video's tensors do not tell its times; pass its expanded token ids.")
                frame = [vision.start_token, *[vision.video_token] * (item.grid[0] * item.grid[1]), vision.end_token]
                for time in item.times:
                    expanded += self._text.encode(f"<{time:.1f} seconds>", False) + frame
        return expanded


def _by_kind(items: list[Frames], marks: list[bool], is_expanded: bool) -> list[Frames]:
    """In the order of the placeholder tokens, of which `marks` tell the videos'."""
    queues = {kind: iter([item for item in items if item.is_video == kind]) for kind in (False, True)}
    ordered = []
    at = 0
    while at < len(marks):
        item = next(queues[marks[at]], None)
        length = item.num_tokens if item is not None and is_expanded else 1
        if item is None or marks[at : at + length] != [item.is_video] * length:
            raise InvalidInputError(
                f"The prompt has {sum(marks):,} video and {len(marks) - sum(marks):,} image placeholders, which do not "
                f"fit its {sum(each.is_video for each in items):,} videos and their order; write one for each."
            )
        ordered.append(item)
        at += length
    return ordered


def _check_room(num_tokens: int, room: int | None) -> None:
    if room is not None and num_tokens > room:
        raise InvalidInputError(
            f"it takes {num_tokens:,} tokens, but max_length leaves {room:,}; lower max_pixels, or raise max_length."
        )


def _key(pixels: Tensor) -> bytes:
    digest = hashlib.sha256(repr((pixels.shape, pixels.dtype)).encode())
    digest.update(pixels.contiguous().numpy().data)
    return digest.digest()


def _copy(frames: Tensor, index: int) -> Tensor:
    return frames[index].clone()  # a view would be sent to other ranks with all its siblings
