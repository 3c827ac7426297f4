"""Who runs the steps: one thread at a time in a single process, or the leader of a replica of several ranks."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from megaroll.base.errors import InvalidInputError
from megaroll.engines.frontend.callers import Callers
from megaroll.engines.step.loop import StepLoop

_POLL_SECONDS = 0.2  # the longest that a thread which waits for `wake` takes to notice Ctrl-C or an abort


class Driver:
    def __init__(self, loop: StepLoop, shares_prompts: bool) -> None:
        self.loop = loop
        self.scheduler = loop.scheduler
        self.ranks = loop.runner.model.ranks
        self.callers = Callers(has_other_ranks=len(self.ranks.world if shares_prompts else self.ranks.ep_group) > 1)
        self.suspended = False  # while the engine is asleep or lacks weights; change it only inside `paused`
        self.before_resuming: Callable[[], None] | None = None  # runs in place of a step, until it unsets itself
        self.num_steps = 0  # that this rank has scheduled for calls
        self._stepping = False
        self._closed = False
        self._num_pausing = 0
        self._stepped = threading.Condition(self.scheduler.lock)

    def step_or_wait(self, is_needed: Callable[[], bool]) -> None:
        """Run one step for the calls of all threads, or wait: for the thread that is doing so, or for `wake`.

        `is_needed` is asked under the lock, because another thread's step may just have done the caller's work.
        """
        with self._stepped:
            if not is_needed():
                return
            if self._closed:  # a request may have come in while another thread was closing
                return self._abort_all()
            if self._stepping or self._num_pausing or self.suspended:
                self._stepped.wait(_POLL_SECONDS)
                return
            if (resume := self.before_resuming) is not None:
                return resume()
            self._stepping = True
            self.num_steps += 1
        try:
            with self.callers.stepping():
                self.loop.step()
        finally:
            with self._stepped:
                self._stepping = False
                self._stepped.notify_all()

    def lead(self, request_ids: Iterator[int], deadline: float) -> bool:
        """On a leader: step until the deadline, or until every replica of the EP group has finished its requests.

        Returns whether any of those replicas still has work. The followers stay in `Runner.follow` until then.
        """
        # The ids are walked once in all. Searching anew at each step would pass more and more finished requests.
        awaited = next(request_ids, None)
        while True:
            with self.callers.stepping():
                self.loop.step()
            self.num_steps += 1
            while awaited is not None and awaited not in self.scheduler.requests:
                awaited = next(request_ids, None)
            # The leaders agree on both, since one replica's clock must not decide how many steps another takes.
            busy, late = self.loop.any_in_ep_group(awaited is not None, time.monotonic() >= deadline)
            if late or not busy:
                break
        if not busy:
            self.loop.drain()
        self.loop.runner.dismiss_followers()
        return busy

    def drain_pipeline(self) -> None:
        """After aborts: commit a pipeline's steps in flight, which would hold their blocks until the next call."""
        if self.ranks.num_stages > 1 and not (self.ranks.broken or self._closed):
            with self.ranks.fatal():
                self.loop.drain()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which no step is in flight, and no other thread starts one."""
        with self.callers.entered(), self._stepped:
            self._num_pausing += 1
            try:
                self._stepped.wait_for(lambda: not self._stepping)
                if self._closed:  # by another thread, since this one's call began
                    raise InvalidInputError("This engine is closed; load it again.")
                self.loop.drain()
                yield
            finally:
                self._num_pausing -= 1
                self._stepped.notify_all()

    def close(self) -> None:
        """Abort every request, and wait for a step that another thread is running."""
        with self.callers.entered(), self._stepped:
            self._closed = True
            self.before_resuming = None
            self._abort_all()
            self._stepped.wait_for(lambda: not self._stepping)

    def _abort_all(self) -> None:
        for request_id in reversed(list(self.scheduler.requests)):
            self.scheduler.abort_request(request_id)
        self._stepped.notify_all()
