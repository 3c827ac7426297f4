"""One caller's requests, and the loop that drives them. `generate`, streams, rollouts and the server all use it."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

from megaroll.controllers.request import Request
from megaroll.engines.frontend.driver import Driver
from megaroll.engines.frontend.interrupts import deferred_interrupt
from megaroll.engines.frontend.outputs import Cursor, Delta
from megaroll.engines.scheduling.sequence import Sequence


class Call:
    """Requests of which every rank in `peers` holds a copy. One replica runs each, and sends its deltas to the rest.

    Copies are matched by a key that counts the call's requests, since request ids may differ between replicas.
    """

    def __init__(self, driver: Driver, peers: list[int], background: "SchedulerCall | None" = None) -> None:
        """The requests of `background` run in this call's steps too, so their outputs are shared in its rounds."""
        self.peers = peers
        self._driver = driver
        self._scheduler = driver.scheduler
        self._ranks = driver.ranks
        self._background = background
        self._keys = itertools.count()
        self._open: dict[int, Request] = {}  # by key, until their last output has been taken
        self._ours: set[int] = set()  # the open keys that this rank schedules
        self._changed: dict[int, None] = {}  # an ordered set of the keys that have new output
        self._cursors: dict[int, Cursor] = {}  # how much of each open request the other peers have
        self._unscheduled: list[Request] = []  # these had finished when they were added, such as bad prompts
        self._ep_group_busy = False

    @property
    def done(self) -> bool:
        """Replicas that share experts serve each other, so none is done before all of them are."""
        return not (self._open or self._unscheduled or self._ep_group_busy)

    def rounds(self, seconds: float, keep_going: Callable[[], bool] | None = None) -> Iterator[list[Request]]:
        """The drive loop. Each round steps for about `seconds`, and yields the requests that have new output.

        Between rounds the caller may add and abort requests. `keep_going` replaces the test of `done`.
        """
        self._ep_group_busy = len(self._ranks.ep_group) > 1  # until the first round has asked the other ranks
        yield self._take_unscheduled()
        while keep_going() if keep_going else not self.done:
            yield self.run_round(seconds)

    def run_round(self, seconds: float) -> list[Request]:
        """Step at least once. A rank that is alone returns as soon as there is output."""
        with self._driver.callers.entered():
            return self._run_round(time.monotonic() + seconds)

    def _run_round(self, deadline: float) -> list[Request]:
        if len(self.peers) == len(self._ranks.ep_group) == 1:
            with deferred_interrupt() as interrupts:
                self._driver.step_or_wait(self._needs_step)
                while self._open and not (self._changed or interrupts) and time.monotonic() < deadline:
                    self._driver.step_or_wait(self._needs_step)
                return self.take_outputs()
        with self._ranks.fatal():
            if self._ranks.is_leader:
                request_ids = (self._open[key].request_id for key in self._ours)
                self._ep_group_busy = self._driver.lead(request_ids, deadline)
            else:
                self._driver.loop.runner.follow()
            if self._background is not None and self._background._open:
                self._background.take_outputs()
            return self.take_outputs()

    def add(self, group: list[Request], number: int = 0) -> None:
        """Add the samples of one prompt, or a shared-prefix group. All peers must call; `number` picks the replica."""
        keyed = {next(self._keys): request for request in group}
        if group[0].finish_reason is not None:
            self._unscheduled += group
            return
        leaders = [leader for leader in self._ranks.leaders if leader in self.peers]
        self._register(keyed, submit=leaders[number % len(leaders)] == self._ranks.me)

    def take_outputs(self) -> list[Request]:
        """The requests that have new output, brought up to date on every peer. All peers must call."""
        with self._scheduler.lock:
            keys = list(self._changed)
            self._changed.clear()
            if len(self.peers) > 1:
                keys = self._exchange_deltas(keys)
            requests = [self._open[key] for key in keys]
            for key, request in zip(keys, requests, strict=True):
                if request.finish_reason is not None:
                    self._forget(key)
        return self._take_unscheduled() + requests if self._unscheduled else requests

    def has_requests_in_ep_group(self) -> bool:
        """A `keep_going` for callers whose replicas may add requests between rounds. The whole EP group must call."""
        return any(self._ranks.exchange(self._ranks.ep_group, bool(self._open or self._unscheduled)))

    def abort_all(self) -> None:
        """End the requests that this rank schedules. Their outputs come with the next round."""
        for key in sorted(self._ours, reverse=True):  # forks first, so that none takes its parent's place in vain
            self._scheduler.abort_request(self._open[key].request_id)

    def close(self) -> None:
        """Abort what is unfinished, and leave none of the call's requests in the scheduler's completed pool."""
        scheduler = self._scheduler
        with deferred_interrupt(), scheduler.lock:
            unfinished = sorted(self._ours, reverse=True)
            for key in unfinished:
                request_id = self._open[key].request_id
                if (sequence := scheduler.sequence(request_id)) is not None:
                    # A sequence in flight finishes only after its step, when this call is gone.
                    sequence.notify = functools.partial(scheduler.completed_request_pool.pop, request_id)
                    scheduler.abort_request(request_id)
                self._forget(key)
            self._open.clear()
            if unfinished:
                self._driver.drain_pipeline()

    def _register(self, keyed: dict[int, Request], submit: bool) -> None:
        with self._scheduler.lock:
            self._open |= keyed
            if len(self.peers) > 1:
                self._cursors |= {key: Cursor(request, key, reader_has_copy=True) for key, request in keyed.items()}
            if submit:
                notify = self._notify
                self._scheduler.submit([Sequence.of(keyed[key], functools.partial(notify, key)) for key in keyed])
                if self._ranks.is_leader:
                    self._ours.update(keyed)

    def _take_unscheduled(self) -> list[Request]:
        requests = self._unscheduled
        self._unscheduled = []
        return requests

    def _exchange_deltas(self, keys: list[int]) -> list[int]:
        """Send the leaders' deltas to every peer. Returns the keys that have changed on any of them."""
        is_leader = self._ranks.is_leader
        ours = [self._cursors[key].advance() for key in keys] if is_leader else []
        reports = self._ranks.exchange(self.peers, (ours, is_leader and self._ep_group_busy))
        self._ep_group_busy = any(busy for _, busy in reports)
        for rank, (deltas, _) in zip(self.peers, reports, strict=True):
            if rank != self._ranks.me:
                for delta in deltas:
                    self._apply(delta)
        return [delta.index for deltas, _ in reports for delta in deltas]

    def _apply(self, delta: Delta) -> None:
        self._cursors[delta.index].apply(delta)

    def _needs_step(self) -> bool:
        return not self._changed

    def _notify(self, key: int) -> None:
        self._changed[key] = None

    def _forget(self, key: int) -> None:
        request = self._open.pop(key)
        self._ours.discard(key)
        self._changed.pop(key, None)
        self._cursors.pop(key, None)
        self._leave_completed_pool(request)

    def _leave_completed_pool(self, request: Request) -> None:
        self._scheduler.completed_request_pool.pop(request.request_id, None)


class SchedulerCall(Call):
    """The requests of Megatron's `scheduler.add_request`, whose keys are their ids.

    Users read them from the scheduler's pools and streams, so every rank of the replica keeps those up to date.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver, driver.ranks.replica)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._open

    def add(self, group: list[Request], number: int = 0) -> None:
        (request,) = group
        if request.finish_reason is None:
            self._register({request.request_id: request}, submit=True)
        else:
            self._scheduler.completed_request_pool[request.request_id] = request

    def _apply(self, delta: Delta) -> None:
        super()._apply(delta)
        if (sequence := self._scheduler.sequence(delta.index)) is None:
            return
        if delta.finish is None:
            sequence.notify()
        else:
            self._scheduler.finish(sequence, delta.finish.reason, delta.finish.failure)

    def _needs_step(self) -> bool:
        """`engine.step()` always steps, even if an earlier output has not been taken."""
        return True

    def _notify(self, key: int) -> None:
        super()._notify(key)
        if (stream := self._scheduler.streams.get(key)) is not None:
            request = self._open[key]
            stream.put(request if request.finish_reason is not None else request.snapshot())
            if request.finish_reason is not None:
                stream.finish()

    def _leave_completed_pool(self, request: Request) -> None:
        """Does nothing: that pool is where the user finds the result."""


class ServerCall(Call):
    """All of a server's requests on one replica, which only its leader holds.

    A round is one step. The followers stay in `Runner.follow` between rounds, so a pipeline stays full.
    """

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver, [driver.ranks.me])
        self.paused = False  # while it is set, open requests stay where they are

    @property
    def has_work(self) -> bool:
        return not self.paused and bool(self._scheduler.requests)

    @property
    def is_idle(self) -> bool:
        """Whether no replica of the EP group had work in the last round."""
        return not self._ep_group_busy

    def run_round(self, seconds: float) -> list[Request]:
        loop = self._driver.loop
        (self._ep_group_busy,) = loop.any_in_ep_group(self.has_work)
        if self._ep_group_busy:
            loop.step()
        else:
            loop.drain()
        return self.take_outputs()

    def release_followers(self) -> list[Request]:
        """Commit the steps in flight and let the followers return from `follow`. Returns those steps' outputs."""
        self._driver.loop.drain()
        self._driver.loop.runner.dismiss_followers()
        return self.take_outputs()
