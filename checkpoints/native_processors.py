"""Qwen-VL's processors: transformers' own for images, and the settings of its video processor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, UnsupportedError, one_line
from megaroll.models.architecture import NativeVision

VIDEO = "video_processor"  # the key of the video's settings among the image processor's
LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # two spellings of each
MAX_FRAMES = 2048

_BICUBIC = 3
_STATISTICS = {
    "qwen2_5_vl": {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "qwen3_vl": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}
# The least and the most tokens of an image in the published models, and the pixels of a video in the same unit.
_TOKENS = {"qwen2_5_vl": ((4, 16384), (128, 768)), "qwen3_vl": ((64, 16384), (4, 24576))}
_ONLY = {"do_resize": True, "do_rescale": True, "do_normalize": True, "do_center_crop": False, "resample": _BICUBIC}


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """Under the names of transformers. Qwen2.5-VL limits the pixels of each frame, and Qwen3-VL those of all."""

    min_pixels: int
    max_pixels: int
    image_mean: Any
    image_std: Any
    rescale_factor: float = 1 / 255
    fps: float = 2.0  # at which a file is sampled, and a list of frames is taken to have been
    num_frames: int | None = None  # to take from a file, in place of `fps`
    min_frames: int = 4
    max_frames: int = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: int | None = None

    def __post_init__(self) -> None:
        check_limits(self.min_pixels, self.max_pixels)
        checks.positive("fps", self.fps)
        checks.integer("min_frames", self.min_frames, 1, checks.integer("max_frames", self.max_frames, 1, MAX_FRAMES))
        if self.num_frames is not None:
            checks.integer("num_frames", self.num_frames, 1, MAX_FRAMES)
        if self.max_video_tokens is not None:
            checks.integer("max_video_tokens", self.max_video_tokens, 1)


class NativeProcessor(NamedTuple):
    image_processor: Any
    video: VideoSettings


def default_settings(vision: NativeVision) -> dict[str, Any]:
    """Those of the published models."""
    area = (vision.patch_size * vision.merge_size) ** 2
    images, videos = (
        {
            **_STATISTICS[vision.kind],
            **_geometry(vision),
            "size": {"shortest_edge": low * area, "longest_edge": high * area},
        }
        for low, high in _TOKENS[vision.kind]
    )
    name = "Qwen2VLVideoProcessor" if vision.kind == "qwen2_5_vl" else "Qwen3VLVideoProcessor"
    return images | {"image_processor_type": "Qwen2VLImageProcessor", VIDEO: videos | {"video_processor_type": name}}


def build(vision: NativeVision, settings: Mapping[str, Any] | None, options: Mapping[str, Any]) -> NativeProcessor:
    import transformers

    settings = dict(settings or default_settings(vision))
    if not (name := str(settings.get("image_processor_type", "Qwen2VL"))).startswith(("Qwen2VL", "Qwen2_5_VL")):
        raise UnsupportedError(f"The image processor {name} is not supported for this model; use Qwen2VL's.")
    make = getattr(transformers, "Qwen2VLImageProcessorPil", None) or transformers.Qwen2VLImageProcessor
    known = {*make().to_dict(), *LIMITS, VIDEO} - {"image_processor_type"}
    checks.known_names("processor option", options, sorted(known))
    # As in transformers, a folder with no settings for video gives it those for images.
    video = video_settings(vision, settings.pop(VIDEO, None) or settings, options.get(VIDEO) or {})
    merged = _merged({"size": make().to_dict()["size"]}, settings, options)
    merged.pop(VIDEO, None)
    check_limits(*(merged["size"][key] for key in LIMITS.values()))
    try:
        return NativeProcessor(make(**merged), video)
    except Exception as error:
        raise InvalidInputError(f"The image processor's settings are not valid ({one_line(error)}).") from error


def video_settings(vision: NativeVision, saved: Mapping[str, Any], options: Mapping[str, Any]) -> VideoSettings:
    names = [field.name for field in fields(VideoSettings)]
    if not isinstance(options, Mapping):
        raise InvalidInputError(f"The processor option {VIDEO} must be a dict, not {options!r:.60}.")
    checks.known_names("video option", options, [*names, "size"])
    merged = _merged(default_settings(vision)[VIDEO], saved, options)
    for name, value in _ONLY.items():
        if merged.get(name, value) != value:
            raise UnsupportedError(f"{name}={merged[name]!r:.40} is not supported for video.")
    merged |= {name: merged["size"][key] for name, key in LIMITS.items()}
    return VideoSettings(**{name: merged[name] for name in names if name in merged})


def check_limits(min_pixels: Any, max_pixels: Any) -> None:
    """The most may be below the least: the most then wins for a large image, as in transformers."""
    checks.integer("min_pixels", min_pixels, 1, 2**40)
    checks.integer("max_pixels", max_pixels, 1, 2**40)


def check_geometry(vision: NativeVision, image_processor: Any) -> None:
    for name, value in _geometry(vision).items():
        if (given := getattr(image_processor, name, None)) != value:
            raise InvalidInputError(f"The image processor's {name} is {given}, but the tower's is {value}; correct it.")


def fitted(height: int, width: int, step: int, min_pixels: int, max_pixels: int, count: int = 1) -> tuple[int, int]:
    """Qwen's `smart_resize`: sides that are multiples of `step`, such that `count` pictures keep to the limits."""
    rounded = round(height / step) * step, round(width / step) * step
    pixels = count * height * width
    if count * math.prod(rounded) > max_pixels:
        shrink = math.sqrt(pixels / max_pixels)
        return max(1, math.floor(height / shrink / step)) * step, max(1, math.floor(width / shrink / step)) * step
    if count * math.prod(rounded) < min_pixels:
        growth = math.sqrt(min_pixels / pixels)
        return math.ceil(height * growth / step) * step, math.ceil(width * growth / step) * step
    return rounded


def _geometry(vision: NativeVision) -> dict[str, int]:
    return {name: getattr(vision, name) for name in ("patch_size", "temporal_patch_size", "merge_size")}


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later settings win, whichever way each spells the limits. The result has them only in `size`."""
    merged: dict[str, Any] = {}
    size: dict[str, Any] = {}
    for layer in layers:
        given = {name: value for name, value in layer.items() if value is not None}
        if not isinstance(own := given.pop("size", {}), Mapping):
            raise InvalidInputError(f"size must be a dict of shortest_edge and longest_edge, not {own!r:.60}.")
        checks.known_names("key of size", [key for key in own if own[key] is not None], [*LIMITS.values(), *LIMITS])
        for name, key in LIMITS.items():
            size[key] = given.pop(name, own.get(key) or own.get(name) or size.get(key))
        merged |= given
    return merged | {"size": size}
