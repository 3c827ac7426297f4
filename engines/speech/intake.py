"""Turns texts and their voice references into requests."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from megaroll.base.errors import Failure, FailureKind, InvalidInputError, UnsupportedError
from megaroll.controllers.speech.controller import SpeechController
from megaroll.controllers.speech.params import SpeechParams, VoiceReference
from megaroll.controllers.speech.request import SpeechRequest, Voice
from megaroll.engines.frontend.intake import Intake, Params, RequestGroup, TokenizerSettings


class SpeechPrompt(NamedTuple):
    """A text with its VoiceReference; or, from `scheduler.add_request`, tokens with their Voice."""

    text: Any
    reference: Any
    tokenized: bool = False


def speech_prompts(texts: Any, references: Any) -> list[SpeechPrompt]:
    """A bare text is a list of one, and a bare reference goes with every text."""
    if isinstance(texts, bytes | dict | set) or not isinstance(texts, Iterable):
        raise InvalidInputError(f"texts must be a string or a list of them, not a {type(texts).__name__}.")
    texts = [texts] if isinstance(texts, str) else list(texts)
    if isinstance(references, VoiceReference | None):
        references = [references] * len(texts)
    if not isinstance(references, list | tuple):
        raise InvalidInputError(f"references must be a VoiceReference or a list, not a {type(references).__name__}.")
    if len(references) != len(texts):
        raise InvalidInputError(
            f"There are {len(references)} references for {len(texts)} texts; pass one, or one for each."
        )
    return list(map(SpeechPrompt, texts, references))


class SpeechIntake(Intake):
    window = 256
    params_class = SpeechParams
    _controller: SpeechController

    @staticmethod
    def check_controller(controller: object) -> None:
        if not isinstance(controller, SpeechController):
            raise UnsupportedError("SpeechEngine needs the text_generation_controller of a loaded speech model.")

    def is_params(self, given: object) -> bool:
        return isinstance(given, SpeechParams)

    def for_generating(
        self, prompt: object, given: Params, index: int, seed: int, streamed: bool, settings: TokenizerSettings
    ) -> RequestGroup:
        assert isinstance(prompt, SpeechPrompt) and isinstance(given, SpeechParams)
        controller = self._controller
        request = SpeechRequest(
            request_id=self._scheduler.get_new_request_id(),
            sampling_params=given,
            prompt=prompt.text,
            prompt_index=index,
            arrival_time=time.time(),
        )
        try:
            if prompt.tokenized:
                request.prompt_tokens = controller.check_prompt(prompt.text, prompt.reference)
                request.voice = prompt.reference
            else:
                tokenized = controller.tokenize_prompt(prompt.text, prompt.reference, max_length=self.max_length)
                request.prompt_tokens, request.voice = tokenized
            controller.start_speaking(request, seed, self.max_length, streamed)
        except InvalidInputError as error:
            request.close("error", Failure(FailureKind.INVALID_INPUT, str(error)))
        except UnsupportedError as error:  # the extra that reads recordings is not installed
            request.close("error", Failure(FailureKind.UNSUPPORTED, str(error)))
        return [request]

    def with_encoder_prompt(self, prompt: object, encoder_prompt: object) -> SpeechPrompt:
        tokenized = not isinstance(prompt, str)
        if tokenized and not isinstance(encoder_prompt, Voice | None):
            raise InvalidInputError("With prompt_tokens, encoder_prompt must be the second result of tokenize_prompt.")
        return SpeechPrompt(prompt, encoder_prompt, tokenized)
