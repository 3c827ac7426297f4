"""A view of the waiting queue that skips the sequences whose adapter can get no slot in this step."""

from collections.abc import Callable, Iterable

from megaroll.base.errors import Failure, FailureKind, MegarollError
from megaroll.engines.lora.slot_pool import SlotPool
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.scheduling.waiting import WaitingQueue

_MAX_SET_ASIDE = 256  # in one step


class SlotQueue:
    """After `patience` sequences have overtaken one that waits for a slot, admission stops until a slot is free."""

    def __init__(
        self, waiting: WaitingQueue, slots: SlotPool, patience: int, finish: Callable[[Sequence, str, Failure], None]
    ) -> None:
        self._waiting = waiting
        self._slots = slots
        self._patience = patience
        self._finish = finish
        self._aside: list[Sequence] = []
        self._first_blocked: Sequence | None = None
        self._times_passed = 0

    def peek(self, running: Iterable[Sequence]) -> Sequence | None:
        """The first sequence whose adapter, if any, has a slot. Those before it are set aside until `put_back`."""
        in_use = None
        while (sequence := self._waiting.peek()) is not None:
            if (adapter := sequence.request.decoding.adapter) is None:
                return sequence
            in_use = in_use or {theirs for other in running if (theirs := other.request.decoding.adapter)}
            if adapter in in_use or self._slots.has_room(in_use):
                try:
                    self._slots.claim(adapter, in_use)
                    return sequence
                except MegarollError as error:
                    for each in (*sequence.forks, sequence):
                        self._finish(each, "error", Failure(FailureKind.ADAPTER_LOAD, str(error)))
                    continue
            if not self._aside and self._first_blocked is not sequence:
                self._first_blocked = sequence
                self._times_passed = 0
            if self._times_passed >= self._patience or len(self._aside) == _MAX_SET_ASIDE:
                break
            self._waiting.remove(sequence)
            self._aside.append(sequence)
        return None

    def remove(self, peeked: Sequence) -> None:
        self._waiting.remove(peeked)
        if self._aside:
            self._first_blocked = self._aside[0]
            self._times_passed = self._times_passed + 1

    def put_back(self) -> None:
        for sequence in self._aside:
            self._waiting.push(sequence)
        self._aside.clear()
