"""A call from its arguments to its results: make the requests, agree on them across ranks, and drive them."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import Failure, FailureKind, InvalidInputError, RankError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.controllers.sampling import derive_seed
from megaroll.engines.frontend.driver import Call, Driver
from megaroll.engines.frontend.intake import Intake, Samples, fingerprint, pairs
from megaroll.engines.frontend.interrupts import deferred_interrupt
from megaroll.engines.frontend.streaming import Chunk, Cursor
from megaroll.engines.scheduling import prefix_groups
from megaroll.engines.weights.manager import WeightManager

logger = logging.getLogger(__name__)

# Between reports from other ranks, when results are wanted as they finish. Each makes replicas wait for each other.
_REPORT_SECONDS = 2.0

MakeRequests = Callable[[], list[Samples]]


class EngineCore:
    """What an engine's methods, and the toolkit's commands, are built on. Ranks call as they do the engine."""

    def __init__(self, driver: Driver, intake: Intake, weights: WeightManager, seed: int, shares_prompts: bool) -> None:
        self.driver, self.intake, self.weights = driver, intake, weights
        self.scheduler, self.ranks = driver.loop.scheduler, driver.loop.runner.model.ranks
        self._seed, self._shares_prompts = seed, shares_prompts
        self.peers = self.ranks.world if shares_prompts else self.ranks.replica  # who gets a call's results
        self._num_calls = 0
        self._cursors: dict[int, Cursor] = {}  # of the requests that a stream is yielding

    def to_generate(
        self,
        prompts: Any,
        params: Any,
        settings: dict[str, Any],
        streamed: bool = False,
        indexes: Sequence[int] | None = None,
    ) -> list[Samples]:
        """The samples of each prompt. `indexes` number the prompts, for seeds too."""
        prompts = prompt_forms.as_list(prompts)
        given, indexes = self.intake.params_for_each(params, len(prompts)), indexes or range(len(prompts))
        each = zip(prompts, given, indexes, self.new_seeds(indexes, [None] * len(prompts)), strict=True)
        return [self.intake.for_generating(*arguments, streamed, settings) for arguments in each]

    def to_score(
        self,
        prompts: Any,
        continuations: Any,
        settings: dict[str, Any],
        temperature: float,
        top_logprobs: int,
        lora: Any = None,
    ) -> list[Samples]:
        """A request for each pair, in families that share their first tokens."""
        temperature, given = checks.positive("temperature", temperature), pairs(prompts, continuations)
        plain = SamplingParams(temperature=temperature, logprobs_mode="scaled", top_logprobs=top_logprobs)
        loras = lora if isinstance(lora, list | tuple) else [lora] * len(given)
        if len(loras) != len(given):
            raise InvalidInputError(
                f"There are {len(loras)} adapters for {len(given)} pairs; pass one, or one for each."
            )
        params = (plain if each is None else dataclasses.replace(plain, lora=each) for each in loras)
        numbered = enumerate(zip(given, params, strict=True))
        alone = [self.intake.for_scoring(*pair, each, index, settings) for index, (pair, each) in numbered]
        limits = self.scheduler.limits
        if not limits.prefix_caching:
            return alone
        running = [request for (request,) in alone if request.finish_reason is None]
        return [group for group in alone if group[0].finish_reason] + prefix_groups.split(
            running, limits.max_batch_size
        )

    def new_seeds(self, indexes: Sequence[int], roots: Sequence[int | None]) -> list[int]:
        """A seed for each prompt of a new call. A root stands in for the engine's own seed."""
        with self.scheduler.lock:
            call, self._num_calls = self._num_calls, self._num_calls + 1
        replica = 0 if self._shares_prompts else self.ranks.replica_index
        each = zip(indexes, roots, strict=True)
        return [derive_seed(self._seed if root is None else root, call, index, replica) for index, root in each]

    def complete(self, make: MakeRequests) -> list[Request]:
        with self.open(make) as (call, requests):
            for _ in self.news(call, requests, math.inf):
                pass
        return requests

    def stream(self, make: MakeRequests) -> Generator[Chunk, None, None]:
        with self.open(make) as (call, requests):
            self._cursors |= {request.request_id: Cursor() for request in requests}
            try:
                for news in self._rounds(call, requests, seconds=0, between=self.weights.keep_up):
                    # All at once: what the caller does between chunks may put a leader's requests ahead of the others'.
                    with self.scheduler.lock:
                        going = (request for request in news if request.finish_reason != "abort")
                        chunks = [
                            c.advance(request) for request in going if (c := self._cursors.get(request.request_id))
                        ]
                    for chunk in chunks:
                        if chunk.request_id in self._cursors and (chunk.tokens or chunk.finish_reason):
                            if chunk.finish_reason:
                                self._cursors.pop(chunk.request_id, None)
                            yield chunk
            finally:
                for request in requests:
                    self._cursors.pop(request.request_id, None)

    def generate_as_finished(
        self, prompts: Any, params: Any, *, indexes: Sequence[int] | None = None, **settings: Any
    ) -> Iterator[Samples]:
        """Yield each prompt's samples once all are finished, keeping none of them."""
        prompts, number = prompt_forms.as_list(prompts), self._num_calls
        params, indexes = self.intake.params_for_each(params, len(prompts)), indexes or range(len(prompts))
        count = max(1, len(prompts))
        size = self.intake.window or count
        for start in range(0, count, size):
            part, self._num_calls = slice(start, start + size), number  # for their seeds, the windows are one call
            yield from self._as_finished(
                functools.partial(self.to_generate, prompts[part], params[part], settings, indexes=indexes[part])
            )

    def score_as_finished(self, prompts: Any, continuations: Any, top_logprobs: int) -> Iterator[Request]:
        with self.open(lambda: self.to_score(prompts, continuations, {}, 1.0, top_logprobs)) as (call, requests):
            yield from self.news(call, requests, _REPORT_SECONDS)

    @contextlib.contextmanager
    def open(self, make: MakeRequests) -> Iterator[tuple[Call, list[Request]]]:
        """Make the requests on every rank, and queue this replica's share. Leaving aborts what is unfinished."""
        driver, ranks = self.driver, self.ranks
        call = Call(self.peers, ep_group_busy=len(ranks.ep_group) > 1)
        groups = self._with_adapters_settled(lambda: self._agreed(call, make))
        self.weights.start_call()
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

    def news(self, call: Call, requests: list[Request], seconds: float) -> Iterator[Request]:
        """Each request of a call whenever it has news, until all have finished."""
        for news in self._rounds(call, requests, seconds):
            yield from news

    def add_request(self, prompt: Any, tokens: Any, encoder_prompt: Any, params: Any, streamed: bool) -> Request:
        """The request of `scheduler.add_request`."""
        (params,) = self.intake.params_for_each(params, 1)
        if getattr(params, "n", 1) != 1:
            raise InvalidInputError("add_request takes one sample a request; use `generate` for n above 1.")
        given = self.intake.with_encoder_prompt(prompt if tokens is None else tokens, encoder_prompt)
        ((request,),) = self._with_adapters_settled(lambda: self.to_generate([given], params, {}, streamed))
        request.prompt, request.encoder_prompt, loose = prompt, encoder_prompt, self.driver.loose
        if request.finish_reason is None:
            loose.open[request.request_id] = request
            self.driver.submit(loose, {request.request_id: request})
        else:
            logger.warning("Request %d failed: %s", request.request_id, request.error)
            self.scheduler.completed_request_pool[request.request_id] = request
        return request

    def abort(self, request_id: int) -> None:
        self._cursors.pop(request_id, None)
        if self.ranks.is_leader:
            self.scheduler.abort_request(request_id)
        if request_id in self.driver.loose.open:
            self.driver.share_news(self.driver.loose)

    def _rounds(
        self, call: Call, requests: list[Request], seconds: float, between: Callable[[], None] = lambda: None
    ) -> Iterator[list[Request]]:
        running = {request.request_id for request in call.open.values()}
        news = [request for request in requests if request.request_id not in running]
        while True:
            for request in news:
                if request.error and request.sample_index == 0 and self.ranks.me == call.peers[0]:
                    logger.warning("Prompt %d failed: %s", request.prompt_index, request.error)
            yield news
            if call.done:
                return
            between()
            news = self.driver.advance(call, seconds)

    def _with_adapters_settled(self, make: MakeRequests) -> list[Samples]:
        """Fail the requests of a new adapter that any rank of the replica refuses."""
        self.intake.adapters.drop_trials()
        groups = make()
        if not (faults := self.intake.adapters.settle()):
            return groups
        for group in groups:
            if (lora := group[0].sampling_params.lora) is not None and lora.id in faults:
                group[:] = [request.refused(Failure(FailureKind.INVALID_INPUT, faults[lora.id])) for request in group]
        return groups

    def _agreed(self, call: Call, make: MakeRequests) -> list[Samples]:
        ranks, ids = self.ranks, self.scheduler.request_counter
        everyone = ranks.world if self._shares_prompts else ranks.ep_group
        if len(everyone) == 1:
            return make()
        counts = ids.counter, self._num_calls
        try:
            with ranks.together(everyone):
                groups = make()
            calls = ranks.exchange(everyone, (call.peers[0], fingerprint(groups)))
            if len(set(calls)) > len({first for first, _ in calls}):
                raise RankError("The ranks made different calls; pass the same prompts and parameters on every rank.")
        except Exception:
            ids.counter, self._num_calls = counts  # or later ids and seeds would differ between the ranks
            raise
        return groups

    def _as_finished(self, make: MakeRequests) -> Iterator[Samples]:
        with self.open(make) as (call, requests):
            unfinished = Counter(request.prompt_index for request in requests)
            finished: dict[int, Samples] = {}
            # In place, so that nothing keeps the results that a long run has given away.
            requests[:] = [request for key, request in enumerate(requests) if key not in call.open]
            for request in self.news(call, requests, _REPORT_SECONDS):
                finished.setdefault(request.prompt_index, []).append(request)
                if len(finished[request.prompt_index]) == unfinished[request.prompt_index]:
                    yield sorted(finished.pop(request.prompt_index), key=lambda sample: sample.sample_index)
