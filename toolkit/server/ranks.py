"""Every rank of a server runs the dispatcher's commands. Between them, a follower runs the steps of its leader."""

import logging
import queue
from collections.abc import Callable

from megaroll.base.errors import Failure, FailureKind, InvalidInputError, MegarollError
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.server.messages import Command, FromRank, Reply, State, ToRank

logger = logging.getLogger(__name__)

STOP = "stop"
_ENGINE_METHODS = ("sleep", "wake", "reset_prefix_cache", "add_lora", "remove_lora")


class Rank:
    """Call `run` in the thread that loaded the engine, since each thread that computes gets its own OpenMP pool."""

    def __init__(self, engine: TextEngine, report: Callable[[FromRank], None]) -> None:
        self._engine = engine
        self._core = EngineCore.of(engine)
        self._report = report
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._state = State()

    def post(self, message: ToRank | Exception) -> None:
        """May be called from any thread. An exception is raised again by `run`."""
        self._inbox.put(message)

    def run(self) -> None:
        while True:
            self._core.follow_leader()
            command = self._inbox.get()
            if isinstance(command, Exception):
                raise command
            assert isinstance(command, Command)
            self._report(self._execute(command))
            if command.name == STOP:
                return

    def _execute(self, command: Command) -> Reply:
        failure = None
        weights = self._core.weights
        version = self._state.weight_version
        try:
            if command.name == "update_weights":
                version = self._update_weights(**command.arguments)
            elif command.name == "transfer":
                getattr(weights.transfers, command.arguments["method"])(**command.arguments["arguments"])
            elif command.name == "commit_update":
                weights.transfers.commit(_number(label := command.arguments["label"]))
                version = label or str(self._engine.weight_version)
            elif command.name == "receive_shards":
                if not weights.transfers.receive(**command.arguments):
                    raise InvalidInputError("That sender offers no update now; let its `send` call this route.")
                version = str(self._engine.weight_version)
            elif command.name == "set_version":
                version = command.arguments["label"]
                if (number := _number(version)) is not None:
                    weights.set_version(number)
            elif command.name in _ENGINE_METHODS:
                getattr(self._engine, command.name)(**command.arguments)
        except Exception as error:
            failure = failure_of(error)
        is_open = weights.transfers.is_open
        self._state = State(
            weights.asleep, weights.is_ready, version, is_open, is_open and weights.transfers.is_complete
        )
        return Reply(command.id, failure, self._state, has_work=False)

    def _update_weights(self, source: str, iteration: int | str | None, label: str | None) -> str:
        self._engine.update_weights(source, iteration=iteration, version=_number(label))
        return label or str(self._engine.weight_version)


def _number(label: str | None) -> int | None:
    """Clients name versions with any text, and the engine with integers."""
    return int(label) if label and label.isascii() and label.isdecimal() else None


def failure_of(error: Exception) -> Failure:
    if isinstance(error, MegarollError | OSError):
        return Failure(FailureKind.INVALID_INPUT, str(error))
    logger.error("A request failed.", exc_info=error)
    return Failure(FailureKind.INTERNAL, f"The server failed with {type(error).__name__}; its log has the details.")
