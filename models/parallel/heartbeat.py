"""Notices a frozen rank, or a callback that does not return. A rank that is only busy or idle is never suspected.

The ranks form a ring. Each beats to the next from a thread, and a beat carries the stall that its sender knows of,
so all ranks learn of it at a cost that does not grow with their number.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist

# The limit of a wait that the heartbeat watches over. A dead peer closes its sockets, which also ends the wait.
PATIENCE = timedelta(days=20)
_BEAT_SECONDS = 1.0
_SUSPECT_SECONDS = 10.0  # of silence, after which a server reports itself unhealthy
_BEAT = 0
_NEVER_SENT = 99


class Cause(IntEnum):
    SILENCE = 1
    DECODING = 2
    TOKENIZING = 3
    ENVIRONMENT = 4


_DESCRIPTIONS = {
    Cause.SILENCE: "has sent no heartbeat",
    Cause.DECODING: "has been in a logits processor or the detokenizer",
    Cause.TOKENIZING: "has been in the tokenizer, chat template or image processor",
    Cause.ENVIRONMENT: "has been in a rollout's environment",
}


class Stall(NamedTuple):
    rank: int
    cause: Cause
    seconds: float

    def __str__(self) -> str:
        return f"Rank {self.rank} {_DESCRIPTIONS[self.cause]} for {self.seconds:.0f} s"


class Heartbeat:
    """A rank that is alone has no threads, and learns of its own stalls only if something calls `tick`."""

    def __init__(self, me: int, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.stall: Stall | None = None
        self._me = me
        self._callbacks: dict[object, Cause] = {}  # those that are running, in any thread
        self._callback_seconds: dict[object, float] = {}
        self._last_tick = time.monotonic()
        self._previous: int | None = None  # the rank whose beats we receive
        self._silent_seconds = 0.0
        self._heard: Stall | None = None  # what its last beat carried
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._group: dist.ProcessGroup | None = None
        self._pid = os.getpid()

    @property
    def interval(self) -> float:
        return min(_BEAT_SECONDS, self.timeout_seconds / 10)

    def start(self, group: dist.ProcessGroup, on_timeout: Callable[[Stall], None]) -> None:
        """`group` is a gloo group of all ranks, for the beats alone. `on_timeout` is called at each overdue tick."""
        self._group = group
        for target, argument in ((self._send, group), (self._receive, group), (self._watch, on_timeout)):
            thread = threading.Thread(target=target, args=(argument,), name="megaroll-heartbeat", daemon=True)
            thread.start()
            self._threads.append(thread)
        atexit.register(self.stop)  # a thread that returns from gloo while Python shuts down aborts the process

    def stop(self) -> None:
        if self._group is None or os.getpid() != self._pid:  # a forked child shares its parent's sockets
            return
        atexit.unregister(self.stop)
        self._stopped.set()
        self._changed.set()
        disconnect(self._group)
        self._group = None
        while self._threads:
            self._threads.pop().join()

    @contextlib.contextmanager
    def callback(self, cause: Cause) -> Iterator[None]:
        """Around code that the user supplied."""
        key = object()
        self._callbacks[key] = cause
        try:
            yield
        finally:
            del self._callbacks[key]

    def tick(self) -> Stall | None:
        """Call it once an `interval`. Returns the stall, if it has outlasted the timeout."""
        with self._lock:
            now = time.monotonic()
            # Time in which this process did not run counts against nobody, so a job may be suspended and resumed.
            elapsed = min(now - self._last_tick, 2 * self.interval)
            self._last_tick = now
            self._silent_seconds += elapsed
            ages = self._callback_seconds
            self._callback_seconds = {key: ages.get(key, -elapsed) + elapsed for key in self._callbacks.copy()}
            stall = self._update()
        return stall if stall is not None and stall.seconds >= self.timeout_seconds else None

    def _update(self) -> Stall | None:
        stalls = [] if self._heard is None else [self._heard]
        if self._previous is not None and self._silent_seconds >= min(_SUSPECT_SECONDS, self.timeout_seconds / 2):
            stalls = [Stall(self._previous, Cause.SILENCE, self._silent_seconds)]
        for key, seconds in self._callback_seconds.items():
            if seconds >= self.timeout_seconds / 2 and (cause := self._callbacks.get(key)) is not None:
                stalls.append(Stall(self._me, cause, seconds))
        stall = max(stalls, key=lambda each: each.seconds, default=None)
        if stall != self.stall:
            self.stall = stall
            self._changed.set()  # news goes round the ring at once, not by one rank a beat
        return stall

    def _watch(self, on_timeout: Callable[[Stall], None]) -> None:
        while not self._stopped.wait(self.interval):
            if (stall := self.tick()) is not None:
                on_timeout(stall)

    def _send(self, group: dist.ProcessGroup) -> None:
        for distance in range(1, group.size()):
            peer = (self._me + distance) % group.size()
            with contextlib.suppress(RuntimeError):  # that rank has closed its engine, so the ring goes on without it
                while not self._stopped.is_set():
                    beat = torch.tensor(self.stall or (0, 0, 0), dtype=torch.float64, device="cpu")
                    group.send([beat], peer, _BEAT).wait(PATIENCE)
                    self._changed.wait(self.interval)
                    self._changed.clear()

    def _receive(self, group: dist.ProcessGroup) -> None:
        beat = torch.empty(3, dtype=torch.float64, device="cpu")
        for distance in range(1, group.size()):
            peer = (self._me - distance) % group.size()
            # The last one may have left because of what it told us, which must outlast it until we have raised too.
            heard = self._heard
            self._hear(peer, None if heard is None or heard.rank == self._previous else heard)
            with contextlib.suppress(RuntimeError):  # as in `_send`
                while not self._stopped.is_set():
                    group.recv([beat], peer, _BEAT).wait(PATIENCE)
                    rank, cause, seconds = beat.tolist()
                    # News ends at the rank that it is about, or where that rank was before it left the ring.
                    has_gone_round = (self._me - rank) % group.size() < distance
                    self._hear(peer, Stall(int(rank), Cause(cause), seconds) if cause and not has_gone_round else None)
        self._hear(None, None)

    def _hear(self, peer: int | None, stall: Stall | None) -> None:
        with self._lock:
            self._previous = peer
            self._heard = stall
            self._silent_seconds = 0.0
            self._update()


def disconnect(group: dist.ProcessGroup) -> None:
    """End every wait on a gloo group, here and on its other ranks.

    Gloo has no abort, but a wait that times out closes all of the group's connections.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
