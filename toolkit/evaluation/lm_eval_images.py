"""The images of lm-eval's tasks. A request brings them as `visual`, and its text has `<image>` for each."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.image_processors import PLACEHOLDER, placeholder_token
from megaroll.controllers import image_prompts, pictures
from megaroll.controllers.vlm import VLMTextGenerationController


def images_of(request: Any) -> list[Any]:
    extras = request.args[2] if len(request.args) > 2 else {}
    if extras.get("audio"):
        raise InvalidInputError("The task has audio, which the lm-eval back end does not take.")
    return image_prompts.as_images(extras.get("visual"))


def tokenize(controller: Any, text: str, images: list[Any], add_special_tokens: bool) -> list[int]:
    """With one placeholder for each image, which the engine expands."""
    if not isinstance(controller, VLMTextGenerationController):
        raise InvalidInputError("The task has images, but this is a text model; choose another task.")
    return controller.tokenize_text(controller.with_images(text, images)[0], add_special_tokens=add_special_tokens)


def with_image_parts(messages: list[Any], tokenizer: Any) -> list[Any]:
    """As lm-eval's `hf-multimodal` does, for a template that writes the placeholders, and spaces them its own way."""
    if placeholder_token(tokenizer) is None or "image" not in str(getattr(tokenizer, "chat_template", "")):
        return messages

    def parts(text: str) -> list[dict[str, str]]:
        each = [
            part for piece in text.split(PLACEHOLDER) for part in ({"type": "image"}, {"type": "text", "text": piece})
        ]
        return [part for part in each[1:] if part.get("text") != ""]

    return [each | {"content": parts(each["content"])} if PLACEHOLDER in each["content"] else each for each in messages]


def checked_digests(images: Any) -> list[str]:
    """Raises if one cannot be decoded."""
    digests = []
    for image in image_prompts.as_images(images):
        try:
            picture = pictures.read(image)
            picture.rgb()
        except InvalidInputError as error:
            raise InvalidInputError(f"cannot use the image{pictures.label(image)}: {error}") from None
        digests.append(picture.digest.hex())
    return digests


def without_images(value: Any) -> Any:
    """A row as it is hashed: the text of a Pillow image has its address."""
    if isinstance(value, Mapping):
        return {name: without_images(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(without_images, value))
    return None if isinstance(value, Image) else value
