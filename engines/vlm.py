"""The vision-language engine: the text engine, whose requests also carry their images' tiles."""

from collections.abc import Generator
from typing import Any

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.controllers.image_prompts import multimodal_prompts
from megaroll.controllers.request import Request
from megaroll.controllers.vlm import VLMTextGenerationController
from megaroll.engines.frontend.image_intake import ImageIntake
from megaroll.engines.frontend.streaming import Chunk
from megaroll.engines.text import Parts, TextEngine


class VLMEngine(TextEngine):
    """`images` has an entry for each prompt: None, an image or a list of them. A bare image goes with every prompt.

    An image is a Pillow image, a path, bytes or an array. Chat messages may hold their own.
    """

    text_generation_controller: VLMTextGenerationController
    _parts = Parts(intake=ImageIntake)

    def __init__(
        self,
        text_generation_controller: VLMTextGenerationController,
        max_batch_size: int | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(text_generation_controller, VLMTextGenerationController):
            raise UnsupportedError("VLMEngine needs a VLMTextGenerationController; for text alone, use TextEngine.")
        if options.get("processor_options") is not None:
            raise InvalidInputError("The controller has its image processor already; set the options on that.")
        super().__init__(text_generation_controller, max_batch_size, random_seed, **options)

    def generate(  # type: ignore[override]
        self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any
    ) -> list[Request]:
        """`TextEngine.generate`, with images. A bad image fails its prompt alone."""
        each = multimodal_prompts(prompts, images)
        return super().generate(each, common_inference_params=common_inference_params, **arguments)

    def score(self, prompts: Any, continuations: Any, images: Any = None, **arguments: Any) -> list[Request]:
        """`TextEngine.score`, with the prompts' images."""
        return super().score(multimodal_prompts(prompts, images), continuations, **arguments)

    def stream(  # type: ignore[override]
        self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any
    ) -> Generator[Chunk, None, None]:
        """`TextEngine.stream`, with images."""
        each = multimodal_prompts(prompts, images)
        return super().stream(each, common_inference_params=common_inference_params, **arguments)

    def astream(self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any) -> Any:
        """`TextEngine.astream`, with images."""
        return super().astream(prompts, images=images, common_inference_params=common_inference_params, **arguments)

    def reset_prefix_cache(self) -> None:
        """Also forgets the images that have been processed and encoded."""
        super().reset_prefix_cache()
        self.text_generation_controller.tiles.forget()
        with self._driver.paused():
            self._driver.loop.runner.encoder_cache.forget()
