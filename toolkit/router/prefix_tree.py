"""Which workers have seen which prefixes, within an expiry time and a hard cap."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

_SHARD_SHIFT = 56  # an entry's top byte picks its shard


class PrefixTree:
    """A key is a chained 64-bit hash, so it names a node and the path to it, and the tree needs no edges.

    An entry says that one worker has seen one node: it is the key xor the worker's random 64-bit tag. Entries are
    listed by age, and a parent is always younger than its children. So the oldest entry is a leaf, and what a worker
    holds of a path is a prefix of it.

    The list lives in arrays and the index in many small dicts of numbers. One OrderedDict would be shorter, but at
    this size it stalls a decision whenever it is rehashed or the garbage collector walks it.
    """

    def __init__(self, max_size: int, ttl_seconds: float) -> None:
        self.max_size = max_size
        self._ttl_seconds = ttl_seconds
        self.clear()

    def clear(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(1 << 64 - _SHARD_SHIFT)]  # entry -> slot
        # By slot. Slot 0 closes the ring: the oldest entry is next after it, and the youngest comes before it.
        self._entries = array("Q", [0])
        self._times = array("d", [0])
        self._previous = array("i", [0])
        self._next = array("i", [0])
        self._free_slots = array("i")

    def __len__(self) -> int:
        return len(self._entries) - 1 - len(self._free_slots)

    def holds(self, key: int, tag: int, now: float) -> bool:
        """Whether the worker has seen the prefix within the expiry time."""
        entry = key ^ tag
        slot = self._shards[entry >> _SHARD_SHIFT].get(entry)
        return slot is not None and self._times[slot] > now - self._ttl_seconds

    def match(self, keys: Sequence[int], tag: int, now: float) -> int:
        """How many of the leading blocks the worker holds."""
        return bisect_left(keys, True, key=lambda key: not self.holds(key, tag, now))

    def insert(self, keys: Sequence[int], tag: int, now: float) -> None:
        """`now` must never go back."""
        shards = self._shards
        entries = self._entries
        times = self._times
        previous = self._previous
        following = self._next
        for key in reversed(keys[: self.max_size]):
            entry = key ^ tag
            shard = shards[entry >> _SHARD_SHIFT]
            if slot := shard.get(entry):
                self._unlink(slot)
            else:
                slot = shard[entry] = self._take_slot()
                entries[slot] = entry
            times[slot] = now
            previous[slot] = previous[0]
            following[slot] = 0
            following[previous[0]] = slot
            previous[0] = slot

    def expire(self, now: float, limit: int) -> int:
        """Drop up to `limit` expired entries, and count them. They have stopped matching anyway."""
        for count in range(limit):
            if not self._next[0] or self._times[self._next[0]] > now - self._ttl_seconds:
                return count
            self._free_slots.append(self._drop_oldest())
        return limit

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        if len(self._entries) > self.max_size:
            return self._drop_oldest()
        for column in (self._entries, self._times, self._previous, self._next):
            column.append(0)
        return len(self._entries) - 1

    def _drop_oldest(self) -> int:
        slot = self._next[0]
        entry = self._entries[slot]
        del self._shards[entry >> _SHARD_SHIFT][entry]
        self._unlink(slot)
        return slot

    def _unlink(self, slot: int) -> None:
        before = self._previous[slot]
        after = self._next[slot]
        self._next[before] = after
        self._previous[after] = before
