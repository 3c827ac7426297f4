"""Which images go with which prompt: given beside it, or within its chat messages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.image_processors import PLACEHOLDER
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams

PART_TYPES = ("image", "image_url", "input_image")
VIDEO_PART_TYPES = ("video", "video_url")
SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path")
# What Qwen's own utilities read in a part. A reader refuses those that it does not implement.
SETTINGS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "sample_fps", "nframes", "min_frames", "max_frames", "video_start", "video_end"),
)


@dataclass(frozen=True)
class MultimodalPrompt:
    """A prompt and its images, as one item in a list of prompts."""

    prompt: Any
    images: Any = None  # None, one image, a list of images, or an image dict


def is_image_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and ("pixel_values" in value or "pixel_values_videos" in value)


def unpacked(given: Any) -> tuple[Any, bool, dict[str, Any]]:
    """An image or a video, whether it is a video, and its own settings. A dict holds them as a chat's part does."""
    if not isinstance(given, Mapping) or not (keys := [key for key in ("video", "image") if key in given]):
        return given, False, {}
    settings = {name: value for name, value in given.items() if name not in (keys[0], "type") and value is not None}
    return given[keys[0]], keys[0] == "video", settings


def as_images(images: Any) -> list[Any]:
    """One prompt's images as a list."""
    if images is None or (isinstance(images, Mapping) and not images):
        return []
    return list(images) if _is_many(images) else [images]


def for_each(images: Any, count: int) -> list[Any]:
    """The images of each of `count` prompts. A single image, not in a list, goes with every prompt."""
    for item in images[:1] if isinstance(images, list | tuple) else [images]:
        if isinstance(item, SamplingParams) or hasattr(item, "num_tokens_to_generate"):
            raise TypeError("The argument after the prompts is `images`; pass the parameters as sampling_params=...")
    each = list(images) if _is_many(images) else [images] * count
    if len(each) != count:
        raise InvalidInputError(
            f"There are {len(each)} entries in images for {count} prompts; "
            "pass one for each: None, an image or a list of images."
        )
    return each


def multimodal_prompts(prompts: Any, images: Any) -> Iterator[MultimodalPrompt]:
    """Pair each prompt with its images. It is lazy, so errors arise where the engine shares them with all ranks."""
    prompts = prompt_forms.plain(prompts)
    each = prompt_forms.as_list(prompts)
    is_bare = isinstance(prompts, str) or (isinstance(prompts, Sequence) and each == [list(prompts)])
    if is_bare and _is_many(images) and len(images := list(images)) != 1:
        images = [images]
    yield from map(MultimodalPrompt, each, for_each(images, len(each)))


def from_chat(
    messages: Sequence[Any], given: list[Any], as_parts: bool, marker: Callable[[bool], str] | None = None
) -> tuple[list[Any], list[Any]]:
    """The messages with placeholders only, and all their images and videos in order.

    `given` fills the parts that name none. If there are no such parts, it starts the first user message.
    Content becomes a list of parts if `as_parts`, and otherwise text. `marker(is_video)` is for a model that has
    another placeholder than PLACEHOLDER, which is then plain text unless something is `given`.
    """
    contents = [_parts(message) for message in messages]
    places: list[Mapping[str, Any]] = []  # the parts of images and videos; a placeholder in a text is an empty one
    for part in (part for parts in contents for part in parts or ()):
        if part["type"] != "text":
            places.append(part)
        elif marker is None:
            places += [{}] * part["text"].count(PLACEHOLDER)
        elif given:
            part["text"] = part["text"].replace(PLACEHOLDER, marker(False))
            places += [{}] * (part["text"].count(marker(False)) + part["text"].count(marker(True)))
    open_places = sum(source_of(part) is None for part in places)
    users = [at for at, parts in enumerate(contents) if parts is not None and messages[at].get("role") == "user"]
    if given and not places and users:
        contents[users[0]] = [{"type": "video" if _is_video(each) else "image"} for each in given] + (
            contents[users[0]] or []
        )
        places = [{}] * len(given)
        open_places = len(given)
    if open_places != len(given):
        raise mismatch(open_places, len(given))
    filling = iter(given)
    rewritten = [
        message if parts is None else {**message, "content": _content(parts, as_parts, marker)}
        for message, parts in zip(messages, contents, strict=True)
    ]
    sources = [_filled(part, next(filling)) if source_of(part) is None else _with_settings(part) for part in places]
    return rewritten, sources


def named_in(prompt: Any) -> list[Any]:
    """The images and videos of a chat's parts."""
    messages = prompt if prompt_forms.is_chat(prompt) else ()
    contents = [message.get("content") for message in messages if isinstance(message, Mapping)]
    parts = [part for each in contents if isinstance(each, list | tuple) for part in each if isinstance(part, Mapping)]
    return [_with_settings(part) for part in parts if part.get("type") in PART_TYPES + VIDEO_PART_TYPES]


def mismatch(placeholders: int, images: int) -> InvalidInputError:
    return InvalidInputError(
        f"The prompt has {placeholders:,} image placeholder{'s' * (placeholders != 1)} for {images:,} "
        f"image{'s' * (images != 1)}; write {PLACEHOLDER} once for each image, or send the prompt as a chat."
    )


def _is_many(images: Any) -> bool:
    is_lazy = isinstance(images, Iterator) and not hasattr(images, "read")
    return isinstance(images, list | tuple) or is_lazy or getattr(images, "ndim", 0) == 4


def _parts(message: Any) -> list[Any] | None:
    """None for a message without content, or one that rendering will refuse."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | tuple):
        return None
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in PART_TYPES + VIDEO_PART_TYPES and not (kind == "text" and isinstance(part.get("text"), str)):
            raise InvalidInputError(f"A message's parts must be of type text, image or video, but one is {part!r:.80}.")
    return list(map(dict, parts))


def _is_video(given: Any) -> bool:
    return bool(getattr(given, "is_video", False)) or unpacked(given)[1]


def _with_settings(part: Mapping[str, Any]) -> Any:
    """The part's image or video, in a form that `unpacked` reads."""
    source = source_of(part)
    settings = _settings_of(part)
    is_video = part["type"] in VIDEO_PART_TYPES
    is_bare = source is None or not (settings or is_video)
    return source if is_bare else {"video" if is_video else "image": source, **settings}


def _filled(part: Mapping[str, Any], given: Any) -> Any:
    """`given`, with the settings of the empty part that it fills. Its own take precedence."""
    if not (settings := _settings_of(part)):
        return given
    source, is_video, own = unpacked(given)
    return {"video" if is_video else "image": source, **settings, **own}


def _settings_of(part: Mapping[str, Any]) -> dict[str, Any]:
    return {name: part[name] for name in SETTINGS if part.get(name) is not None}


def source_of(part: Mapping[str, Any]) -> Any:
    source = next((part[key] for key in SOURCE_KEYS if part.get(key) is not None), None)
    if source is None and isinstance(part.get("base64"), str):
        return "data:;base64," + part["base64"].rpartition(",")[2]
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _content(parts: list[Any], as_parts: bool, marker: Callable[[bool], str] | None) -> Any:
    def plain(part: Mapping[str, Any]) -> dict[str, str]:
        if part["type"] == "text":
            return {"type": "text", "text": part["text"]}
        return {"type": "video" if marker and part["type"] in VIDEO_PART_TYPES else "image"}

    def text(part: Mapping[str, str]) -> str:
        if part["type"] == "text":
            return part["text"]
        return f"{PLACEHOLDER}\n" if marker is None else marker(part["type"] == "video")

    # Some templates for images read a system message only as a string.
    has_only_text = marker is not None and all(part["type"] == "text" for part in parts)
    return list(map(plain, parts)) if as_parts and not has_only_text else "".join(map(text, map(plain, parts)))
