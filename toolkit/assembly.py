"""The engine that suits a model, and the image processor that an engine and its trainer must share."""

import weakref
from collections.abc import Mapping
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints import image_processors
from megaroll.controllers.speech.controller import SpeechController
from megaroll.controllers.text import TextGenerationController
from megaroll.controllers.vlm import Reader, VLMTextGenerationController, new_reader
from megaroll.engines.speech.engine import SpeechEngine
from megaroll.engines.text import TextEngine
from megaroll.engines.vlm import VLMEngine
from megaroll.models.language_model import LanguageModel
from megaroll.models.speech.model import SpeechModel
from megaroll.models.vision.model import VisionLanguageModel

_readers: "weakref.WeakKeyDictionary[Any, Reader]" = weakref.WeakKeyDictionary()  # by a trainer's first chunk


def new_engine(model: LanguageModel, tokenizer: Any, options: Mapping[str, Any], trainer: Any = None) -> TextEngine:
    """All ranks must call."""
    options = dict(options)
    processor_options = options.pop("processor_options", None)
    if not isinstance(model, VisionLanguageModel):
        if processor_options:
            raise InvalidInputError("This model has no image processor; leave processor_options out.")
        if isinstance(model, SpeechModel):
            return SpeechEngine(SpeechController(model, tokenizer), **options)
        return TextEngine(TextGenerationController(model, tokenizer), **options)
    with model.ranks.together(model.ranks.world):
        processor = image_processors.build(model.vision, model.image_settings, processor_options)
        controller = VLMTextGenerationController(model, tokenizer, processor)
    if trainer is not None:
        _readers[trainer] = controller.tiles
    return VLMEngine(controller, **options)


def tile_reader(trainer: Any, inference_model: VisionLanguageModel) -> Reader:
    """That of the engine that was last attached to `trainer`, or else the model's own."""
    if trainer not in _readers:
        processor = image_processors.build(inference_model.vision, inference_model.image_settings)
        _readers[trainer] = new_reader(inference_model.architecture, inference_model.tokenizer, processor)
    return _readers[trainer]
