"""Prompts with images as requests, whose inserts are the images' tiles."""

from collections.abc import Callable
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import image_prompts
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.controllers.vlm import VLMTextGenerationController as Controller
from megaroll.engines.frontend.intake import Intake, Samples

# From a controller, a prompt and its images: the prompt's tokens, any continuation's, and the image dict.
_Tokenize = Callable[[Controller, Any, Any], tuple[list[int], list[int] | None, Any]]


class ImageIntake(Intake):
    window = 1024

    def for_generating(
        self, prompt: Any, given: Any, index: int, seed: int, streamed: bool, settings: dict[str, Any]
    ) -> Samples:
        def tokenize(controller: Controller, prompt: Any, images: Any) -> tuple[list[int], None, Any]:
            tokens, images = controller.tokenize_prompt(prompt, images, max_length=self.max_length, **settings)
            return self._begun(tokens, given), None, images

        return self._with_images(prompt, tokenize, given, index, seed, streamed)

    def for_scoring(
        self, prompt: Any, continuation: Any, params: SamplingParams, index: int, settings: dict[str, Any]
    ) -> Samples:
        def tokenize(controller: Controller, prompt: Any, images: Any) -> tuple[list[int], list[int], Any]:
            prompt, images = controller.with_images(prompt, images, settings.get("chat_settings"))
            tokens, ending = controller.tokenize_pair(prompt, continuation, max_length=self.max_length, **settings)
            if controller.tiles.token in ending:
                raise InvalidInputError("The continuation has an image placeholder; move the image to the prompt.")
            from_text = isinstance(prompt, str) or prompt_forms.is_chat(prompt)
            tokens, tiles = controller.tiles.expand(tokens, images, self.max_length, from_text)
            return tokens, ending, controller.tiles.image_dict(tiles)

        return self._with_images(prompt, tokenize, params, index, 0, False)

    def continued(self, prompt: Any, tokens: list[int]) -> Any:
        return MultimodalPrompt(
            tokens, image_prompts.from_chat(prompt, [], True)[1] if prompt_forms.is_chat(prompt) else None
        )

    def with_encoder_prompt(self, prompt: Any, encoder_prompt: Any) -> Any:
        return MultimodalPrompt(prompt, encoder_prompt)

    def _with_images(self, given: Any, tokenize: _Tokenize, *rest: Any) -> Samples:
        given = given if isinstance(given, MultimodalPrompt) else MultimodalPrompt(given)
        placeholders: list[MultimodalPlaceholder] = []

        def tokens_and_continuation(controller: Controller) -> tuple[list[int], list[int] | None]:
            tokens, continuation, image_dict = tokenize(controller, given.prompt, given.images)
            tokens, tiles = controller.tiles.expand(tokens, image_dict, self.max_length)
            placeholders.extend(controller.tiles.placeholders(tokens, tiles))
            return tokens, continuation

        samples = self._samples(given.prompt, tokens_and_continuation, *rest)
        for request in samples:
            for placeholder in placeholders if request.finish_reason is None else ():
                request.decoding.add_placeholder(placeholder)
        return samples
