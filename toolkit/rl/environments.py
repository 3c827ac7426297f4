"""Calls of a rollout's environment: in the caller's thread, in threads of their own, or on an event loop."""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.rl.samples import Sample

Environment = Callable[[Sample], Any]
Blocking = Callable[[], contextlib.AbstractContextManager[object]]

_POLL_SECONDS = 0.05  # how long other replicas may wait for this one while it waits for replies
_END_A_LOOP = (SystemExit, KeyboardInterrupt, StopIteration)  # asyncio cannot pass these on as a call's error
_loop_lock = threading.Lock()


class EnvironmentCalls:
    """Runs one rollout's calls. Each has a future, which holds its reply or its error."""

    def __init__(
        self, function: Environment, threads: int | None, timeout: float | None, default_timeout: float
    ) -> None:
        if not callable(function):
            raise InvalidInputError("environment must be a function of a sample.")
        if threads is not None:
            threads = checks.integer("environment_threads", threads, 1)
        self._function = function
        self._timeout = default_timeout if timeout is None else checks.positive("environment_timeout", timeout)
        # Only a call in another thread can be given up on.
        self._in_threads = (threads, timeout) != (None, None) and not inspect.iscoroutinefunction(function)
        self._num_threads = threads or 1
        self._free_threads = asyncio.Semaphore(self._num_threads)

    def share_threads_with(self, earlier: "EnvironmentCalls") -> None:
        """Its calls may still be running, and count towards our limit."""
        if earlier._num_threads == self._num_threads:
            self._free_threads = earlier._free_threads

    def start(self, sample: Sample, blocking: Blocking) -> Future[Any]:
        """A plain function without threads has returned by the time this does. It runs inside `blocking()`."""
        if self._in_threads:
            return asyncio.run_coroutine_threadsafe(self._in_a_thread(sample), _event_loop())
        done: Future[Any] = Future()
        try:
            with blocking():
                reply = self._function(sample)
        except Exception as error:
            done.set_exception(error)
            return done
        if inspect.isawaitable(reply):
            return asyncio.run_coroutine_threadsafe(self._in_time(reply), _event_loop())
        done.set_result(reply)
        return done

    async def _in_a_thread(self, sample: Sample) -> Any:
        """A thread for each call: one that never returns then holds up neither later calls nor the process's exit."""

        def run() -> None:
            try:
                outcome.set_result(self._function(sample))
            except BaseException as error:
                outcome.set_exception(RuntimeError(repr(error)) if isinstance(error, _END_A_LOOP) else error)

        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        async with self._free_threads:
            threading.Thread(target=run, name="megaroll-environment", daemon=True).start()
            reply = await self._in_time(asyncio.wrap_future(outcome))
        return await self._in_time(reply) if inspect.isawaitable(reply) else reply

    async def _in_time(self, reply: Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await reply
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no reply in {self._timeout:g} s; raise environment_timeout") from None
            raise
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(repr(error)) from error


def followed_by(function: Environment, edit: Callable[[Any], Any]) -> Environment:
    """`function`, whose reply is edited where it is returned. It is async if `function` is."""

    async def awaited(reply: Any) -> Any:
        return edit(await reply)

    async def async_call(sample: Sample) -> Any:
        return await awaited(function(sample))

    def call(sample: Sample) -> Any:
        reply = function(sample)
        return awaited(reply) if inspect.isawaitable(reply) else edit(reply)

    return async_call if inspect.iscoroutinefunction(function) else call


def wait_briefly(calls: Iterable[Future[Any]]) -> None:
    futures.wait(list(calls), _POLL_SECONDS, futures.FIRST_COMPLETED)


def _event_loop() -> asyncio.AbstractEventLoop:
    with _loop_lock:
        return _loop_of(os.getpid())


@functools.cache
def _loop_of(_process: int) -> asyncio.AbstractEventLoop:
    """One loop serves all rollouts: an environment's clients and locks are bound to the first loop that uses them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="megaroll-environments", daemon=True).start()
    return loop
