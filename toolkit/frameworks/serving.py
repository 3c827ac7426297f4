"""An engine that steps on a thread of its own, inside a process that belongs to a framework."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from megaroll.base.errors import RankError, one_line
from megaroll.controllers.request import Request
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine

logger = logging.getLogger(__name__)

T = TypeVar("T")
_POLL_SECONDS = 0.002  # how soon an idle replica notices that another needs its experts


class EngineThread:
    """Requests and aborts go to a replica's leader alone, and join between two steps. Commands go to every rank.

    While the engine sleeps, the thread uses neither the model nor the other ranks, so a trainer may.
    """

    def __init__(self, build: Callable[[], TextEngine], deliver: Callable[[list[Request]], None]) -> None:
        """All ranks must call. The thread runs `build`, since each thread that computes gets its own OpenMP pool."""
        self._deliver = deliver
        self._inbox: queue.SimpleQueue[Request | int | None] = queue.SimpleQueue()  # an int aborts; None wakes
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._failure: RankError | None = None
        self._lock = threading.Lock()  # so that no command is queued after a failure
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        built: Future[TextEngine] = Future()
        threading.Thread(target=self._main, args=(build, built, device), name="megaroll-engine", daemon=True).start()
        self.engine = built.result()

    def add(self, request: Request) -> None:
        self._inbox.put(request)

    def abort(self, request_id: int) -> None:
        self._inbox.put(request_id)

    def run(self, command: Callable[[], T]) -> Future[T]:
        """Call `command` between two steps. All ranks must, in the same order."""
        done: Future[T] = Future()
        with self._lock:
            self.check()
            self._commands.put((command, done))
        self._inbox.put(None)
        return done

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _main(self, build: Callable[[], TextEngine], built: Future[TextEngine], device: int | None) -> None:
        if device is not None:
            torch.cuda.set_device(device)
        _settle(built, build)
        if built.exception() is not None:
            return
        try:
            self._core = EngineCore.of(built.result())
            self._call = self._core.new_server_call()
            while True:
                if self._core.ranks.is_leader:
                    self._lead()
                elif self._core.weights.is_ready:
                    self._core.follow_leader()
                command, done = self._commands.get()
                _settle(done, command)
        except Exception as error:
            logger.exception("The rollout engine failed.")
            with self._lock:
                self._failure = RankError(f"The rollout engine has failed: {one_line(error)}")
            while not self._commands.empty():
                self._commands.get()[1].set_exception(self._failure)

    def _lead(self) -> None:
        """Serve until there is a command."""
        call = self._call
        ranks = self._core.ranks
        if not self._core.weights.is_ready:
            while self._commands.empty():
                self._read_inbox(None)
                self._send(call.take_outputs())
            return
        patience = None if len(ranks.ep_leaders) == 1 else _POLL_SECONDS
        # Replicas that share experts serve each other until all of them have the command.
        while not all(ranks.exchange(ranks.ep_leaders, not self._commands.empty())):
            self._read_inbox(patience if call.is_idle and not call.has_work else 0)
            self._send(call.run_round(seconds=0))
        self._send(call.release_followers())

    def _read_inbox(self, wait_seconds: float | None) -> None:
        try:
            messages = [self._inbox.get(timeout=wait_seconds)]
        except queue.Empty:
            return
        messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for message in messages:
            if isinstance(message, Request):
                self._call.add([message])
            elif message is not None:
                self._core.abort(message)

    def _send(self, outputs: list[Request]) -> None:
        if finished := [request for request in outputs if request.finish_reason is not None]:
            self._deliver(finished)


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
