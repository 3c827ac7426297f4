"""The vision-language engine: the text engine, whose requests also carry their images' tiles."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.controllers import image_prompts
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.image_prompts import Illustrated, illustrated
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Insert, Request
from megaroll.controllers.vlm import VLMTextGenerationController
from megaroll.engines import intake
from megaroll.engines.intake import Intake, Samples
from megaroll.engines.streaming import Chunk
from megaroll.engines.text import TextEngine

WINDOW = 1024  # prompts of a long run whose images are held at once


class VLMEngine(TextEngine):
    """`images` has an entry for each prompt: None, an image or a list of them. A bare image goes with every prompt.

    An image is a Pillow image, a path, bytes or an array. Chat messages may hold their own.
    """

    text_generation_controller: VLMTextGenerationController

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
        self._intake = _ImageIntake(
            text_generation_controller, self.max_length, self.scheduler.get_new_request_id, self._adapters
        )

    def generate(
        self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any
    ) -> list[Request]:
        """`TextEngine.generate`, with images. A bad image fails its prompt alone."""
        each = illustrated(prompts, images)
        return super().generate(each, common_inference_params=common_inference_params, **arguments)

    def score(self, prompts: Any, continuations: Any, images: Any = None, **arguments: Any) -> list[Request]:
        """`TextEngine.score`, with the prompts' images."""
        return super().score(illustrated(prompts, images), continuations, **arguments)

    def stream(
        self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any
    ) -> Generator[Chunk, None, None]:
        """`TextEngine.stream`, with images."""
        each = illustrated(prompts, images)
        return super().stream(each, common_inference_params=common_inference_params, **arguments)

    def astream(self, prompts: Any, images: Any = None, common_inference_params: Any = None, **arguments: Any) -> Any:
        """`TextEngine.astream`, with images."""
        return super().astream(prompts, images=images, common_inference_params=common_inference_params, **arguments)

    def reset_prefix_cache(self) -> None:
        """Also forgets the images that have been processed and encoded."""
        super().reset_prefix_cache()
        self.text_generation_controller.tiles.forget()
        with self._driver.paused():
            self._driver.loop.runner.inserter.forget()

    def _generate_as_finished(
        self,
        prompts: Any,
        sampling_params: Any,
        *,
        indexes: Sequence[int] | None = None,
        images: Any = None,
        **settings: Any,
    ) -> Iterator[Samples]:
        prompts, call = list(illustrated(prompts, images)), self._num_calls
        params, indexes = intake.params_for_each(sampling_params, len(prompts)), indexes or range(len(prompts))
        for start in range(0, max(1, len(prompts)), WINDOW):
            part, self._num_calls = slice(start, start + WINDOW), call  # for their seeds, the windows are one call
            yield from super()._generate_as_finished(prompts[part], params[part], indexes=indexes[part], **settings)

    def _accept(self, prompt: Any, tokens: Any, encoder_prompt: Any, params: Any, streamed: bool) -> Request:
        given = Illustrated(prompt if tokens is None else tokens, encoder_prompt)
        request = super()._accept(prompt, given, None, params, streamed)
        request.encoder_prompt = encoder_prompt
        return request


class _ImageIntake(Intake):
    _controller: VLMTextGenerationController

    def for_generating(
        self, prompt: Any, given: Any, index: int, seed: int, streamed: bool, settings: dict[str, Any]
    ) -> Samples:
        def tokenize(prompt: Any, images: Any) -> tuple[list[int], None, Any]:
            tokens, images = self._controller_for(given).tokenize_prompt(
                prompt, images, max_length=self._max_length, **settings
            )
            return self._begun(tokens, given), None, images

        return self._with_images(prompt, tokenize, given, index, seed, streamed)

    def for_scoring(
        self, prompt: Any, continuation: Any, params: SamplingParams, index: int, settings: dict[str, Any]
    ) -> Samples:
        controller = self._controller

        def tokenize(prompt: Any, images: Any) -> tuple[list[int], list[int], Any]:
            prompt, images = controller.with_images(prompt, images, settings.get("chat_settings"))
            tokens, ending = controller.tokenize_pair(prompt, continuation, max_length=self._max_length, **settings)
            if controller.tiles.token in ending:
                raise InvalidInputError("The continuation has an image placeholder; move the image to the prompt.")
            from_text = isinstance(prompt, str) or prompt_forms.is_chat(prompt)
            tokens, tiles = controller.tiles.expand(tokens, images, self._max_length, from_text)
            return tokens, ending, controller.tiles.image_dict(tiles)

        return self._with_images(prompt, tokenize, params, index, 0, False)

    def continued(self, prompt: Any, tokens: list[int]) -> Any:
        return Illustrated(
            tokens, image_prompts.from_chat(prompt, [], True)[1] if prompt_forms.is_chat(prompt) else None
        )

    def _with_images(
        self, given: Any, tokenize: Callable[[Any, Any], tuple[list[int], list[int] | None, Any]], *rest: Any
    ) -> Samples:
        given, reader = given if isinstance(given, Illustrated) else Illustrated(given), self._controller.tiles
        inserts: list[Insert] = []

        def tokens_and_continuation() -> tuple[list[int], list[int] | None]:
            tokens, continuation, image_dict = tokenize(given.prompt, given.images)
            tokens, tiles = reader.expand(tokens, image_dict, self._max_length)
            inserts.extend(reader.inserts(tokens, tiles))
            return tokens, continuation

        samples = self._samples(given.prompt, tokens_and_continuation, *rest)
        for request in samples:
            for insert in inserts if request.finish_reason is None else ():
                request.decoding.add_insert(insert)
        return samples
