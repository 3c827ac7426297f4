"""Which adapter each slot holds. The runner loads a slot when a step first names its new adapter."""

from collections import OrderedDict
from collections.abc import Collection

from megaroll.controllers.lora import Adapter


class SlotPool:
    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._holders: OrderedDict[Adapter, None] = OrderedDict()  # least recently admitted first

    def has_room(self, in_use: Collection[Adapter]) -> bool:
        return len(in_use) < self._num_slots

    def claim(self, adapter: Adapter, in_use: Collection[Adapter]) -> None:
        """Give it a slot, unless it has one. If its files have gone, this raises and nobody loses a slot."""
        if adapter.slot is None:
            adapter.active = adapter.fetch(adapter)
            adapter.slot = len(self._holders)
            if adapter.slot == self._num_slots:
                idle = next(holder for holder in self._holders if holder not in in_use)
                adapter.slot = idle.slot
                idle.slot = None
                idle.active = None
                del self._holders[idle]
        self._holders[adapter] = None
        self._holders.move_to_end(adapter)

    def clear(self) -> None:
        """No request may be running."""
        for holder in self._holders:
            holder.slot = holder.active = None
        self._holders.clear()
