"""A replica's leader under a server: take in what has arrived, step, and hand over what is new."""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.request import Request
from megaroll.engines.frontend.driver import Call
from megaroll.engines.frontend.intake import Samples
from megaroll.engines.text import TextEngine
from megaroll.server.messages import Abort, Command, Cursor, Delta, Ending, Job, Load, News, Nudge, Opening, Prepared
from megaroll.server.ranks import STOP, Rank, failure_of

_PREPARING_THREADS = 4  # so that one slow image or grammar holds up no other request
MAX_PROMPT_SCORES = 1 << 23  # a prompt is scored once, but its answer spells that out for each sample


@dataclass(eq=False)
class _OpenJob:
    job: Job
    arrived: float
    groups: list[Samples] = field(default_factory=list)
    unfinished: int = 0  # samples that have started
    aborted: bool = False


@dataclass(slots=True)
class _Sample:
    owner: _OpenJob
    index: int
    cursor: Cursor
    first_token: float | None = None
    opened: bool = False


class Leader(Rank):
    """Replicas step on their own, unless they share experts. Then the first of them, the hub, starts each round."""

    def __init__(self, engine: TextEngine, report: Callable[[Any], None]) -> None:
        super().__init__(engine, report)
        self._driver, self._scheduler, self._ranks = self._calls.driver, self._calls.scheduler, self._calls.ranks
        self._ep_leaders = self._ranks.ep_leaders
        self._is_hub = self._ranks.me == self._ep_leaders[0]
        self._call = Call([self._ranks.me])
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "megaroll-prepare")
        self._jobs: dict[int, _OpenJob] = {}
        self._held: dict[int, _OpenJob] = {}  # those that arrived during a pause
        self._pause_mode: str | None = None
        self._samples: dict[int, _Sample] = {}  # by request id, as is the next
        self._without_token: set[int] = set()
        self._unscheduled: list[Request] = []  # that had finished when they were made
        self._load = Load()

    def post(self, message: Any) -> None:
        if isinstance(message, Job):
            opened = self._jobs[message.id] = _OpenJob(message, time.monotonic())
            self._preparing.submit(self._prepare, opened)
            return
        super().post(message)
        if not self._is_hub:
            self._report(Nudge(self._ep_leaders[0]))

    def run(self) -> None:
        busy = False
        try:
            while True:
                for command in self._start_round(busy):
                    self._obey(command)
                    if command.name == STOP:
                        return
                (busy,) = self._loop.any_in_ep_group(self._has_work())
                if busy:
                    self._loop.step()
                else:
                    self._loop.drain()
                self._hand_over()
        finally:
            self._preparing.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, opened: _OpenJob) -> None:
        """Tokenize, decode images and compile grammars, away from the steps and the event loop."""
        job = opened.job
        try:
            opened.groups = self._requests_of(job)
        except Exception as error:
            del self._jobs[job.id]
            self._report(Prepared(job.id, failure_of(error)))
        else:
            self._report(Prepared(job.id, None))
            self.post(opened)

    def _requests_of(self, job: Job) -> list[Samples]:
        order, intake, groups, num_scores = job.order, self._calls.intake, [], 0
        seeds = self._calls.new_seeds(job.prompt_indexes, [None] * len(order.prompts))
        for prompt, index, seed in zip(order.prompts, job.prompt_indexes, seeds, strict=True):
            if order.generates:
                samples = intake.for_generating(prompt, order.params, index, seed, order.streamed, order.settings)
            else:
                samples = intake.for_scoring(prompt, [], order.params, index, order.settings)
            if error := samples[0].error:
                raise InvalidInputError(f"Prompt {index}: {error}" if index else error)
            if getattr(order.params, "prompt_logprobs", False):
                num_scores += len(samples) * len(samples[0].prompt_tokens) * (1 + order.params.top_logprobs)
            if num_scores > MAX_PROMPT_SCORES:
                raise InvalidInputError(
                    f"The answer would hold over {MAX_PROMPT_SCORES:,} log-probabilities of prompts; "
                    "ask for fewer prompts, samples or likeliest tokens."
                )
            for request in samples if order.cache_salt else ():
                request.decoding.salts.append((0, hashlib.sha256(f"salt {order.cache_salt}".encode()).digest()))
            groups.append(samples)
        return groups

    def _start_round(self, busy: bool) -> list[Command]:
        commands = self._read_inbox(wait=not busy) if self._is_hub else []
        commands = self._ranks.exchange(self._ep_leaders, commands)[0]
        if not self._is_hub:
            self._read_inbox(wait=False)
        return commands

    def _read_inbox(self, wait: bool) -> list[Command]:
        commands = []
        for _ in range(max(self._inbox.qsize(), wait)):
            match message := self._inbox.get():
                case Exception():
                    raise message
                case Command():
                    commands.append(message)
                case Abort() if (opened := self._jobs.get(message.id)) is not None:
                    self._abort(opened)
                case _OpenJob() if self._pause_mode and not message.aborted:
                    self._held[message.job.id] = message
                case _OpenJob():
                    self._start(message)
        return commands

    def _obey(self, command: Command) -> None:
        self._loop.drain()
        self._hand_over()
        self._loop.runner.dismiss_followers()
        if command.name == "pause":
            self._pause_mode = command.arguments["mode"]
        elif command.name == "resume":
            self._pause_mode = None
            while self._held:
                self._start(self._held.pop(next(iter(self._held))))
        super()._obey(command)

    def _has_work(self) -> bool:
        return self._state.ready and self._pause_mode != "keep" and bool(self._scheduler.requests)

    def _start(self, opened: _OpenJob) -> None:
        order = opened.job.order
        for samples, prompt_index in zip(opened.groups, opened.job.prompt_indexes, strict=True):
            for index, request in enumerate(samples, prompt_index * order.samples_a_prompt):
                self._samples[request.request_id] = _Sample(opened, index, order.cursor())
                self._without_token.add(request.request_id)
            opened.unfinished += len(samples)
            if samples[0].finish_reason is None:
                self._driver.open(self._call, {request.request_id: request for request in samples}, 0)
            else:
                self._unscheduled += samples
        if opened.aborted:
            self._abort(opened)

    def _abort(self, opened: _OpenJob) -> None:
        """A job that has not started does so first, so that its samples end like any other."""
        opened.aborted = True
        if self._held.pop(opened.job.id, None):
            return self._start(opened)
        for samples in opened.groups if opened.unfinished else ():
            for request in reversed(samples):  # forks first, so that none is promoted in vain
                self._scheduler.abort_request(request.request_id)

    def _hand_over(self) -> None:
        scheduler, now = self._scheduler, time.monotonic()
        active, pool = scheduler.active_request_pool, scheduler.pool
        for request_id in [each for each in active if each in self._without_token] if self._without_token else ():
            if active[request_id].generated_tokens:
                self._samples[request_id].first_token = now
                self._without_token.remove(request_id)
        changed, self._unscheduled = self._unscheduled + self._driver.share_news(self._call), []
        waiting = len(scheduler.waiting_request_pool) + sum(sum(map(len, job.groups)) for job in self._held.values())
        load = Load(len(active), waiting, pool.num_blocks - pool.num_available, scheduler.num_preemptions)
        if changed or load != self._load:
            self._load = load
            self._report(News(load, [self._news_of(request, now) for request in changed]))

    def _news_of(self, request: Request, now: float) -> tuple[int, Delta]:
        sample = self._samples[request.request_id]
        owner, delta = sample.owner, sample.cursor.advance(request)
        delta.index = sample.index
        if not sample.opened:
            sample.opened = True
            scores = list(request.prompt_log_probs or ()), list(request.prompt_top_logprobs or ())
            place = request.prompt_index, request.sample_index
            delta.opening = Opening(*place, request.prompt_tokens, *scores, request.num_cached_tokens)
        if (reason := request.finish_reason) is not None:
            first = sample.first_token or now
            delta.ending = Ending(
                reason="length" if reason == "stop" and not owner.job.order.generates else reason,
                failure=request.failure,
                num_tokens=len(request.generated_tokens),
                weight_version=self._state.weight_version,
                first_token_seconds=first - owner.arrived,
                decode_seconds=now - first,
            )
            del self._samples[request.request_id]
            self._without_token.discard(request.request_id)
            owner.unfinished -= 1
            if not owner.unfinished:
                del self._jobs[owner.job.id]
        return owner.job.id, delta
