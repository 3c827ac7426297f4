"""Defers Ctrl-C until the scheduler is in a consistent state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt() -> Iterator[list[int]]:
    """Yields the signals that have arrived, so that a long block can end early. A second one is not deferred."""
    arrived: list[int] = []
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield arrived
        return

    def note(number: int, _: object) -> None:
        if arrived:  # the block may be stuck in a user's callback
            raise KeyboardInterrupt
        arrived.append(number)

    handler = signal.signal(signal.SIGINT, note)
    try:
        yield arrived
    finally:
        signal.signal(signal.SIGINT, handler)
    if arrived:
        signal.raise_signal(signal.SIGINT)
