"""The text engine: its calls, over the driver and the step loop."""

import contextlib
import functools
import logging
import math
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Any, Self

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.base.options import EngineOptions
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.controllers.sampling import derive_seed
from megaroll.controllers.text import TextGenerationController
from megaroll.engines import families, intake, sizing
from megaroll.engines.adapter_library import AdapterLibrary
from megaroll.engines.driver import Call, Driver
from megaroll.engines.intake import Intake, Samples
from megaroll.engines.interrupts import deferred_interrupt
from megaroll.engines.runner import Runner
from megaroll.engines.scheduler import Limits, Scheduler
from megaroll.engines.speculation import Drafter
from megaroll.engines.step_loop import StepLoop
from megaroll.engines.streaming import Chunk, Cursor, in_thread
from megaroll.engines.weight_keeper import WeightKeeper
from megaroll.models.compat import AbstractEngine
from megaroll.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

# Between reports from other ranks, when results are wanted as they finish. Each makes replicas wait for each other.
_REPORT_SECONDS = 2.0


class TextEngine(AbstractEngine):
    """Under torchrun, every rank makes the same calls in the same order, and gets all the results."""

    def __init__(
        self,
        text_generation_controller: TextGenerationController,
        max_batch_size: int | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        controller = self.text_generation_controller = text_generation_controller
        model, ranks = controller.model, controller.model.ranks
        with ranks.together(ranks.world):
            chosen = EngineOptions.from_keywords(
                options | {"max_batch_size": max_batch_size, "random_seed": random_seed}
            )
            num_blocks = sizing.num_blocks(chosen, model)
        offers = ranks.exchange(ranks.world, (num_blocks, secrets.randbits(64)))
        num_blocks = min(blocks for blocks, _ in offers)
        self.random_seed = random_seed
        self.max_length = sizing.max_length(chosen, model, num_blocks * chosen.block_size)
        self._ranks, self._shares_prompts = ranks, chosen.share_prompts
        self._seed = offers[0][1] if random_seed is None else int(random_seed)
        self._num_calls = 0
        self._cursors: dict[int, Cursor] = {}
        self._on_close: list[Callable[[], None]] = []

        limits = Limits(
            max_batch_size=chosen.max_batch_size or sizing.defaults(model).batch_size,
            max_batch_tokens=chosen.max_batch_tokens or sizing.defaults(model).batch_tokens,
            num_blocks=num_blocks,
            block_size=chosen.block_size,
            policy=chosen.policy,
            prefix_caching=chosen.prefix_caching is not False,
            max_loras=chosen.max_loras,
        )
        draft_rows = sizing.draft_rows(chosen, model)
        self.scheduler = Scheduler(limits, controller.finish, Drafter(draft_rows) if draft_rows else None)
        self.scheduler.accept = self._accept
        runner = Runner(model, num_blocks, chosen)
        self._open_driver: Driver | None = Driver(StepLoop(self.scheduler, controller, runner))
        self._weights = WeightKeeper(self._open_driver, chosen.config_overrides)
        self._adapters = AdapterLibrary(controller, chosen)
        self._intake = Intake(controller, self.max_length, self.scheduler.get_new_request_id, self._adapters)

    @property
    def model(self) -> LanguageModel:
        """This rank's part of the Megatron language model."""
        return self._driver.loop.runner.model

    @property
    def weight_version(self) -> int:
        """Of the weights that the last call used, or that the last update brought. It starts at 0."""
        return self._driver.loop.committer.weight_version

    def generate(
        self,
        prompts: Any,
        *,
        sampling_params: Any = None,
        common_inference_params: Any = None,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[Any] | None = None,
    ) -> list[Request]:
        """One result for each sample, in prompt order and then sample order. A bad prompt fails alone."""
        settings = intake.tokenizer_settings(add_special_tokens, chat_template_kwargs, tools)
        params = _either(sampling_params, common_inference_params)
        return self._complete(lambda: self._to_generate(prompts, params, settings))

    def score(
        self,
        prompts: Any,
        continuations: Any,
        *,
        temperature: float = 1.0,
        top_logprobs: int = 0,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[Any] | None = None,
    ) -> list[Request]:
        """Each continuation's tokens and log-probabilities, in the fields where `generate` puts its own.

        What sequences have in common at their start, such as the context of several choices, is computed once.
        """
        settings = intake.tokenizer_settings(add_special_tokens, chat_template_kwargs, tools)
        results = self._complete(lambda: self._to_score(prompts, continuations, settings, temperature, top_logprobs))
        return sorted(results, key=lambda result: result.prompt_index)

    def stream(
        self,
        prompts: Any,
        *,
        sampling_params: Any = None,
        common_inference_params: Any = None,
        add_special_tokens: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: list[Any] | None = None,
    ) -> Generator[Chunk, None, None]:
        """Like `generate`, but yields each sample's tokens as they come. Closing it early aborts the rest."""
        settings = intake.tokenizer_settings(add_special_tokens, chat_template_kwargs, tools)
        params = _either(sampling_params, common_inference_params)
        with self._call(lambda: self._to_generate(prompts, params, settings, streamed=True)) as (call, requests):
            self._cursors |= {request.request_id: Cursor() for request in requests}
            try:
                for request in self._news(call, requests, seconds=0, between=self._weights.keep_up):
                    with self.scheduler.lock:
                        cursor = self._cursors.get(request.request_id)
                        chunk = cursor.advance(request) if cursor and request.finish_reason != "abort" else None
                    if chunk is not None and chunk.finish_reason:
                        self._cursors.pop(request.request_id, None)
                    if chunk is not None and (chunk.tokens or chunk.finish_reason):
                        yield chunk
            finally:
                for request in requests:
                    self._cursors.pop(request.request_id, None)

    async def astream(self, prompts: Any, **arguments: Any) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. In one process, streams that are open at the same time share their steps."""
        async with contextlib.aclosing(in_thread(self.stream(prompts, **arguments))) as chunks:
            async for chunk in chunks:
                yield chunk

    def step(self) -> None:
        """Run one step for the requests of `scheduler.add_request`."""
        driver = self._driver
        self._weights.keep_up()
        driver.advance(driver.loose, 0)

    def run_engine(self) -> None:
        """Step until the requests of `scheduler.add_request` are all in the completed pool."""
        driver = self._driver
        self._weights.start_call()
        try:
            driver.advance(driver.loose, math.inf)
            while not driver.loose.done:
                driver.advance(driver.loose, math.inf)
        except KeyboardInterrupt:
            for request_id in sorted(driver.loose.ours):
                self.scheduler.abort_request(request_id)
            raise

    def abort(self, request_id: int) -> None:
        """End a request with its tokens so far: at once, or after its step if one is running."""
        driver = self._driver
        self._cursors.pop(request_id, None)
        if self._ranks.is_leader:
            self.scheduler.abort_request(request_id)
        if request_id in driver.loose.open:
            driver.share_news(driver.loose)

    def reset_prefix_cache(self) -> None:
        with self.scheduler.lock:
            self._driver.loop.scheduler.pool.forget_prefixes()

    def add_lora(self, request: LoRARequest) -> None:
        """Check an adapter and read it into host memory, ahead of its first use. All ranks must call."""
        adapters = self._open_adapters
        with self._ranks.together(self._ranks.world):
            loaded = adapters.read(request)
        adapters.keep(*loaded)

    def remove_lora(self, id: int) -> bool:
        """Free an adapter's id, and return whether it was in use. Requests that have the adapter finish with it."""
        return self._open_adapters.remove(id)

    def list_loras(self) -> set[int]:
        """The ids of the adapters in host memory."""
        return self._open_adapters.cached_ids()

    def update_weights(self, source: Any, *, iteration: int | str | None = None, version: int | None = None) -> None:
        """Take the weights of a checkpoint, of (name, tensor) pairs, or of a live model on the same ranks.

        All ranks must call. If anything is wrong, all raise and keep the old weights.
        """
        self._open_weights.update(source, iteration, version)

    def sleep(self, level: int = 1) -> None:
        """Give back the KV cache's memory, and at level 2 the weights' too. Open requests wait."""
        self._open_weights.sleep(level)

    def wake(self) -> None:
        self._open_weights.wake()

    def close(self) -> None:
        """Abort all requests, and give back the weights, the KV cache and our process groups."""
        if self._open_driver is None:
            return
        self._open_driver.close()
        self._open_driver.loop.runner.close()
        self._open_driver = self.scheduler.accept = None
        self.scheduler.slots.clear()
        self._adapters.clear()
        del self.text_generation_controller, self._intake, self._weights, self._adapters
        while self._on_close:
            self._on_close.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        _ = self._driver

    @property
    def _driver(self) -> Driver:
        if self._open_driver is None:
            raise InvalidInputError("This engine is closed; load it again.")
        return self._open_driver

    @property
    def _open_weights(self) -> WeightKeeper:
        self._check_open()
        return self._weights

    @property
    def _open_adapters(self) -> AdapterLibrary:
        self._check_open()
        return self._adapters

    def _generate_as_finished(
        self, prompts: Any, sampling_params: Any, *, indexes: Sequence[int] | None = None, **settings: Any
    ) -> Iterator[Samples]:
        """Yield each prompt's samples once all are finished. `indexes` number the prompts, for seeds too."""
        make = functools.partial(self._to_generate, prompts, sampling_params, settings, indexes=indexes)
        with self._call(make) as (call, requests):
            unfinished = Counter(request.prompt_index for request in requests)
            finished: dict[int, Samples] = {}
            # In place, so that nothing keeps the results that a long run has given away.
            requests[:] = [request for key, request in enumerate(requests) if key not in call.open]
            for request in self._news(call, requests, _REPORT_SECONDS):
                finished.setdefault(request.prompt_index, []).append(request)
                if len(finished[request.prompt_index]) == unfinished[request.prompt_index]:
                    yield sorted(finished.pop(request.prompt_index), key=lambda sample: sample.sample_index)

    def _score_as_finished(self, prompts: Any, continuations: Any, top_logprobs: int) -> Iterator[Request]:
        with self._call(lambda: self._to_score(prompts, continuations, {}, 1.0, top_logprobs)) as (call, requests):
            yield from self._news(call, requests, _REPORT_SECONDS)

    def _to_score(
        self, prompts: Any, continuations: Any, settings: dict[str, Any], temperature: float, top_logprobs: int
    ) -> list[Samples]:
        temperature = checks.positive("temperature", temperature)
        params = SamplingParams(temperature=temperature, logprobs_mode="scaled", top_logprobs=top_logprobs)
        pairs = enumerate(intake.pairs(prompts, continuations))
        return self._in_families([self._intake.for_scoring(*pair, params, index, settings) for index, pair in pairs])

    def _in_families(self, alone: list[Samples]) -> list[Samples]:
        limits = self.scheduler.limits
        if not limits.prefix_caching:
            return alone
        running = [request for (request,) in alone if request.finish_reason is None]
        return [group for group in alone if group[0].finish_reason] + families.split(running, limits.max_batch_size)

    def _to_generate(
        self,
        prompts: Any,
        params: Any,
        settings: dict[str, Any],
        streamed: bool = False,
        indexes: Sequence[int] | None = None,
    ) -> list[Samples]:
        prompts = prompt_forms.as_list(prompts)
        given, indexes = intake.params_for_each(params, len(prompts)), indexes or range(len(prompts))
        each = zip(prompts, given, indexes, self._new_seeds(indexes, [None] * len(prompts)), strict=True)
        return [self._intake.for_generating(*arguments, streamed, settings) for arguments in each]

    def _new_seeds(self, indexes: Sequence[int], roots: Sequence[int | None]) -> list[int]:
        """A seed for each prompt of a new call. A root stands in for the engine's own seed."""
        with self.scheduler.lock:
            call, self._num_calls = self._num_calls, self._num_calls + 1
        replica = 0 if self._shares_prompts else self._ranks.replica_index
        pairs = zip(indexes, roots, strict=True)
        return [derive_seed(self._seed if root is None else root, call, index, replica) for index, root in pairs]

    def _complete(self, make: Callable[[], list[Samples]]) -> list[Request]:
        with self._call(make) as (call, requests):
            for _ in self._news(call, requests, math.inf):
                pass
        return requests

    @contextlib.contextmanager
    def _call(self, make: Callable[[], list[Samples]]) -> Iterator[tuple[Call, list[Request]]]:
        """Make the requests on every rank, check that all agree, and queue this replica's share."""
        driver, ranks = self._driver, self._ranks
        call = Call(ranks.world if self._shares_prompts else ranks.replica, partners_busy=len(ranks.team) > 1)
        everyone = ranks.world if self._shares_prompts else ranks.team
        with ranks.together(everyone):
            groups = make()
        if len(everyone) > 1:
            calls = ranks.exchange(everyone, (call.peers[0], intake.fingerprint(groups)))
            if len(set(calls)) > len({first for first, _ in calls}):
                raise RankError("The ranks made different calls; pass the same prompts and parameters on every rank.")
        self._weights.start_call()
        requests: list[Request] = []
        try:
            with deferred_interrupt(), self.scheduler.lock:
                for number, samples in enumerate(groups):
                    keyed = dict(enumerate(samples, len(requests)))
                    requests += samples
                    if samples[0].finish_reason is None:
                        driver.open(call, keyed, number)
            del groups
            yield call, requests
        finally:
            driver.abandon(call)

    def _news(
        self, call: Call, requests: list[Request], seconds: float, between: Callable[[], None] = lambda: None
    ) -> Iterator[Request]:
        """Each request of a call whenever it has news, until all have finished."""
        driver = self._driver
        running = {request.request_id for request in call.open.values()}
        news = [request for request in requests if request.request_id not in running]
        while True:
            for request in news:
                if request.error and request.sample_index == 0 and self._ranks.me == call.peers[0]:
                    logger.warning("Prompt %d failed: %s", request.prompt_index, request.error)
                yield request
            if call.done:
                return
            between()
            news = driver.advance(call, seconds)

    def _accept(self, prompt: Any, tokens: Any, encoder_prompt: Any, params: Any, streamed: bool) -> Request:
        """The request of `scheduler.add_request`."""
        (params,) = intake.params_for_each(params, 1)
        if getattr(params, "n", 1) != 1:
            raise InvalidInputError("add_request takes one sample a request; use `generate` for n above 1.")
        if encoder_prompt is not None:
            raise InvalidInputError("This is a text model, which takes no encoder_prompt; leave it out.")
        ((request,),) = self._to_generate([prompt if tokens is None else tokens], params, {}, streamed)
        request.prompt, driver = prompt, self._driver
        if request.finish_reason is None:
            driver.loose.open[request.request_id] = request
            driver.submit(driver.loose, {request.request_id: request})
        else:
            logger.warning("Request %d failed: %s", request.request_id, request.error)
            self.scheduler.completed_request_pool[request.request_id] = request
        return request


def _either(sampling_params: Any, common_inference_params: Any) -> Any:
    if sampling_params is not None and common_inference_params is not None:
        raise InvalidInputError("common_inference_params is another name for sampling_params; pass only one.")
    return common_inference_params if sampling_params is None else sampling_params
