"""The slots that hold recurrent state, each the state of one prefix.

A slot is never copied: a chunk reads one and may write another. So a sequence leaves a slot as it is whenever a fork or
the prefix cache has it too, and goes on in a new one. A slot in the prefix cache is a snapshot.
"""

from typing import NamedTuple

from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.scheduling.side_pool import SidePool
from megaroll.models.stages.batch import ZERO_STATE

SNAPSHOT_INTERVAL = 1024  # tokens. A state is as large as the keys and values of about that many


class StateAccess(NamedTuple):
    """The slot that a chunk starts from, and those that it writes, by the number of tokens that each has then seen."""

    read: int
    writes: dict[int, int]


class StateSlots(SidePool):
    """Snapshots lie at the edges of blocks: a sequence's `likely_hits`, its latest two, and a few along its prompt."""

    def __init__(self, size: int, block_size: int, prefix_caching: bool) -> None:
        super().__init__(size, block_size)
        self.max_sequences = size - size // 4  # the rest leaves room for forks, draft tokens and snapshots
        self._prefix_caching = prefix_caching
        self._stride = max(1, SNAPSHOT_INTERVAL // block_size)  # in blocks
        # Of the step that is being scheduled: slots that only it needs, and snapshots that it has yet to write.
        self._borrowed: list[tuple[int, bool]] = []
        self._unwritten: set[int] = set()

    def longest_hit(self, keys: list[bytes], num_blocks: int) -> int:
        while num_blocks and self.pool.get(keys[num_blocks - 1]) is None:
            num_blocks -= 1
        return num_blocks

    def can_admit(self, sequence: Sequence, num_cached_blocks: int, watermark: int) -> bool:
        """It waits a step for a snapshot that this one writes, which is cheaper than computing the prefix again."""
        slot = self._snapshot(sequence, num_cached_blocks)
        return slot not in self._unwritten and self.pool.num_available > 0

    def can_fork(self, parent: Sequence, num_shared: int) -> bool:
        return num_shared == parent.num_computed or num_shared in parent.other_states

    def start(self, sequence: Sequence, parent: Sequence | None) -> None:
        if parent is None:
            slot = self._snapshot(sequence, sequence.num_computed // self._block_size)
        else:
            slot = parent.other_states.get(sequence.num_computed, parent.state_slot)
        if slot is not None:
            self.pool.hold([slot])
        sequence.state_slot = slot

    def has_room(self, sequence: Sequence) -> bool:
        if self.pool.num_available or self._is_alone_in_slot(sequence):
            return True
        self._release_others(sequence)  # its forks will have to compute their prefix
        return self.pool.num_available > 0 or self._is_alone_in_slot(sequence)

    def release(self, sequence: Sequence) -> None:
        self._release_others(sequence)
        if sequence.state_slot is not None:
            self.pool.release([sequence.state_slot])
        sequence.state_slot = None
        sequence.latest_snapshots.clear()

    def take(self, chunk: ScheduledChunk) -> StateAccess:
        """After `has_room`, and with keys for all the blocks that the chunk fills."""
        sequence, start, end, _ = chunk
        read = ZERO_STATE if sequence.state_slot is None else sequence.state_slot
        writes = {end: self.slot_to_write(sequence)}
        if sequence.forks and not sequence.generates:
            for position in {fork.num_shared for fork in sequence.forks}:
                if start < position <= end and (slot := self._written_at(position, writes)) is not None:
                    sequence.other_states[position] = slot
                    self.pool.hold([slot])
        if self._prefix_caching and start // self._block_size < end // self._block_size:
            self._take_snapshots(chunk, writes)
        return StateAccess(read, writes)

    def slot_to_write(self, sequence: Sequence) -> int:
        """Its own, unless that is shared, or is a snapshot that there is room to keep."""
        old = sequence.state_slot
        pool = self.pool
        if old is not None and pool.holders[old] == 1 and not (pool.is_published(old) and pool.num_available):
            pool.withdraw(old)
            return old
        sequence.state_slot = pool.allocate()
        if old is not None:
            self._borrowed.append((old, False))
        return sequence.state_slot

    def add_draft(self, chunk: ScheduledChunk, count: int, access: StateAccess) -> int:
        """A slot for the state after each of `count` draft tokens. Returns for how many there was one."""
        count = min(count, self.pool.num_available)
        for position in range(chunk.end + 1, chunk.end + 1 + count):
            chunk.sequence.other_states[position] = access.writes[position] = self.pool.allocate()
        return count

    def end_step(self) -> None:
        """Once a step is scheduled."""
        for slot, evict_first in self._borrowed:
            self.pool.release([slot], evict_first)
        self._borrowed.clear()
        self._unwritten.clear()

    def accept_draft(self, sequence: Sequence) -> None:
        """Go on from the state after the last accepted token. The keys of its full blocks must be there."""
        states = sequence.other_states
        edge = sequence.num_computed // self._block_size * self._block_size
        if self._prefix_caching and edge in states:
            self._publish_latest(sequence, edge, states[edge])
        if sequence.num_computed in states:
            assert sequence.state_slot is not None
            sequence.state_slot, states[sequence.num_computed] = states[sequence.num_computed], sequence.state_slot
        self._release_others(sequence)

    def publish_decoded(self, sequence: Sequence) -> None:
        """For a step that was launched ahead, and that fills a block."""
        assert sequence.state_slot is not None
        if self._prefix_caching:
            self._publish_latest(sequence, sequence.num_computed, sequence.state_slot)

    def _take_snapshots(self, chunk: ScheduledChunk, writes: dict[int, int]) -> None:
        sequence, start, end, _ = chunk
        size = self._block_size
        filled = range(start // size + 1, end // size + 1)  # as numbers of blocks
        likely = [count for count in sequence.likely_hits if count in filled]
        # The next turn of a conversation starts from it, and so does the sequence itself after a preemption.
        latest = [filled[-1]] if sequence.generates and end == len(sequence.tokens) else []
        sparse = range(filled.start + -filled.start % self._stride, filled.stop, self._stride)
        for count in (*likely, *latest, *sparse):
            if self.pool.get(sequence.keys[count - 1]) is not None:
                continue
            slot = self._written_at(count * size, writes, evict_first=count not in likely + latest)
            if slot is None:
                return
            self._unwritten.add(slot)
            if count in latest and count not in likely:
                self._publish_latest(sequence, count * size, slot)
            else:
                self.pool.publish(slot, sequence.keys[count - 1])

    def _written_at(self, position: int, writes: dict[int, int], evict_first: bool = False) -> int | None:
        """The slot in which the chunk leaves the state of `position` tokens, if it has one or can get one."""
        if position not in writes and self.pool.num_available:
            writes[position] = self.pool.allocate()
            self._borrowed.append((writes[position], evict_first))
        return writes.get(position)

    def _publish_latest(self, sequence: Sequence, position: int, slot: int) -> None:
        """It replaces the one before, so that what a sequence leaves in the cache does not grow with its length.

        One at a sparse edge stays until the next such: a preempted sequence loses its last KV blocks first.
        """
        count = position // self._block_size
        key = sequence.keys[count - 1]
        is_sparse = count % self._stride == 0
        if self.pool.get(key) is not None:
            return
        if (old := self.pool.get(sequence.latest_snapshots.get(is_sparse, b""))) is not None:
            self.pool.withdraw(old)
        self.pool.publish(slot, key)
        sequence.latest_snapshots[is_sparse] = key

    def _snapshot(self, sequence: Sequence, num_blocks: int) -> int | None:
        return self.pool.get(sequence.keys[num_blocks - 1]) if num_blocks else None

    def _is_alone_in_slot(self, sequence: Sequence) -> bool:
        return sequence.state_slot is not None and self.pool.holders[sequence.state_slot] == 1

    def _release_others(self, sequence: Sequence) -> None:
        self.pool.release(list(sequence.other_states.values()))
        sequence.other_states.clear()
