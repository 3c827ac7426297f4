"""Turns a call's arguments into requests. A bad prompt becomes a failed request, and a bad argument raises."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from megaroll.base import checks
from megaroll.base.errors import Failure, FailureKind, InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.params import SamplingParams, from_megatron, megatron_max_tokens
from megaroll.controllers.request import Request
from megaroll.controllers.sampling import derive_seed
from megaroll.controllers.speech.params import SpeechParams
from megaroll.controllers.text import TextGenerationController
from megaroll.engines.lora.library import AdapterLibrary
from megaroll.engines.scheduling import prefix_groups
from megaroll.engines.scheduling.scheduler import Scheduler
from megaroll.models.parallel.heartbeat import Cause

RequestGroup = list[Request]  # queued together: the samples of one prompt, or a shared-prefix group to score
Params = SamplingParams | SpeechParams  # a text engine also takes Megatron's SamplingParams in their place
# Given the request's controller, returns the prompt's tokens and, when scoring, the continuation's.
Tokenize = Callable[[TextGenerationController], tuple[list[int], list[int] | None]]


class TokenizerSettings(TypedDict, total=False):
    add_special_tokens: bool
    chat_settings: Mapping[str, object]  # for the chat template
    add_BOS: bool  # see `with_bos`; only to generate


class CallSettings(NamedTuple):
    """A call's keywords for the tokenizer. The last two hold for all prompts, or are lists with one for each."""

    add_special_tokens: bool = True
    chat_template_kwargs: Any = None
    tools: Any = None

    @property
    def varies(self) -> bool:
        return self._lists != (False, False)

    @property
    def _lists(self) -> tuple[bool, bool]:
        tools = self.tools if isinstance(self.tools, list | tuple) else ()
        tools_vary = any(isinstance(each, list | tuple | None) for each in tools)
        return isinstance(self.chat_template_kwargs, list | tuple), tools_vary

    def for_each(self, count: int) -> list[TokenizerSettings]:
        if not self.varies:
            return [tokenizer_settings(*self)] * count
        columns = []
        for name, given, is_list in zip(self._fields[1:], self[1:], self._lists, strict=True):
            if is_list and len(given) != count:
                raise InvalidInputError(f"{name} has {len(given)} entries for {count} prompts; pass one for each.")
            columns.append(given if is_list else [given] * count)
        return [tokenizer_settings(self.add_special_tokens, *each) for each in zip(*columns, strict=True)]


class Intake:
    """Prompts are typed `object` here, because they are the user's own values and have not been checked yet."""

    window = 4096  # how many samples of a long run a replica has in flight, unless its batches need more
    params_class: type[Params] = SamplingParams

    def __init__(
        self,
        controller: TextGenerationController,
        max_length: int,
        scheduler: Scheduler,
        adapters: AdapterLibrary,
        seed: int,
        seed_stream: int,
    ) -> None:
        """Replicas that serve different prompts have different values of `seed_stream`."""
        self.max_length = max_length
        self.adapters = adapters
        self.num_calls = 0  # a call's number is part of its seeds
        self._controller = controller
        self._scheduler = scheduler
        self._seed = seed
        self._seed_stream = seed_stream

    @staticmethod
    def check_controller(controller: TextGenerationController) -> None:
        controller.model.architecture.require_text("a text engine")

    def to_generate(
        self,
        prompts: object,
        params: object,
        settings: CallSettings,
        streamed: bool = False,
    ) -> list[RequestGroup]:
        """The samples of each prompt of a new call."""
        listed = prompt_forms.as_list(prompts)
        all_params = self.params_for_each(params, len(listed))
        all_settings = settings.for_each(len(listed))
        indexes = range(len(listed))
        seeds = self.new_seeds(indexes)
        each = zip(listed, all_params, indexes, seeds, [streamed] * len(listed), all_settings, strict=True)
        return [self.for_generating(*arguments) for arguments in each]

    def to_score(
        self,
        prompts: object,
        continuations: object,
        settings: CallSettings,
        temperature: float,
        top_logprobs: int,
        lora: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestGroup]:
        """A request for each pair of a prompt and its continuation, in groups that share a prefix."""
        temperature = checks.positive("temperature", temperature)
        given = pairs(prompts, continuations)
        base_params = SamplingParams(temperature=temperature, logprobs_mode="scaled", top_logprobs=top_logprobs)
        loras: list[Any] = list(lora) if isinstance(lora, list | tuple) else [lora] * len(given)
        if len(loras) != len(given):
            raise InvalidInputError(
                f"There are {len(loras)} adapters for {len(given)} pairs; pass one, or one for each."
            )
        singles = []
        all_settings = settings.for_each(len(given))
        for index, (pair, adapter) in enumerate(zip(given, loras, strict=True)):
            params = base_params if adapter is None else dataclasses.replace(base_params, lora=adapter)
            singles.append(self.for_scoring(*pair, params, index, all_settings[index]))
        limits = self._scheduler.limits
        if not limits.prefix_caching:
            return singles
        finished = [[request] for (request,) in singles if request.finish_reason is not None]
        runnable = [request for (request,) in singles if request.finish_reason is None]
        return finished + prefix_groups.split(runnable, limits.max_batch_size)

    def new_seeds(self, indexes: Sequence[int], roots: Sequence[int | None] | None = None) -> list[int]:
        """Count a new call, and return a seed for each of its prompts. A root stands in for the engine's own seed."""
        call = self.count_call()
        return [self.seed_for(call, *each) for each in zip(indexes, roots or [None] * len(indexes), strict=True)]

    def count_call(self) -> int:
        """The number of a new call."""
        with self._scheduler.lock:
            self.num_calls += 1
            return self.num_calls - 1

    def seed_for(self, call: int, index: int, root: int | None = None) -> int:
        return derive_seed(self._seed if root is None else root, call, index, self._seed_stream)

    @contextlib.contextmanager
    def counters_restored_on_error(self) -> Iterator[None]:
        """A call may fail at another prompt on each rank, after which their request ids and seeds would differ."""
        request_ids = self._scheduler.request_counter
        next_id = request_ids.counter
        num_calls = self.num_calls
        try:
            yield
        except Exception:
            request_ids.counter = next_id
            self.num_calls = num_calls
            raise

    def is_params(self, given: object) -> bool:
        """Megatron's own class is accepted too."""
        return isinstance(given, SamplingParams) or hasattr(given, "num_tokens_to_generate")

    def params_for_each(self, given: object, count: int) -> list[Params]:
        each: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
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
        self, prompt: object, given: Params, index: int, seed: int, streamed: bool, settings: TokenizerSettings
    ) -> RequestGroup:
        """The samples of one prompt. `seed` is used if the parameters have none."""

        def tokenize(controller: TextGenerationController) -> tuple[list[int], None]:
            tokens = controller.tokenize_prompt(prompt, max_length=self.max_length, **settings)
            return self._with_bos(tokens, given), None

        return self._samples(prompt, tokenize, given, index, seed, streamed)

    def for_scoring(
        self, prompt: object, continuation: object, params: Params, index: int, settings: TokenizerSettings
    ) -> RequestGroup:
        def tokenize(controller: TextGenerationController) -> tuple[list[int], list[int]]:
            return controller.tokenize_pair(prompt, continuation, max_length=self.max_length, **settings)

        return self._samples(prompt, tokenize, params, index, 0, False)

    def continued(self, prompt: object, tokens: list[int], images: Sequence[Any] = ()) -> object:
        """The prompt that goes on from `tokens`, which start with the tokens of `prompt`, and then hold `images`."""
        return tokens

    def with_encoder_prompt(self, prompt: object, encoder_prompt: object) -> object:
        """The prompt that stands for these two arguments of `scheduler.add_request`."""
        if encoder_prompt is not None:
            raise InvalidInputError("This is a text model, which takes no encoder_prompt; leave it out.")
        return prompt

    def controller_for(self, lora: LoRARequest | None) -> TextGenerationController:
        """A controller whose tokenizer knows the tokens that the adapter adds."""
        return self.adapters.controller_for(None if lora is None else self.adapters.use(lora))

    def _with_bos(self, tokens: list[int], given: Params) -> list[int]:
        """Only Megatron's parameters have `add_BOS`."""
        return self._controller.with_bos(tokens, getattr(given, "add_BOS", None) or None)

    def _samples(
        self, prompt: object, tokenize: Tokenize, given: Params, index: int, seed: int, streamed: bool
    ) -> RequestGroup:
        params = given if isinstance(given, SamplingParams) else SamplingParams()
        shared: dict[str, Any] = {"prompt": prompt, "prompt_index": index, "arrival_time": time.time()}
        new_id = self._scheduler.get_new_request_id
        samples = [
            Request(request_id=new_id(), sampling_params=params, sample_index=sample, **shared)
            for sample in range(params.n)
        ]
        try:
            adapter = None if params.lora is None else self.adapters.use(params.lora)
            controller = self.adapters.controller_for(adapter)
            with controller.model.ranks.heartbeat.callback(Cause.TOKENIZING):
                tokens, continuation = tokenize(controller)
            if not isinstance(given, SamplingParams):
                params = from_megatron(given, len(tokens))
                continuation = [] if megatron_max_tokens(given, len(tokens)) == 0 else continuation
            for request in samples:
                request.prompt_tokens = list(tokens)
                request.sampling_params = params
                controller.start(request, seed, self.max_length, streamed, continuation)
                if getattr(given, "top_n_logprobs", 0):
                    request.decoding.token_text = controller.token_text
                if adapter is not None:
                    request.decoding.set_adapter(adapter)
                if continuation == [] and not (params.prompt_logprobs and len(tokens) > 1):
                    request.close("stop")  # there is nothing to compute
        except InvalidInputError as error:
            for request in samples:
                request.close("error", Failure(FailureKind.INVALID_INPUT, str(error)))
        return samples


def tokenizer_settings(
    add_special_tokens: bool, chat_template_kwargs: Mapping[str, object] | None, tools: Sequence[object] | None
) -> TokenizerSettings:
    if not isinstance(chat_template_kwargs or {}, dict):
        raise InvalidInputError("chat_template_kwargs must be a dict.")
    chat_settings = dict(chat_template_kwargs or {})
    if tools:
        chat_settings["tools"] = tools
    return {"add_special_tokens": add_special_tokens, "chat_settings": chat_settings}


def pairs(prompts: object, continuations: object) -> list[tuple[Any, Any]]:
    firsts = prompt_forms.as_list(prompts)
    seconds = prompt_forms.as_list(continuations, "continuations")
    if len(firsts) != len(seconds):
        raise InvalidInputError(f"There are {len(seconds)} continuations for {len(firsts)} prompts; pass one for each.")
    return list(zip(firsts, seconds, strict=True))
