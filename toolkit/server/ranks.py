"""What every rank does: obey the core's commands. Between them, a follower runs the steps that its leader sends."""

import logging
import queue
from collections.abc import Callable
from typing import Any

from megaroll.base.errors import Failure, FailureKind, MegarollError
from megaroll.engines.text import TextEngine
from megaroll.server.messages import Command, Obeyed, State

logger = logging.getLogger(__name__)

STOP = "stop"
_ENGINE_METHODS = ("sleep", "wake", "reset_prefix_cache", "add_lora", "remove_lora")


class Rank:
    """`run` takes the thread that loaded the engine, since each thread that computes gets an OpenMP pool of its own."""

    def __init__(self, engine: TextEngine, report: Callable[[Any], None]) -> None:
        self._engine, self._calls, self._report = engine, engine._calls, report
        self._loop = self._calls.driver.loop
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._state = State()

    def post(self, message: Any) -> None:
        """From any thread. An exception is raised by `run`."""
        self._inbox.put(message)

    def run(self) -> None:
        while True:
            self._loop.runner.follow()
            if isinstance(command := self._inbox.get(), Exception):
                raise command
            self._obey(command)
            if command.name == STOP:
                return

    def _obey(self, command: Command) -> None:
        failure, version = None, self._state.weight_version
        try:
            if command.name == "update_weights":
                version = self._update_weights(**command.arguments)
            elif command.name in _ENGINE_METHODS:
                getattr(self._engine, command.name)(**command.arguments)
        except Exception as error:
            failure = failure_of(error)
        self._state = State(self._calls.weights.asleep, self._calls.weights.is_ready, version)
        self._report(Obeyed(command.id, failure, self._state, self._has_work()))

    def _update_weights(self, source: str, iteration: int | str | None, label: str | None) -> str:
        """Clients name versions with any text, and the engine with integers."""
        number = int(label) if label and label.isascii() and label.isdecimal() else None
        self._engine.update_weights(source, iteration=iteration, version=number)
        return label or str(self._engine.weight_version)

    def _has_work(self) -> bool:
        return False


def failure_of(error: Exception) -> Failure:
    if isinstance(error, MegarollError | OSError):
        return Failure(FailureKind.INVALID_INPUT, str(error))
    logger.error("A request failed.", exc_info=error)
    return Failure(FailureKind.INTERNAL, f"The server failed with {type(error).__name__}; its log has the details.")
