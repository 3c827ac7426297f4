"""Messages from one rank to another on its host, in order, through shared memory."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from megaroll.ops import native
from megaroll.ops.exchange import SIGNAL_BYTES, Wait, address_of

T = TypeVar("T")

_HEADER_BYTES = 64  # a message's length, on a cache line of its own
_TOO_LONG = -1


class Route(NamedTuple):
    sender: int
    receiver: int
    tag: int
    num_slots: int
    slot_bytes: int

    @property
    def num_bytes(self) -> int:
        return 2 * SIGNAL_BYTES + self.num_slots * self.slot_bytes


class Mailbox:
    """One end of a ring of slots. A message that is too long for one leaves a note, and goes by another way."""

    def __init__(self, memory: memoryview, route: Route, spin_nanoseconds: int, wait: Wait) -> None:
        self._route = route
        self._spin_nanoseconds = spin_nanoseconds
        self._wait = wait
        self._sent = address_of(memory)  # the signals that count the messages
        self._read = self._sent + SIGNAL_BYTES
        starts = range(2 * SIGNAL_BYTES, route.num_bytes, route.slot_bytes)
        self._lengths = [memory[start : start + _HEADER_BYTES].cast("q") for start in starts]
        self._bodies = [memory[start + _HEADER_BYTES : start + route.slot_bytes] for start in starts]
        self._count = 0  # that this end has handled

    def put(self, message: bytes | memoryview) -> bool:
        """Whether it fitted. It waits only if every slot is unread."""
        route = self._route
        self._wait_for(self._read, self._count + 1 - route.num_slots, route.receiver)
        slot = self._count % route.num_slots
        fits = len(message) <= len(self._bodies[slot])
        if fits:
            self._bodies[slot][: len(message)] = message
        self._lengths[slot][0] = len(message) if fits else _TOO_LONG
        self._count += 1
        native.raise_to(self._sent, self._count)
        return fits

    def get(self, decode: Callable[[memoryview], T], otherwise: Callable[[], T]) -> T:
        """The next message, which `decode` must copy. For one that did not fit, the result of `otherwise`."""
        route = self._route
        self._wait_for(self._sent, self._count + 1, route.sender)
        slot = self._count % route.num_slots
        length = self._lengths[slot][0]
        value = otherwise() if length == _TOO_LONG else decode(self._bodies[slot][:length])
        self._count += 1
        native.raise_to(self._read, self._count)
        return value

    def _wait_for(self, signal: int, count: int, peer: int) -> None:
        if not native.wait_for(signal, count, self._spin_nanoseconds):
            self._wait(lambda: None if native.wait_for(signal, count, 0) else peer)
