"""Carries messages between rank 0 and another rank in threads, so that neither has to stop stepping."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megaroll.models.parallel.ranks import SERVER, Ranks


class Link:
    """A thread blocks on the peer's next message, so it also learns at once if the peer dies."""

    def __init__(self, ranks: Ranks, peer: int) -> None:
        self._ranks = ranks
        self._peer = peer
        self._sender = ThreadPoolExecutor(1, "megaroll-send")

    def start(self, on_message: Callable[[Any], None], on_failure: Callable[[Exception], None]) -> None:
        self._on_message = on_message
        self._on_failure = on_failure
        self._receiver = threading.Thread(target=self._receive, name="megaroll-receive", daemon=True)
        self._receiver.start()

    def send(self, message: object) -> None:
        """May be called from any thread. None marks the end of the messages."""
        self._sender.submit(self._send, message)

    def join(self) -> None:
        """Wait for the peer's last message."""
        self._receiver.join()

    def _send(self, message: object) -> None:
        try:
            self._ranks.send(message, [self._peer], SERVER)
        except Exception as error:
            self._on_failure(error)

    def _receive(self) -> None:
        try:
            while (message := self._ranks.receive(self._peer, SERVER)) is not None:
                self._on_message(message)
        except Exception as error:
            self._on_failure(error)
