"""Prompts with images to requests."""

import copy
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.image_processors import PLACEHOLDER
from megaroll.controllers import image_prompts, pictures, prompts, videos
from megaroll.controllers.chat.messages import joined
from megaroll.controllers.chat.turns import tokens_after_turn
from megaroll.controllers.frames import FrameReader
from megaroll.controllers.request import Request
from megaroll.controllers.text import TextGenerationController
from megaroll.controllers.tiles import TileReader
from megaroll.models.architecture import Architecture, NativeVision
from megaroll.models.language_model import LanguageModel
from megaroll.models.vision.model import VisionLanguageModel

Reader = TileReader | FrameReader


def new_reader(architecture: Architecture, tokenizer: Any, processor: Any) -> Reader:
    if isinstance(architecture.vision, NativeVision):
        return FrameReader(architecture.vision, tokenizer, processor)
    return TileReader(architecture, tokenizer, processor)


def with_files(reply: Any) -> Any:
    """An environment's reply, with each image and video as the bytes of a file, which no later edit can change."""

    def part_with_file(part: Any) -> Any:
        found = image_prompts.named_in([{"content": [part]}])
        if not found or found[0] is None:
            return part
        file = _as_file(found[0])
        return {"type": "video" if "video" in file else "image", **file}

    def message_with_files(message: Any) -> Any:
        has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        return {**message, "content": list(map(part_with_file, message["content"]))} if has_parts else message

    if isinstance(reply, Image):
        reply = {"role": "user", "content": [{"type": "image", "image": reply}]}
    return list(map(message_with_files, reply)) if prompts.is_chat(reply) else message_with_files(reply)


def _as_file(given: Any) -> dict[str, Any]:
    source, is_video, settings = image_prompts.unpacked(given)
    if not is_video:
        return {"image": pictures.read(source).as_file(), **settings}
    content = videos.read(source).content
    return {"video": content if isinstance(content, bytes) else [each.as_file() for each in content], **settings}


class VLMTextGenerationController(TextGenerationController):
    """`image_processor` is transformers', a function from a Pillow image to its tiles, or None for the model's own."""

    def __init__(self, model: LanguageModel, tokenizer: Any, image_processor: Any = None) -> None:
        super().__init__(model, tokenizer)
        if not isinstance(model, VisionLanguageModel):
            raise UnsupportedError("This model has no vision tower; use TextGenerationController.")
        if image_processor is None:
            image_processor = image_processors.build(model.vision, model.image_settings)
        self.tiles = new_reader(model.architecture, tokenizer, image_processor)
        self.image_processor = self.tiles.processor
        if isinstance(self.tiles, FrameReader):
            model.max_frame_tokens = max(model.max_frame_tokens, self.tiles.max_frame_tokens)

    def tokenize_prompt(  # type: ignore[override]
        self, prompt: Any, image: Any = None, *, add_BOS: bool | None = None, **settings: Any
    ) -> tuple[list[int], dict[str, Any]]:
        """The tokens, with a placeholder for each image embedding, and the dict to pass as `encoder_prompt`.

        `image` is None, one image, a list of images, or a dict like the one returned.
        """
        tokens, tiles = self.tokens_and_tiles(prompt, image, add_BOS, **settings)
        return tokens, self.tiles.image_dict(tiles)

    def tokens_and_tiles(
        self, prompt: Any, image: Any, add_BOS: bool | None = None, **settings: Any
    ) -> tuple[list[int], list[Any]]:
        """`tokenize_prompt`, with the images as the reader has them, and no copy of their pixels."""
        prompt, images = self.with_images(prompt, image, settings.get("chat_settings"))
        tokens = self.with_bos(self.tokenize_text(prompt, **settings), add_BOS)
        from_text = isinstance(prompt, str) or prompts.is_chat(prompt)
        return self.tiles.expand(tokens, images, settings.get("max_length"), from_text)

    def next_turn_with_images(
        self, prompt: Any, last_token: int, messages: Any, chat_settings: Mapping[str, Any]
    ) -> tuple[list[int], list[Any]]:
        """`tokenize_next_turn`, and the images of `messages`."""

        def render_chat(chat: Any, **settings: Any) -> str:
            return self._text.render_chat(self.with_images(chat, None, settings)[0], **settings)

        def encode(piece: str, **_: Any) -> list[int]:
            return self.tokenize_text(piece or [], add_special_tokens=False)

        images = image_prompts.named_in(messages)
        text = copy.copy(self._text)
        vars(text).update(render_chat=render_chat, encode=encode)
        tokens = tokens_after_turn(text, prompt, last_token, messages, self._end_tokens, chat_settings)
        return self.tiles.expand(tokens, images, from_text=True)[0], images

    def with_images(self, prompt: Any, images: Any, chat_settings: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """A chat with placeholders in the form that its template takes, and all of the prompt's images."""
        is_dict = image_prompts.is_image_dict(images)
        images = images if is_dict else image_prompts.as_images(images)
        marker = self.tiles.marker if isinstance(self.tiles, FrameReader) else None
        if not prompts.is_chat(prompt):
            if marker is not None and images and isinstance(prompt, str):
                prompt = prompt.replace(PLACEHOLDER, marker(False))
            return prompt, images
        prompt = joined(prompt)
        template = (chat_settings or {}).get("chat_template") or getattr(self.tokenizer, "chat_template", None)
        as_parts = "image" in str(template)
        if not is_dict:
            return image_prompts.from_chat(prompt, images, as_parts, marker)
        return image_prompts.from_chat(prompt, list(self.tiles.of_dict(images)), as_parts, marker)[0], images

    def tokenize_text(self, prompt: Any, **settings: Any) -> list[int]:
        """Image placeholders become the model's image token, which may lie outside the vocabulary."""
        prompt = prompts.plain(prompt)
        token = self.tiles.token
        if prompts.is_chat(prompt):
            prompt = self._text.render_chat(prompt, **settings.get("chat_settings") or {})
            settings["add_special_tokens"] = False
        if isinstance(prompt, list | tuple):
            marks = [isinstance(each, int) and each in self.tiles.aliases for each in prompt]
            known = super().tokenize_text(
                [0 if mark else each for mark, each in zip(marks, prompt, strict=True)], **settings
            )
            return [token if mark else each for mark, each in zip(marks, known, strict=True)]
        if not isinstance(prompt, str) or self.tiles.spelled_token is not None or PLACEHOLDER not in prompt:
            return [token if each in self.tiles.aliases else each for each in super().tokenize_text(prompt, **settings)]
        # The tokenizer does not know the placeholder, so the text between them is tokenized piece by piece.
        first, *others = prompt.split(PLACEHOLDER)
        if len(others) > (most := settings.get("max_length") or len(others)):
            raise InvalidInputError(f"The prompt has {len(others):,} images but max_length is {most:,}; shorten it.")
        special = settings.pop("add_special_tokens", True)
        tokens = (
            super().tokenize_text(first, add_special_tokens=special, **settings)
            if first
            else self._text.encode("", special)
        )
        for piece in others:
            tokens += [token, *super().tokenize_text(piece or [], add_special_tokens=False, **settings)]
        return tokens

    def detokenize(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        return super().detokenize([token for token in prompts.plain(tokens) if token >= 0], skip_special_tokens)

    def start(self, request: Request, *arguments: Any, **more: Any) -> None:
        tokens = request.prompt_tokens
        request.prompt_tokens = [max(token, 0) for token in tokens]  # the detokenizer reads the prompt's end
        try:
            super().start(request, *arguments, **more)
        finally:
            request.prompt_tokens = tokens
