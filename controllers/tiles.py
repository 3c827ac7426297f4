"""A prompt's images as tiles for the tower, and the positions that those take among its tokens."""

import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.caches import lru_by_bytes
from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.image_processors import placeholder_token
from megaroll.controllers import image_prompts, pictures
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.models.architecture import Architecture, Vision

logger = logging.getLogger(__name__)

CACHE_BYTES = 512 << 20  # of processed pixels; an evicted image is processed again when a step needs it
# Idefics3's markers.
_FRAME = "<fake_token_around_image>"
_WHOLE = "<global-img>"


class Tiles(NamedTuple):
    """The tiles of one image."""

    keys: tuple[bytes, ...]  # a digest of each tile's pixels
    grid: tuple[int, int] | None  # the rows and columns that Idefics3 spells out in the prompt
    pixels: Callable[[], Tensor]  # [tiles, 3, height, width]


class _Processed(NamedTuple):
    pixels: Tensor
    tiles: Tiles
    num_bytes: int  # including the picture, which `tiles` keeps alive


class ImageDict(dict[str, Any]):
    """The tensors of some images, which it remembers until it is edited.

    They must not be inference tensors, which lack the version counter that `unedited` reads.
    """

    def __init__(self, images: list[Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self._images = images
        self._originals = dict(self)

    @property
    def unedited(self) -> list[Any] | None:
        """The images that it was made of, unless a tensor has been replaced or written to."""
        same = all(not tensor._version and self.get(name) is tensor for name, tensor in self._originals.items())
        return self._images if same else None

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class TileReader:
    """`processor` is an image processor of transformers, or any function from a Pillow image to its tiles."""

    def __init__(self, architecture: Architecture, tokenizer: Any, processor: Any) -> None:
        assert isinstance(architecture.vision, Vision)
        self.processor = getattr(processor, "image_processor", processor)
        if not callable(self.processor):
            raise InvalidInputError(f"A {type(processor).__name__} is no image processor; pass one of transformers'.")
        self._vision = architecture.vision
        self._learned_positions = architecture.learned_positions
        self._shape = (3, self._vision.image_height, self._vision.image_width)
        self._text = Tokenizer(tokenizer)
        self.token = self._vision.image_token
        self.spelled_token = placeholder_token(tokenizer)
        self.aliases = {token for token in (self.token, Vision.image_token, self.spelled_token) if token is not None}
        self._cache: MutableMapping[bytes, _Processed] = lru_by_bytes(CACHE_BYTES, lambda entry: entry.num_bytes)
        self._lock = threading.Lock()
        self._ignored_settings: set[str] = set()

    def expand(
        self, tokens: list[int], images: Any, max_length: int | None = None, from_text: bool = False
    ) -> tuple[list[int], list[Tiles]]:
        """Expand each image's placeholder token to one for each of its embeddings, unless `tokens` are expanded."""
        tokens = [self.token if token in self.aliases else token for token in tokens]
        count = tokens.count(self.token)
        if image_prompts.is_image_dict(images):
            tiles = self.of_dict(images)
        else:
            tiles = self._read_all(images, count, max_length)
        is_expanded = count == self._vision.tokens_per_tile * sum(len(image.keys) for image in tiles)
        if is_expanded and not (from_text and count == len(tiles)):
            return tokens, tiles
        if count != len(tiles):
            raise image_prompts.mismatch(count, len(tiles))
        expanded = list[int]()
        each = iter(tiles)
        for token in tokens:
            expanded += self._spelled_out(next(each)) if token == self.token else [token]
        return expanded, tiles

    def placeholders(self, tokens: list[int], tiles: list[Tiles]) -> list[MultimodalPlaceholder]:
        """One multimodal placeholder for each tile. `tokens` and `tiles` are the results of `expand`."""
        size = self._vision.tokens_per_tile
        found = []
        start = 0
        for image in tiles:
            for index, key in enumerate(image.keys):
                start = tokens.index(self.token, start)
                if tokens[start : start + size] != [self.token] * size:
                    raise image_prompts.mismatch(tokens.count(self.token), len(tiles))
                # In Megatron's LLaVAModel a whole image takes one learned position.
                num_positions = 1 if index == 0 else 0
                position_delta = size - num_positions if self._learned_positions else 0
                found.append(
                    MultimodalPlaceholder(start, size, key, functools.partial(_tile, image, index), position_delta)
                )
                start += size
        return found

    def image_dict(self, tiles: list[Tiles]) -> ImageDict:
        """`pixel_values` [tiles, 3, height, width] and `num_tiles` [images]."""
        with torch.inference_mode(False):
            pixels = torch.cat([torch.empty(0, *self._shape, device="cpu"), *(image.pixels() for image in tiles)])
            counts = torch.tensor([len(image.keys) for image in tiles], dtype=torch.int32, device="cpu")
        return ImageDict(tiles, {"pixel_values": pixels, "num_tiles": counts})

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    def _read_all(self, images: Any, placeholders: int, max_length: int | None) -> list[Tiles]:
        images = image_prompts.as_images(images)
        size = self._vision.tokens_per_tile
        if placeholders != len(images) and (placeholders % size or placeholders < size * len(images)):
            raise image_prompts.mismatch(placeholders, len(images))
        tiles = []
        length = 0
        for number, (image, is_video, settings) in enumerate(map(image_prompts.unpacked, images), 1):
            if is_video:
                raise InvalidInputError("This model takes no video; pass some of its frames as images.")
            try:
                self._ignore(settings)
                tiles.append(self._processed(pictures.read(image)).tiles)
            except InvalidInputError as error:
                raise InvalidInputError(f"Cannot use image {number}{pictures.label(image)}: {error}") from error
            length += size * len(tiles[-1].keys)
            if max_length and length > max_length:
                raise InvalidInputError(
                    f"The prompt's images take {length:,} tokens or more, but max_length is {max_length:,}; "
                    "send fewer, cut them into fewer tiles with processor_options, or raise max_length."
                )
        return tiles

    def _ignore(self, settings: Mapping[str, Any]) -> None:
        """Chats that were written for Qwen-VL run on any model, so its settings get one warning and no error."""
        checks.known_names("setting of an image", settings, image_prompts.SETTINGS)
        with self._lock:
            new = sorted(settings.keys() - self._ignored_settings)
            self._ignored_settings.update(new)
        if new:
            logger.warning(
                "This model cuts images into tiles of one size, and ignores an image's %s; "
                "set the number of tiles with processor_options (--processor-option).",
                " and ".join(new),
            )

    def _processed(self, picture: pictures.Picture) -> _Processed:
        with self._lock:
            if picture.digest in self._cache:
                return self._cache[picture.digest]
        pixels, grid = self._process(picture.rgb())
        tiles = Tiles(_keys(pixels), grid, lambda: self._processed(picture).pixels)
        entry = _Processed(pixels, tiles, pixels.nbytes + picture.num_bytes)
        with self._lock:
            self._cache[picture.digest] = entry
        return entry

    def _process(self, image: Any) -> tuple[Tensor, tuple[int, int] | None]:
        has_grid = hasattr(self.processor, "do_image_splitting")
        try:
            made = self.processor(image, **{"return_row_col_info": True, "do_pad": False} if has_grid else {})
            pixels = np.asarray(made["pixel_values"] if isinstance(made, Mapping) else made, dtype=np.float32)
        except Exception as error:
            raise InvalidInputError(f"the image processor failed ({error!r:.200}); check its settings.") from error
        grid = (int(made["rows"][0][0]), int(made["cols"][0][0])) if has_grid else None
        return self._as_tiles(torch.from_numpy(pixels)), grid

    def _as_tiles(self, pixels: Tensor) -> Tensor:
        if pixels.shape[-3:] != self._shape:
            raise InvalidInputError(
                f"pixel_values has shape {list(pixels.shape)}, but the tower takes tiles of {list(self._shape)}; "
                "change the image processor's size."
            )
        return pixels.reshape(-1, *self._shape).contiguous()

    def of_dict(self, given: Mapping[str, Any]) -> list[Tiles]:
        if isinstance(given, ImageDict) and given.unedited is not None:
            return given.unedited
        try:
            pixels = torch.as_tensor(given["pixel_values"]).detach().to("cpu", torch.float32, copy=True)
            counts = None if given.get("num_tiles") is None else torch.as_tensor(given["num_tiles"]).flatten().tolist()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidInputError(f"pixel_values and num_tiles must be tensors ({error}).") from error
        pixels = self._as_tiles(pixels)
        counts = [1] * len(pixels) if counts is None else counts
        if sum(counts) != len(pixels) or not all(isinstance(count, int) and count > 0 for count in counts):
            raise InvalidInputError(
                f"num_tiles is {counts!r:.60}, but pixel_values has {len(pixels)} tiles; correct it."
            )
        return [Tiles(_keys(part), None, part.detach) for part in pixels.split(counts)]

    def _spelled_out(self, image: Tiles) -> list[int]:
        run = [self.token] * self._vision.tokens_per_tile
        if image.grid is None:
            return run * len(image.keys)
        # Idefics3 marks each tile with its place, a line for each row, and then the whole image after a blank line.
        (rows, columns) = image.grid
        marks = []
        tokens = list[int]()
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                line_break = "\n" if column == 1 and row > 1 else ""
                marks.append(f"{line_break}{_FRAME}<row_{row}_col_{column}>")
        marks.append(("\n\n" if marks else "") + _FRAME + _WHOLE)
        for mark in marks:
            tokens += self._text.encode(mark, False) + run
        return tokens + self._text.encode(_FRAME, False)


def _keys(pixels: Tensor) -> tuple[bytes, ...]:
    return tuple(hashlib.sha256(tile.numpy().data).digest() for tile in pixels)


def _tile(image: Tiles, index: int) -> Tensor:
    return image.pixels()[index].clone()  # a view would be sent to other ranks with all its siblings
