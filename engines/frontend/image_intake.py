"""Turns prompts with images into requests, with a multimodal placeholder for each of the images' tiles."""

from collections.abc import Callable, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import image_prompts
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.controllers.text import TextGenerationController
from megaroll.controllers.vlm import VLMTextGenerationController as Controller
from megaroll.engines.frontend.intake import Intake, Params, RequestGroup, TokenizerSettings

# Given a controller, a prompt and its images, returns the prompt's tokens, any continuation's, and the tiles.
_Tokenize = Callable[[Controller, Any, Any], tuple[list[int], list[int] | None, Any]]


class ImageIntake(Intake):
    window = 1024

    def for_generating(
        self, prompt: object, given: Params, index: int, seed: int, streamed: bool, settings: TokenizerSettings
    ) -> RequestGroup:
        def tokenize(controller: Controller, prompt: Any, images: Any) -> tuple[list[int], None, Any]:
            if type(controller).tokenize_prompt is Controller.tokenize_prompt:  # its dict would copy all pixels
                tokens, tiles = controller.tokens_and_tiles(prompt, images, max_length=self.max_length, **settings)
            else:
                made = controller.tokenize_prompt(prompt, images, max_length=self.max_length, **settings)
                tokens, tiles = controller.tiles.expand(*made, self.max_length)
            return self._with_bos(tokens, given), None, tiles

        return self._with_images(prompt, tokenize, given, index, seed, streamed)

    def for_scoring(
        self, prompt: object, continuation: object, params: Params, index: int, settings: TokenizerSettings
    ) -> RequestGroup:
        def tokenize(controller: Controller, prompt: Any, images: Any) -> tuple[list[int], list[int], Any]:
            prompt, images = controller.with_images(prompt, images, settings.get("chat_settings"))
            tokens, ending = controller.tokenize_pair(prompt, continuation, max_length=self.max_length, **settings)
            if not {*controller.model.placeholder_tokens}.isdisjoint(ending):
                raise InvalidInputError("The continuation has an image placeholder; move the image to the prompt.")
            from_text = isinstance(prompt, str) or prompt_forms.is_chat(prompt)
            tokens, tiles = controller.tiles.expand(tokens, images, self.max_length, from_text)
            return tokens, ending, tiles

        return self._with_images(prompt, tokenize, params, index, 0, False)

    def continued(self, prompt: Any, tokens: list[int], images: Sequence[Any] = ()) -> MultimodalPrompt:
        return MultimodalPrompt(tokens, [*image_prompts.named_in(prompt), *images])

    def with_encoder_prompt(self, prompt: object, encoder_prompt: object) -> MultimodalPrompt:
        return MultimodalPrompt(prompt, encoder_prompt)

    def _with_images(
        self, prompt: object, tokenize: _Tokenize, given: Params, index: int, seed: int, streamed: bool
    ) -> RequestGroup:
        multimodal = prompt if isinstance(prompt, MultimodalPrompt) else MultimodalPrompt(prompt)
        placeholders: list[MultimodalPlaceholder] = []

        def tokens_and_continuation(controller: TextGenerationController) -> tuple[list[int], list[int] | None]:
            assert isinstance(controller, Controller)
            tokens, continuation, tiles = tokenize(controller, multimodal.prompt, multimodal.images)
            placeholders.extend(controller.tiles.placeholders(tokens, tiles))
            return tokens, continuation

        samples = self._samples(multimodal.prompt, tokens_and_continuation, given, index, seed, streamed)
        for request in samples:
            if request.finish_reason is None:
                for placeholder in placeholders:
                    request.decoding.add_placeholder(placeholder)
        return samples
