"""The engine core: what an engine's public methods and the toolkit both use to run requests."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Unpack

from megaroll.base.errors import Failure, FailureKind, InvalidInputError
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.request import Request
from megaroll.engines.frontend.agreement import MakeRequests, make_on_all_ranks
from megaroll.engines.frontend.calls import Call, SchedulerCall, ServerCall
from megaroll.engines.frontend.driver import Driver
from megaroll.engines.frontend.intake import CallSettings, Intake, RequestGroup, TokenizerSettings
from megaroll.engines.frontend.interrupts import deferred_interrupt
from megaroll.engines.frontend.outputs import Cursor, Delta
from megaroll.engines.frontend.window import NumberedPrompt, PromptWindow
from megaroll.engines.weights.manager import WeightManager
from megaroll.models import foreign_code

if TYPE_CHECKING:
    from megaroll.engines.text import TextEngine

logger = logging.getLogger(__name__)

# The length of a round when results are wanted as they finish. Replicas wait for each other at the end of each.
_REPORT_SECONDS = 2.0


class EngineCore:
    """Ranks call these methods as they do the engine's: all of them, with the same arguments, in the same order.

    The toolkit gets the core from `EngineCore.of`. `intake` makes requests, and a `Call` from `open` drives them.
    """

    def __init__(self, driver: Driver, intake: Intake, weights: WeightManager, shares_prompts: bool) -> None:
        self.driver = driver  # for the engines only
        self.intake = intake
        self.weights = weights
        self.ranks = driver.ranks
        self.peers = self.ranks.world if shares_prompts else self.ranks.replica  # the ranks that get a call's results
        self.close_callbacks: list[Callable[[], None]] = []  # the engine runs them once it has let go of the model
        self._scheduler = driver.scheduler
        self._scheduler_call = SchedulerCall(driver)
        self._stream_cursors: dict[int, Cursor] = {}  # by request id; an abort removes one, which silences its stream

    @staticmethod
    def of(engine: "TextEngine") -> "EngineCore":
        """The core is no public member of the engine, so that it can change between releases."""
        return engine._core

    @contextlib.contextmanager
    def open(self, make: MakeRequests) -> Iterator[tuple[Call, list[Request]]]:
        """Make the requests on every rank, and queue this replica's share. Leaving aborts what is unfinished."""
        with self.weights.open_call():
            with self.driver.callers.entered():
                groups = self._make(make)
                self.weights.start_call()
            call = Call(self.driver, self.peers, self._scheduler_call)
            try:
                with deferred_interrupt(), self._scheduler.lock:
                    for number, group in enumerate(groups):
                        call.add(group, number)
                requests = [request for group in groups for request in group]
                yield call, requests
            finally:
                call.close()

    def complete(self, make: MakeRequests) -> list[Request]:
        with self.driver.callers.entered(), self.open(make) as (call, requests):
            for outputs in call.rounds(math.inf):
                self._log_failures(outputs)
        return requests

    def stream(self, make: MakeRequests) -> Generator[tuple[Request, Delta], None, None]:
        """Each delta with its request, after every step. An aborted request yields nothing further."""
        cursors = self._stream_cursors
        with self.open(make) as (call, requests):
            cursors.update({request.request_id: Cursor(request, request.request_id) for request in requests})
            try:
                for outputs in call.rounds(seconds=0):
                    self._log_failures(outputs)
                    # All deltas are taken before the first is yielded. What the caller does in between may run
                    # steps, which would put a leader's requests ahead of the other ranks' copies.
                    with self._scheduler.lock:
                        deltas = [
                            (request, cursor.advance())
                            for request in outputs
                            if request.finish_reason != "abort" and (cursor := cursors.get(request.request_id))
                        ]
                    for request, delta in deltas:
                        if delta.index in cursors and (delta.tokens or delta.finish):
                            if delta.finish:
                                cursors.pop(delta.index, None)
                            yield request, delta
                    if not call.done:
                        self.weights.before_step()
            finally:
                for request in requests:
                    cursors.pop(request.request_id, None)

    def generate_as_finished(
        self, prompts: Iterable[NumberedPrompt], **settings: Unpack[TokenizerSettings]
    ) -> Generator[RequestGroup, None, None]:
        """Yield the samples of each prompt once all of them have finished, and keep no reference to them.

        `prompts` is read as earlier ones finish, by all peers at the same points, so it may exchange data with them.
        """
        intake = self.intake
        num_replicas = len(self.peers) // len(self.ranks.replica)
        window = PromptWindow(prompts, num_replicas * max(intake.window, 4 * self._scheduler.limits.max_batch_size))
        call_number = intake.count_call()
        numbers = itertools.count()  # they pick the replicas

        def requests_for(each: NumberedPrompt) -> RequestGroup:
            (params,) = intake.params_for_each(each.params, 1)
            seed = intake.seed_for(call_number, each.number)
            own = settings if each.chat_settings is None else settings | {"chat_settings": each.chat_settings}
            return intake.for_generating(each.prompt, params, each.number, seed, False, own)

        def refill() -> bool:
            """Returns whether there is work. Replicas that share experts make requests together, if only none."""
            with self.driver.callers.entered():
                batch = window.take()
                if any(self.ranks.exchange(self.ranks.ep_group, bool(batch))):
                    groups = self._make(lambda: list(map(requests_for, batch)))
                    with deferred_interrupt(), self._scheduler.lock:
                        for group in groups:
                            call.add(group, next(numbers))
                return call.has_requests_in_ep_group()

        with self.open(list) as (call, _):
            for outputs in call.rounds(_REPORT_SECONDS, keep_going=refill):
                self._log_failures(outputs)
                yield from filter(None, map(window.finish, outputs))

    def score_as_finished(
        self, prompts: object, continuations: object, top_logprobs: int, lora: LoRARequest | None = None
    ) -> Iterator[Request]:
        def make() -> list[RequestGroup]:
            return self.intake.to_score(prompts, continuations, CallSettings(), 1.0, top_logprobs, lora)

        with self.open(make) as (call, _):
            for outputs in call.rounds(_REPORT_SECONDS):
                self._log_failures(outputs)
                yield from outputs

    def abort(self, request_id: int) -> None:
        self._stream_cursors.pop(request_id, None)
        if self.ranks.is_leader:
            self._scheduler.abort_request(request_id)
        if request_id in self._scheduler_call:
            self._scheduler_call.take_outputs()

    def add_lora(self, request: LoRARequest) -> None:
        with self.driver.callers.entered(), self.ranks.together(self.ranks.world):
            loaded = self.intake.adapters.read(request)
        self.intake.adapters.keep(*loaded)

    # Megatron's lower-level interface: `scheduler.add_request`, `engine.step` and `engine.run_engine`.

    def add_request(
        self, prompt: object, tokens: object, encoder_prompt: object, params: object, streamed: bool
    ) -> Request:
        (params,) = self.intake.params_for_each(params, 1)
        if getattr(params, "n", 1) != 1:
            raise InvalidInputError("add_request takes one sample a request; use `generate` for n above 1.")
        given = self.intake.with_encoder_prompt(prompt if tokens is None else tokens, encoder_prompt)
        ((request,),) = self._with_adapters_checked(
            lambda: self.intake.to_generate([given], params, CallSettings(), streamed)
        )
        request.prompt = prompt
        request.encoder_prompt = encoder_prompt
        if request.finish_reason is not None:
            logger.warning("Request %d failed: %s", request.request_id, request.error)
        self.weights.expect_request()
        self._scheduler_call.add([request])
        return request

    def step(self) -> None:
        with self.weights.open_call(lambda: self._scheduler_call.done):
            self.weights.before_step()
            self._scheduler_call.run_round(seconds=0)

    def run_engine(self) -> None:
        with self.driver.callers.entered(), self.weights.open_call():
            self.weights.start_call()
            try:
                for _ in self._scheduler_call.rounds(math.inf):
                    pass
            except KeyboardInterrupt:
                self._scheduler_call.abort_all()
                raise

    # A server's requests reach only the leader of the replica that runs them.

    def new_server_call(self) -> ServerCall:
        return ServerCall(self.driver)

    def follow_leader(self) -> None:
        """On the other ranks of a replica: run the leader's steps until `ServerCall.release_followers`."""
        self.driver.loop.runner.follow()

    def _make(self, make: MakeRequests) -> list[RequestGroup]:
        def checked_make() -> list[RequestGroup]:
            foreign_code.check_tree(self.driver.loop.runner.model, "")
            return make()

        return self._with_adapters_checked(lambda: make_on_all_ranks(checked_make, self.intake, self.ranks, self.peers))

    def _with_adapters_checked(self, make: MakeRequests) -> list[RequestGroup]:
        """Call `make`, and fail the requests of any new adapter that some rank of the replica refuses."""
        self.intake.adapters.drop_pending()
        groups = make()
        if not (refusals := self.intake.adapters.agree_on_pending()):
            return groups
        for group in groups:
            if (lora := group[0].sampling_params.lora) is not None and lora.id in refusals:
                failure = Failure(FailureKind.INVALID_INPUT, refusals[lora.id])
                group[:] = [request.refused(failure) for request in group]
        return groups

    def _log_failures(self, outputs: list[Request]) -> None:
        for request in outputs:
            if request.error and request.sample_index == 0 and self.ranks.me == self.peers[0]:
                logger.warning("Prompt %d failed: %s", request.prompt_index, request.error)
