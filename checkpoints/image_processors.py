"""A checkpoint's image processor: its settings, in the form of preprocessor_config.json, and the processor itself."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, UnsupportedError, one_line
from megaroll.checkpoints import native_processors
from megaroll.checkpoints.files import parsing, read_json
from megaroll.models.architecture import NativeVision, Vision

FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
_FILES = f"the model's processor_config.json or {FILE}"
PLACEHOLDER = "<image>"
MAX_TILES = 256
_KINDS = ("CLIP", "Siglip", "Llava", "Idefics3", "SmolVLM")
_STATISTICS = {
    "clip": {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    "siglip": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}
_BICUBIC = 3
# Megatron-LM's arguments for cutting an image into tiles.
TILING = {"use_tiling": False, "max_num_tiles": 1, "use_thumbnail": False, "use_area_weighted_aspect_ratio": False}


def read_settings(folder: Path) -> dict[str, Any] | None:
    """transformers 5 saves them within the whole processor's settings, and earlier releases apart."""
    return _read_part(folder, "image_processor", FILE)


def read_native_settings(folder: Path) -> dict[str, Any] | None:
    """With those for video among them."""
    images = read_settings(folder)
    videos = _read_part(folder, native_processors.VIDEO, VIDEO_FILE)
    return images | {native_processors.VIDEO: videos} if images and videos else images


def _read_part(folder: Path, key: str, file: str) -> dict[str, Any] | None:
    if (path := folder / "processor_config.json").exists() and (nested := read_json(path).get(key)):
        with parsing(path):
            return dict(nested)
    return read_json(folder / file) if (folder / file).exists() else None


def write_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    images = dict(settings)
    if videos := images.pop(native_processors.VIDEO, None):
        (folder / VIDEO_FILE).write_text(json.dumps(videos, indent=2))
    (folder / FILE).write_text(json.dumps(images, indent=2))


def read_chat_template(folder: Path) -> str | None:
    """The processor's template, where it is kept apart from the tokenizer's."""
    if (folder / "chat_template.jinja").exists() or not (path := folder / "chat_template.json").exists():
        return None
    return read_json(path).get("chat_template")


def placeholder_token(tokenizer: Any) -> int | None:
    """The id of PLACEHOLDER, if the tokenizer has it as one token."""
    return tokenizer.get_added_vocab().get(PLACEHOLDER) if hasattr(tokenizer, "get_added_vocab") else None


def default_settings(vision: Vision, crop: bool = False) -> dict[str, Any]:
    """Megatron-LM's: stretch the image to the tower's size. With `crop`, CLIP's own: take the square in its middle."""
    size = {"height": vision.image_height, "width": vision.image_width}
    return _STATISTICS[vision.kind] | {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": max(size.values())} if crop else size,
        "do_center_crop": crop,
        "crop_size": size,
        "resample": _BICUBIC,
    }


def build(
    vision: Vision | NativeVision, settings: Mapping[str, Any] | None, options: Mapping[str, Any] | None = None
) -> Any:
    """Always Pillow's version of a processor, so that results do not depend on what else is installed."""
    if isinstance(vision, NativeVision):
        return native_processors.build(vision, settings, options or {})
    import transformers

    settings = dict(settings or default_settings(vision))
    name = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    if (kind := next((kind for kind in _KINDS if name.startswith((f"{kind}Image", f"{kind}Feature"))), None)) is None:
        raise UnsupportedError(f"The image processor {name} in {_FILES} is not supported; use {', '.join(_KINDS)}.")
    make = getattr(transformers, f"{kind}ImageProcessorPil", None) or getattr(transformers, f"{kind}ImageProcessor")
    known = {*_made(make, settings, f"in {_FILES}").to_dict(), *(() if hasattr(make, "do_image_splitting") else TILING)}
    checks.known_names("processor option", options or {}, sorted(known - {"image_processor_type"}))
    settings |= options or {}
    tiling = {name: settings.pop(name, default) for name, default in TILING.items()}
    processor = _made(make, settings, "with these processor_options")
    if not checks.flag("use_tiling", tiling.pop("use_tiling")):
        return processor
    checks.integer("max_num_tiles", tiling["max_num_tiles"], 1, MAX_TILES)
    return Tiler(processor=processor, side=vision.image_height, **tiling)


def _made(make: Any, settings: Mapping[str, Any], where: str) -> Any:
    try:
        return make(**settings)
    except Exception as error:
        raise InvalidInputError(f"The image processor's settings are not valid {where} ({one_line(error)}).") from error


@dataclass(frozen=True, kw_only=True)
class Tiler:
    """Megatron-LM's `--use-tiling`: stretch the image over the grid of tiles that suits its shape best."""

    processor: Any
    side: int
    max_num_tiles: int
    use_thumbnail: bool
    use_area_weighted_aspect_ratio: bool

    def __call__(self, image: Any) -> Any:
        (columns, rows), side = self._grid(*image.size), self.side
        whole = image.resize((columns * side, rows * side))
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [whole.crop((x, y, x + side, y + side)) for x, y in corners]
        return self.processor([*tiles, image] if self.use_thumbnail and len(tiles) > 1 else tiles)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        counts, ratio = range(1, self.max_num_tiles + 1), width / height
        grids = [(columns, count // columns) for count in counts for columns in counts if count % columns == 0]

        def coverage(grid: tuple[int, int]) -> float:
            return grid[0] * grid[1] * self.side**2 / (width * height)

        def fit(grid: tuple[int, int]) -> float:
            return min(coverage(grid), 0.6) * min(grid[0] / grid[1] / ratio, ratio / (grid[0] / grid[1]))

        if self.use_area_weighted_aspect_ratio:
            return max(grids, key=fit)
        least = min(abs(ratio - columns / rows) for columns, rows in grids)
        nearest = [grid for grid in grids if abs(ratio - grid[0] / grid[1]) == least]
        # Of grids that fit equally well, the largest that the image fills more than half of.
        return next((grid for grid in reversed(nearest) if coverage(grid) < 2), nearest[0])
