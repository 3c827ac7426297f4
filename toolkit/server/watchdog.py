"""Keeps a server answering to signals while its main thread is stuck, and ends it if that thread does not come back."""

import contextlib
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from megaroll.models.parallel.ranks import Ranks, timeout_message
from megaroll.web.listening import Listener

STOP_SECONDS = 10  # after the drain, for the last step and the ranks' goodbyes
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def watched(listener: Listener, ranks: Ranks, drain_seconds: float, give_up: Callable[[str], None]) -> Iterator[None]:
    """Enter it in the main thread. Signals start the listener's drain, and `give_up` must end the process.

    Python runs a signal's handler only in the main thread, and never while that waits in a collective or a kernel.
    So the handlers do nothing, and a thread reads the signals from the wake-up socket.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    previous_handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}

    def watch() -> None:
        if (cause := _wait_for_trouble(reader, listener, ranks, drain_seconds)) is not None:
            give_up(cause)

    thread = threading.Thread(target=watch, name="megaroll-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_descriptor)
        writer.close()
        thread.join()
        reader.close()


def _wait_for_trouble(signals: socket.socket, listener: Listener, ranks: Ranks, drain_seconds: float) -> str | None:
    """Why the server must be ended by force, or None once it has stopped by itself."""
    heartbeat = ranks.heartbeat
    signals.settimeout(heartbeat.interval)
    deadline = None
    while True:
        with contextlib.suppress(TimeoutError):
            if not (received := signals.recv(1)):
                return None
            if received[0] in _SIGNALS:
                listener.handle_exit(received[0], None)
                deadline = deadline or time.monotonic() + drain_seconds + STOP_SECONDS
        if (stall := heartbeat.tick()) is not None:
            return timeout_message(stall)
        if deadline is None:
            continue
        if (stall := heartbeat.stall) is not None:
            return f"{stall}, so the server stops without draining."
        if time.monotonic() > deadline:
            return f"The engine was still busy {STOP_SECONDS} s after --drain-seconds, so the server stops without it."
