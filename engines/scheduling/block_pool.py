"""A cache's blocks or state slots, as integers: who holds them, and which can be found again by their prefix."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is free, held by some sequences, or idle: held by none, but kept for its contents."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders: list[int] = []  # a reference count for each block used so far; the rest are untouched memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self.holders) + len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif len(self.holders) < self.num_blocks:
            block = len(self.holders)
            self.holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self.holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self.holders[block] += 1

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted before its start, without which it is useless
            assert self.holders[block] > 0
            self.holders[block] -= 1
            if self.holders[block] > 0:
                continue
            if block in self._keys:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Enter a full block in the prefix cache."""
        if key not in self._by_key and block not in self._keys:
            self._by_key[key] = block
            self._keys[block] = key

    def withdraw(self, block: int) -> None:
        """Remove a block from the prefix cache, as when its only holder is about to overwrite it."""
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def is_published(self, block: int) -> bool:
        return block in self._keys

    def get(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def forget_prefixes(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._by_key.clear()
        self._keys.clear()
