"""A call's arguments as requests. A bad prompt becomes a failed request; a bad argument raises."""

import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from megaroll.base.errors import Failure, FailureKind, InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams, from_megatron, megatron_max_tokens
from megaroll.controllers.request import Request
from megaroll.controllers.text import TextGenerationController
from megaroll.engines.lora.library import AdapterLibrary

Samples = list[Request]  # of one prompt, or a family to score
# From the request's controller: the prompt's tokens and, when scoring, the continuation's.
Tokenize = Callable[[Any], tuple[list[int], list[int] | None]]


class Intake:
    window: int | None = None  # prompts of a long run whose requests are made at once, if not all
    params_class: type = SamplingParams

    def __init__(
        self, controller: TextGenerationController, max_length: int, new_id: Callable[[], int], adapters: AdapterLibrary
    ) -> None:
        self._controller, self.max_length, self._new_id = controller, max_length, new_id
        self.adapters = adapters

    @staticmethod
    def check_controller(controller: TextGenerationController) -> None:
        controller.model.architecture.require_text("a text engine")

    def is_params(self, given: Any) -> bool:
        """Megatron's own class serves too."""
        return isinstance(given, SamplingParams) or hasattr(given, "num_tokens_to_generate")

    def params_for_each(self, given: Any, count: int) -> list[Any]:
        each = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(each) != count:
            raise InvalidInputError(
                f"There are {len(each)} sampling_params for {count} prompts; pass one, or one for each."
            )
        for params in each:
            if not (params is None or self.is_params(params)):
                wanted = self.params_class.__name__
                raise InvalidInputError(f"sampling_params must be {wanted}, not a {type(params).__name__}.")
        default = self.params_class()
        return [params or default for params in each]

    def for_generating(
        self, prompt: Any, given: Any, index: int, seed: int, streamed: bool, settings: dict[str, Any]
    ) -> Samples:
        def tokenize(controller: TextGenerationController) -> tuple[list[int], None]:
            tokens = controller.tokenize_prompt(prompt, max_length=self.max_length, **settings)
            return self._begun(tokens, given), None

        return self._samples(prompt, tokenize, given, index, seed, streamed)

    def for_scoring(
        self, prompt: Any, continuation: Any, params: SamplingParams, index: int, settings: dict[str, Any]
    ) -> Samples:
        def tokenize(controller: TextGenerationController) -> tuple[list[int], list[int]]:
            return controller.tokenize_pair(prompt, continuation, max_length=self.max_length, **settings)

        return self._samples(prompt, tokenize, params, index, 0, False)

    def continued(self, prompt: Any, tokens: list[int]) -> Any:
        """What to pass as the prompt, to go on from `tokens`, which start with those of `prompt`."""
        return tokens

    def with_encoder_prompt(self, prompt: Any, encoder_prompt: Any) -> Any:
        """What to pass as the prompt, for those two arguments of `scheduler.add_request`."""
        if encoder_prompt is not None:
            raise InvalidInputError("This is a text model, which takes no encoder_prompt; leave it out.")
        return prompt

    def controller_for(self, given: Any) -> Any:
        """One that knows the tokens that the request's adapter adds."""
        lora = getattr(given, "lora", None)
        return self.adapters.controller_for(None if lora is None else self.adapters.use(lora))

    def _begun(self, tokens: list[int], given: Any) -> list[int]:
        """With the first token that Megatron's `add_BOS` asks for."""
        return self._controller.with_bos(tokens, getattr(given, "add_BOS", None) or None)

    def _samples(self, prompt: Any, tokenize: Tokenize, given: Any, index: int, seed: int, streamed: bool) -> Samples:
        params = given if isinstance(given, SamplingParams) else SamplingParams()
        shared = {"prompt": prompt, "prompt_index": index, "arrival_time": time.time()}
        samples = [
            Request(request_id=self._new_id(), sampling_params=params, sample_index=sample, **shared)
            for sample in range(params.n)
        ]
        try:
            adapter = None if params.lora is None else self.adapters.use(params.lora)
            controller = self.adapters.controller_for(adapter)
            tokens, continuation = tokenize(controller)
            if not isinstance(given, SamplingParams):
                params = from_megatron(given, len(tokens))
                continuation = [] if megatron_max_tokens(given, len(tokens)) == 0 else continuation
            for request in samples:
                request.prompt_tokens, request.sampling_params = list(tokens), params
                controller.start(request, seed, self.max_length, streamed, continuation)
                if adapter is not None:
                    request.decoding.set_adapter(adapter)
                if continuation == [] and not (params.prompt_logprobs and len(tokens) > 1):
                    request.close("stop")
        except InvalidInputError as error:
            for request in samples:
                request.close("error", Failure(FailureKind.INVALID_INPUT, str(error)))
        return samples


def tokenizer_settings(add_special_tokens: bool, chat_template_kwargs: Any, tools: Any) -> dict[str, Any]:
    if not isinstance(chat_template_kwargs or {}, dict):
        raise InvalidInputError("chat_template_kwargs must be a dict.")
    chat = dict(chat_template_kwargs or {}) | ({"tools": tools} if tools else {})
    return {"add_special_tokens": add_special_tokens, "chat_settings": chat}


def pairs(prompts: Any, continuations: Any) -> list[tuple[Any, Any]]:
    firsts, seconds = prompt_forms.as_list(prompts), prompt_forms.as_list(continuations, "continuations")
    if len(firsts) != len(seconds):
        raise InvalidInputError(f"There are {len(seconds)} continuations for {len(firsts)} prompts; pass one for each.")
    return list(zip(firsts, seconds, strict=True))


def fingerprint(groups: Iterable[Samples]) -> bytes:
    """Equal on two ranks if they made the same call."""
    digest = hashlib.blake2b()
    for request in (request for group in groups for request in group if request.sample_index == 0):
        params = vars(request.sampling_params) | {"logits_processor": None}
        decoding = request.decoding
        parts = (request.prompt_index, request.prompt_tokens, decoding.continuation, decoding.streamed, params)
        digest.update(repr((parts, decoding.salts)).encode())
    return digest.digest()
