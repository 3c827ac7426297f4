"""The blocks of layers with a sliding window, which a sequence gives back as its window passes them."""

from megaroll.base.rounding import cdiv
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.scheduling.side_pool import SidePool

# The table entry of a block that has been given back. Equal entries let attention see that samples share a prompt.
PASSED = 0


def blocks_per_sequence(window: int, block_size: int) -> int:
    """The most that a sequence holds while it decodes."""
    return cdiv(window - 1, block_size) + 1


class WindowBlocks(SidePool):
    """A block that is given back stays in the prefix cache, until its memory is needed."""

    def __init__(self, size: int, block_size: int, window: int) -> None:
        super().__init__(size, block_size)
        self._window = window

    def longest_hit(self, keys: list[bytes], num_blocks: int) -> int:
        index = num_blocks - 1
        while index >= self._first_seen(num_blocks):
            if self.pool.get(keys[index]) is None:
                num_blocks = index
            index -= 1
        return num_blocks

    def can_admit(self, sequence: Sequence, num_cached_blocks: int, watermark: int) -> bool:
        held = sum(self.pool.holders[block] > 0 for block in self._cached(sequence, num_cached_blocks))
        needed = min(cdiv(len(sequence.tokens), self._block_size), blocks_per_sequence(self._window, self._block_size))
        return needed - held + watermark <= self.pool.num_available

    def can_fork(self, parent: Sequence, num_shared: int) -> bool:
        return parent.num_passed <= self._first_seen(num_shared // self._block_size)

    def start(self, sequence: Sequence, parent: Sequence | None) -> None:
        num_full = sequence.num_computed // self._block_size
        first = self._first_seen(num_full)
        if parent is None:
            shared = self._cached(sequence, num_full)
        else:
            shared = parent.window_blocks[first : cdiv(sequence.num_computed, self._block_size)]
        self.pool.hold(shared)
        sequence.window_blocks = [PASSED] * first + shared
        sequence.num_passed = first

    def has_room(self, sequence: Sequence) -> bool:
        index = sequence.num_computed // self._block_size
        # It keeps the windows of its forks for as long as there is room.
        self._give_back(sequence, min([index, *(fork.num_shared // self._block_size for fork in sequence.forks)]))
        blocks = sequence.window_blocks
        if self.pool.num_available or (index < len(blocks) and self.pool.holders[blocks[index]] == 1):
            return True
        self._give_back(sequence, index)
        return self.pool.num_available > 0

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks[sequence.num_passed :])
        sequence.window_blocks = []
        sequence.num_passed = 0

    def take(self, sequence: Sequence, end: int, copies: list[tuple[int, int]]) -> int:
        """After `has_room`: get blocks to write its tokens before `end` to. Returns how far they reach."""
        blocks = sequence.window_blocks
        index = sequence.num_computed // self._block_size
        if index < len(blocks):
            if self.pool.holders[shared := blocks[index]] > 1:  # copy on write
                blocks[index] = self.pool.allocate()
                copies.append((shared, blocks[index]))
                self.pool.release([shared])
                sequence.num_sent_blocks = min(sequence.num_sent_blocks, index)
            self.pool.withdraw(blocks[index])
        return self.grow(sequence, end)

    def grow(self, sequence: Sequence, end: int) -> int:
        """Add blocks for the positions before `end`, while there are any. Returns how far they reach."""
        blocks = sequence.window_blocks
        while len(blocks) * self._block_size < end and self.pool.num_available:
            sequence.num_sent_blocks = min(sequence.num_sent_blocks, len(blocks))
            blocks.append(self.pool.allocate())
        return min(end, len(blocks) * self._block_size)

    def reserve_next(self, sequences: list[Sequence]) -> bool:
        """Give each a block for the token that is being sampled, if there are enough."""
        ends = [len(sequence.tokens) + 1 for sequence in sequences]
        for sequence in sequences:
            self._give_back(sequence, sequence.num_computed // self._block_size)
        return all(self.grow(sequence, end) == end for sequence, end in zip(sequences, ends, strict=True))

    def publish(self, sequence: Sequence, indexes: range) -> None:
        for index in range(max(indexes.start, sequence.num_passed), indexes.stop):
            self.pool.publish(sequence.window_blocks[index], sequence.keys[index])

    def _first_seen(self, index: int) -> int:
        """The first block that a token of block `index` can see."""
        return max(0, index * self._block_size + 1 - self._window) // self._block_size

    def _cached(self, sequence: Sequence, num_blocks: int) -> list[int]:
        return self.pool.find(sequence.keys[self._first_seen(num_blocks) : num_blocks])

    def _give_back(self, sequence: Sequence, current: int) -> None:
        """The blocks that no token from block `current` on can see. A long prompt's must not flush the cache."""
        blocks = sequence.window_blocks
        for index in range(sequence.num_passed, self._first_seen(current)):
            is_likely = any(self._first_seen(hit) <= index < hit for hit in sequence.likely_hits)
            self.pool.release([blocks[index]], evict_first=not is_likely)
            blocks[index] = PASSED
            sequence.num_passed = index + 1
