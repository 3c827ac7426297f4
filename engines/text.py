"""The text engine: the public calls, and the parts that serve them."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Sequence
from typing import Any, NamedTuple, Self

import torch

from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.controllers.chat.replies import as_message
from megaroll.controllers.chat.tool_calls import schemas_of
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.request import Request
from megaroll.controllers.text import TextGenerationController
from megaroll.engines import sizing
from megaroll.engines.core import EngineCore
from megaroll.engines.frontend.driver import Driver
from megaroll.engines.frontend.intake import CallSettings, Intake
from megaroll.engines.frontend.streaming import Chunk, as_chunk, in_thread
from megaroll.engines.lora.library import AdapterLibrary
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.scheduling.scheduler import Limits, Scheduler
from megaroll.engines.scheduling.speculation import Drafter, MtpDrafter, NgramDrafter
from megaroll.engines.step import mtp
from megaroll.engines.step.loop import StepLoop
from megaroll.engines.step.model_input import StepPlan
from megaroll.engines.step.output_processor import OutputProcessor
from megaroll.engines.step.runner import Runner
from megaroll.engines.weights.manager import WeightManager
from megaroll.engines.weights.update import WeightUpdate
from megaroll.models.compat import AbstractEngine
from megaroll.models.language_model import LanguageModel
from megaroll.models.precision import check_precision


class Parts(NamedTuple):
    """The classes that a modality may replace with its subclasses."""

    intake: type[Intake] = Intake
    plan: type[StepPlan] = StepPlan
    runner: type[Runner] = Runner
    output_processor: type[OutputProcessor] = OutputProcessor


class TextEngine(AbstractEngine):
    """Under torchrun, every rank makes the same calls in the same order, and gets all the results."""

    _parts = Parts()

    def __init__(
        self,
        text_generation_controller: TextGenerationController,
        max_batch_size: int | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        controller = self.text_generation_controller = text_generation_controller
        model = controller.model
        ranks = model.ranks
        parts = self._parts
        parts.intake.check_controller(controller)
        with ranks.together(ranks.world):
            chosen = EngineOptions.from_keywords(
                options | {"max_batch_size": max_batch_size, "random_seed": random_seed}
            )
            check_precision(model, chosen.precision)
            if chosen.speculation == "mtp":
                mtp.check_model(model)
            sizes = sizing.cache_sizes(chosen, model)
        if "timeout_seconds" in options:  # or else that of `load` stays, for an engine that is built on its model
            ranks.heartbeat.timeout_seconds = chosen.timeout_seconds
        # All ranks use the smallest cache, and rank 0's entropy.
        proposals = ranks.exchange(ranks.world, (sizes, secrets.randbits(64)))
        sizes = CacheSizes.smallest([each for each, _ in proposals])
        self.random_seed = random_seed
        self.max_length = sizing.max_length(chosen, model, sizes.num_blocks * chosen.block_size)

        limits = Limits(
            max_batch_size=chosen.max_batch_size or sizing.defaults(model).batch_size,
            max_batch_tokens=chosen.max_batch_tokens or sizing.defaults(model).batch_tokens,
            policy=chosen.policy,
            prefix_caching=chosen.prefix_caching is not False,
            max_loras=chosen.max_loras,
            **sizes._asdict(),
        )
        self.scheduler = Scheduler(limits, controller.finish, _drafter(chosen, model))
        with ranks.together(ranks.world):
            runner = parts.runner(model, sizes, chosen)
        runner.warm_up()
        output_processor = parts.output_processor(self.scheduler, controller, runner)
        driver = Driver(StepLoop(self.scheduler, parts.plan, runner, output_processor), chosen.share_prompts)
        adapters = AdapterLibrary(controller, chosen)
        seed = proposals[0][1] if random_seed is None else int(random_seed)
        seed_stream = 0 if chosen.share_prompts else ranks.replica_index
        intake = parts.intake(controller, self.max_length, self.scheduler, adapters, seed, seed_stream)
        core = EngineCore(driver, intake, WeightManager(driver, chosen.config_overrides), chosen.share_prompts)
        self._open_core: EngineCore | None = core
        self.scheduler.accept = core.add_request

    @property
    def model(self) -> LanguageModel:
        """This rank's part of the Megatron language model."""
        return self._driver.loop.runner.model

    @property
    def weight_version(self) -> int:
        """Of the weights that the last call used, or that the last update brought. It starts at 0."""
        return self._driver.loop.output_processor.weight_version

    def generate(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        common_inference_params: Any = None,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | list[Any] | None = None,
        tools: list[Any] | None = None,
    ) -> list[Request]:
        """One result for each sample, in prompt order and then sample order. A bad prompt fails alone."""
        settings = CallSettings(add_special_tokens, chat_template_kwargs, tools)
        params = either(sampling_params, common_inference_params)
        core = self._core
        return core.complete(lambda: core.intake.to_generate(prompts, params, settings))

    def score(
        self,
        prompts: Any,
        continuations: Any,
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
        lora: LoRARequest | Sequence[LoRARequest | None] | None = None,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | list[Any] | None = None,
        tools: list[Any] | None = None,
    ) -> list[Request]:
        """Each continuation's tokens and log-probabilities, in the fields where `generate` puts its own.

        What sequences have in common at their start, such as the context of several choices, is computed once.
        `lora` is one adapter for all pairs, or a list with an adapter or None for each.
        """
        settings = CallSettings(add_special_tokens, chat_template_kwargs, tools)
        core = self._core
        results = core.complete(
            lambda: core.intake.to_score(prompts, continuations, settings, temperature, top_logprobs, lora)
        )
        return sorted(results, key=lambda result: result.prompt_index)

    def stream(
        self,
        prompts: Any,
        sampling_params: Any = None,
        *,
        common_inference_params: Any = None,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | list[Any] | None = None,
        tools: list[Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields each sample's tokens as they come. Closing it early aborts the rest."""
        settings = CallSettings(add_special_tokens, chat_template_kwargs, tools)
        params = either(sampling_params, common_inference_params)
        core = self._core
        deltas = core.stream(lambda: core.intake.to_generate(prompts, params, settings, streamed=True))
        with contextlib.closing(deltas):
            for request, delta in deltas:
                yield as_chunk(request, delta)

    async def astream(self, prompts: Any, *params: Any, **arguments: Any) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. In one process, streams that are open at the same time share their steps."""
        async with contextlib.aclosing(in_thread(self.stream(prompts, *params, **arguments))) as chunks:
            async for chunk in chunks:
                yield chunk

    def parse(self, result: Any, tools: list[Any] | None = None) -> dict[str, Any]:
        """The assistant's message in a result, or in the latest turn of a rollout's sample.

        It has `content`, and any `reasoning_content`, and any `tool_calls` to the given `tools`.
        """
        if isinstance(result, Request):
            prompt, tokens = result.prompt_tokens, result.generated_tokens
        elif hasattr(result, "latest_turn"):
            prompt, tokens = result.latest_turn()
        else:
            raise InvalidInputError(f"parse takes one result or one sample of a rollout, not {result!r:.60}.")
        params = result.sampling_params
        parser = self._core.intake.controller_for(params.lora).reply_parser(schemas_of(tools or ()))
        return as_message(parser.parse(prompt, tokens, params.stop), salt=len(prompt))

    def add_request(
        self,
        prompt: Any = None,
        add_BOS: bool | None = None,
        encoder_prompt: Any = None,
        sampling_params: Any = None,
        streaming: bool = False,
        inference_request: Any = None,
        *,
        inference_parameters: Any = None,
    ) -> int:
        """Queue one sample for `step`, `run_engine` or `run_engine_async`, as in Megatron. Returns its id."""
        controller = self.text_generation_controller
        tokens = None
        if add_BOS is not None and inference_request is None:
            tokens = controller.with_bos(controller.tokenize_text(prompt), add_BOS)
        params = sampling_params or inference_parameters
        return self.scheduler.add_request(prompt, tokens, encoder_prompt, params, None, streaming, inference_request)

    def get_stream_generator(self, request_id: int) -> AsyncGenerator[Request, None] | None:
        """Yields the request so far, after each of its steps. None unless it was added with `streaming`."""
        stream = self.scheduler.streams.get(request_id)
        return None if stream is None else stream.generator()

    async def run_engine_async(self) -> None:
        """`run_engine` in a thread, so that the event loop can read the streams meanwhile."""
        await asyncio.to_thread(torch.inference_mode(torch.is_inference_mode_enabled())(self.run_engine))

    def step(self) -> None:
        """Run one step for the requests of `scheduler.add_request`."""
        self._core.step()

    def run_engine(self) -> None:
        """Step until the requests of `scheduler.add_request` are all in the completed pool."""
        self._core.run_engine()

    def abort(self, request_id: int) -> None:
        """End a request with its tokens so far: at once, or after its step if one is running."""
        self._core.abort(request_id)

    def reset_prefix_cache(self) -> None:
        with self.scheduler.lock:
            self.scheduler.forget_prefixes()

    def add_lora(self, request: LoRARequest) -> None:
        """Check an adapter and read it into host memory, ahead of its first use. All ranks must call."""
        self._core.add_lora(request)

    def remove_lora(self, id: int) -> bool:
        """Free an adapter's id, and return whether it was in use. Requests that have the adapter finish with it."""
        return self._core.intake.adapters.remove(id)

    def list_loras(self) -> set[int]:
        """The ids of the adapters in host memory."""
        return self._core.intake.adapters.cached_ids()

    def update_weights(self, source: Any, *, iteration: int | str | None = None, version: int | None = None) -> None:
        """Take the weights of a checkpoint, of (name, tensor) pairs, or of a live model on the same ranks.

        All ranks must call. If anything is wrong, all raise and keep the old weights.
        """
        self._core.weights.update(source, iteration, version)

    def begin_weight_update(self, *, in_place: bool = False) -> WeightUpdate:
        """Open an update that takes its tensors in buckets. All ranks must call.

        The old weights serve until its `commit`, unless `in_place` lets it overwrite them to save memory.
        """
        weights = self._core.weights
        return WeightUpdate(weights, weights.begin(in_place))

    def sleep(self, level: int = 1) -> None:
        """Give back the KV cache's memory, and at level 2 the weights' too. Open requests wait."""
        self._core.weights.sleep(level)

    def wake(self) -> None:
        self._core.weights.wake()

    def close(self) -> None:
        """Abort all requests, and give back the weights, the KV cache and our process groups."""
        if (core := self._open_core) is None:
            return
        core.driver.close()
        with self.scheduler.lock:
            if self._open_core is None:  # another thread was closing too
                return
            self._open_core = self.scheduler.accept = None
        core.weights.close()
        core.driver.loop.runner.close()
        core.intake.adapters.clear()
        self.scheduler.slots.clear()
        callbacks = core.close_callbacks
        del self.text_generation_controller, core  # the model goes before the process groups that it uses
        while callbacks:
            callbacks.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _core(self) -> EngineCore:
        if self._open_core is None:
            raise InvalidInputError("This engine is closed; load it again.")
        return self._open_core

    @property
    def _driver(self) -> Driver:
        return self._core.driver


def _drafter(options: EngineOptions, model: LanguageModel) -> Drafter | None:
    if not (rows := sizing.draft_rows(options, model)):
        return None
    if options.speculation != "mtp":
        return NgramDrafter(rows)
    return MtpDrafter(rows, model.architecture.experts is not None, model.ranks.ep_group != model.ranks.replica)


def either(sampling_params: object, common_inference_params: object) -> object:
    if sampling_params is not None and common_inference_params is not None:
        raise InvalidInputError("common_inference_params is another name for sampling_params; pass only one.")
    return common_inference_params if sampling_params is None else sampling_params
