"""Drives calls to their end, in rounds: leaders step, and then all ranks of the call learn what is new."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megaroll.controllers.request import Request
from megaroll.engines.frontend.interrupts import deferred_interrupt
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.step.loop import StepLoop


@dataclass(eq=False)
class Call:
    """Requests that `peers` all hold copies of, under the same keys. One replica runs each of them."""

    peers: list[int]
    open: dict[int, Request] = field(default_factory=dict)
    ours: set[int] = field(default_factory=set)  # the open keys that this rank schedules
    changed: dict[int, None] = field(default_factory=dict)
    shared_tokens: dict[int, int] = field(default_factory=dict)  # how many of each the peers have
    ep_group_busy: bool = False

    @property
    def done(self) -> bool:
        return not self.open and not self.ep_group_busy


class Driver:
    def __init__(self, loop: StepLoop) -> None:
        self.loop, self._scheduler, self._ranks = loop, loop.scheduler, loop.runner.model.ranks
        self.loose = Call(self._ranks.replica)  # the requests of `scheduler.add_request`, by id
        self._stepping = self._closed = False
        self._num_pausing = 0
        self._stepped = threading.Condition(self._scheduler.lock)

    def submit(self, call: Call, samples: dict[int, Request]) -> None:
        """Queue the samples of one prompt here."""
        notify = self._notify_loose if call is self.loose else functools.partial(self._notify, call)
        self._scheduler.submit(
            [Sequence.of(request, functools.partial(notify, key)) for key, request in samples.items()]
        )
        if self._ranks.is_leader:
            call.ours.update(samples)

    def open(self, call: Call, samples: dict[int, Request], number: int) -> None:
        """On all of a call's ranks: add the samples of one prompt. `number` picks the replica that runs them."""
        sharers = [leader for leader in self._ranks.leaders if leader in call.peers]
        call.open |= samples
        if len(call.peers) > 1:
            call.shared_tokens |= {key: len(request.generated_tokens) for key, request in samples.items()}
        if sharers[number % len(sharers)] == self._ranks.me:
            self.submit(call, samples)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which no step is in flight, and no other thread starts one."""
        with self._stepped:
            self._num_pausing += 1
            try:
                self._stepped.wait_for(lambda: not self._stepping)
                self.loop.drain()
                yield
            finally:
                self._num_pausing -= 1
                self._stepped.notify_all()

    def advance(self, call: Call, seconds: float) -> list[Request]:
        """One round: step for about `seconds`, but at least once. Returns the requests that have news."""
        if len(call.peers) == len(self._ranks.ep_group) == 1:
            with deferred_interrupt() as interrupts:
                deadline = time.monotonic() + seconds
                self._step_alone(call)
                while call.open and not (call.changed or interrupts) and time.monotonic() < deadline:
                    self._step_alone(call)
                return self.share_news(call)
        with self._ranks.fatal():
            if self._ranks.is_leader:
                self._lead(call, time.monotonic() + seconds)
            else:
                self.loop.runner.follow()
            if call is not self.loose and self.loose.open:
                self.share_news(self.loose)
            return self.share_news(call)

    def share_news(self, call: Call) -> list[Request]:
        with self._scheduler.lock:
            keys, call.changed = list(call.changed), {}
            if len(call.peers) > 1:
                keys = self._exchange(call, keys)
            requests = [call.open[key] for key in keys]
            for key, request in zip(keys, requests, strict=True):
                if request.finish_reason is not None:
                    self._forget(call, key)
        return requests

    def abandon(self, call: Call) -> None:
        """Abort what is left of a call, and take its requests out of the completed pool."""
        with deferred_interrupt(), self._scheduler.lock:
            unfinished = bool(call.ours)
            for key in sorted(call.ours, reverse=True):  # forks first, so that none is promoted in vain
                request_id = call.open[key].request_id
                if (sequence := self._scheduler.sequence(request_id)) is not None:
                    sequence.notify = functools.partial(self._scheduler.completed_request_pool.pop, request_id)
                    self._scheduler.abort_request(request_id)
                self._forget(call, key)
            call.open.clear()
            if unfinished and self._ranks.num_stages > 1 and not (self._ranks.broken or self._closed):
                with self._ranks.fatal():
                    self.loop.drain()  # or a pipeline's steps in flight would hold their blocks until the next call

    def close(self) -> None:
        """Abort every request, and wait for a step that another thread is running."""
        with self._stepped:
            self._closed = True
            for request_id in reversed(list(self._scheduler.requests)):
                self._scheduler.abort_request(request_id)
            self._stepped.wait_for(lambda: not self._stepping)

    def _step_alone(self, call: Call) -> None:
        """Several threads may have calls open. One of them steps, for all."""
        with self._stepped:
            if call.changed and call is not self.loose:
                return
            if self._stepping or self._num_pausing:
                self._stepped.wait()
                return
            self._stepping = True
        try:
            self.loop.step()
        finally:
            with self._stepped:
                self._stepping = False
                self._stepped.notify_all()

    def _lead(self, call: Call, deadline: float) -> None:
        # One pass in all: searching anew at each step would walk over more and more finished requests.
        ids = (call.open[key].request_id for key in call.ours)
        awaited = next(ids, None)
        while True:
            self.loop.step()
            while awaited is not None and awaited not in self._scheduler.requests:
                awaited = next(ids, None)
            busy = awaited is not None
            # Agreed, since one replica's clock must not decide how many steps another takes.
            call.ep_group_busy, late = self.loop.any_in_ep_group(busy, time.monotonic() >= deadline)
            if late or not call.ep_group_busy:
                break
        if not call.ep_group_busy:
            self.loop.drain()
        self.loop.runner.dismiss_followers()

    def _exchange(self, call: Call, keys: list[int]) -> list[int]:
        news: dict[int, dict[str, Any]] = {}
        for key in keys if self._ranks.is_leader else ():
            news[key] = call.open[key].news(call.shared_tokens.get(key, 0))
            call.shared_tokens[key] = len(call.open[key].generated_tokens)
        reports = self._ranks.exchange(call.peers, (news, self._ranks.is_leader and call.ep_group_busy))
        call.ep_group_busy = any(busy for _, busy in reports)
        for rank, (theirs, _) in zip(call.peers, reports, strict=True):
            for key, item in theirs.items() if rank != self._ranks.me else ():
                self._catch_up(call, key, item)
        return [key for theirs, _ in reports for key in theirs]

    def _catch_up(self, call: Call, key: int, news: dict[str, Any]) -> None:
        request = call.open[key]
        request.catch_up(news)
        if call is not self.loose:
            return
        # A follower's scheduler holds these too, so that its pools read like the leader's.
        if (sequence := self._scheduler.sequence(key)) is not None:
            if request.finish_reason is None:
                sequence.notify()
            else:
                self._scheduler.finish(sequence, request.finish_reason, request.failure)

    def _forget(self, call: Call, key: int) -> None:
        request = call.open.pop(key)
        call.ours.discard(key)
        call.changed.pop(key, None)
        call.shared_tokens.pop(key, None)
        if call is not self.loose:
            self._scheduler.completed_request_pool.pop(request.request_id, None)

    def _notify(self, call: Call, key: int) -> None:
        call.changed[key] = None

    def _notify_loose(self, key: int) -> None:
        request = self.loose.open[key]
        self.loose.changed[key] = None
        if (stream := self._scheduler.streams.get(key)) is not None:
            stream.put(request)
            if request.finish_reason is not None:
                stream.finish()
