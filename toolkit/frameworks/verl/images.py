"""verl's images. Its trainer sees only what its processor made of them, so rollouts use that processor too."""

from collections.abc import Callable, Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError


def image_dict(inputs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Of a processor's outputs, those that describe the images."""
    if inputs and any(name in inputs for name in ("pixel_values_videos", "input_features")):
        raise UnsupportedError("megaroll takes images from verl, but no video or audio; leave those out of the data.")
    if not inputs or "pixel_values" not in inputs:
        return None
    return {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}


def processed(images: list[Any], processor: Any, options: Mapping[str, Any] | None) -> Any:
    """Where verl has no processor for the model, the engine uses its own."""
    if processor is None:
        return images
    return image_dict(processor.image_processor(images, **{"return_tensors": "pt", **(options or {})}))


def new_processor(load: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    """verl's `hf_processor`, for a newer transformers than verl pins.

    verl's agent loop gets the trainer's pixels from a text without its special tokens, and so without the placeholders
    that transformers now counts. verl turns that check off for Gemma 4. The engine and the training pass both count.
    """
    if (processor := load(*arguments, **more)) is not None:
        processor.validate_inputs = _accept
    return processor


def _accept(*_: object, **__: object) -> None:
    pass
