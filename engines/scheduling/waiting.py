"""The order in which waiting sequences are admitted."""

import bisect
import heapq
from collections.abc import Callable

from megaroll.engines.scheduling.sequence import Sequence

LPM_WINDOW = 64  # longest-prefix match chooses among this many of the oldest, so its cost does not grow with the queue
LPM_PATIENCE = 32  # once this many have overtaken the oldest, it goes next


class WaitingQueue:
    """Sequences that finish while they wait are removed lazily: at the front, or once they are the majority."""

    def __init__(self, policy: str, cached_tokens: Callable[[Sequence], int]) -> None:
        self._policy = policy
        self._cached_tokens = cached_tokens
        self._heap: list[tuple[tuple[int, int], Sequence]] = []
        self._front: list[Sequence] = []
        self._times_passed = 0

    def rank(self, sequence: Sequence) -> tuple[int, int]:
        """Lower goes first. A preempted sequence keeps its rank."""
        request = sequence.request
        return request.sampling_params.priority if self._policy == "priority" else 0, request.request_id

    def push(self, sequence: Sequence) -> None:
        if self._front and self.rank(sequence) < self.rank(self._front[-1]):
            bisect.insort(self._front, sequence, key=self.rank)
            sequence = self._front.pop()
        heapq.heappush(self._heap, (self.rank(sequence), sequence))

    def peek(self) -> Sequence | None:
        self._front = [sequence for sequence in self._front if not sequence.finished]
        while self._heap and len(self._front) < (LPM_WINDOW if self._policy == "lpm" else 1):
            if not (sequence := heapq.heappop(self._heap)[1]).finished:
                self._front.append(sequence)
        if len(self._front) > 1 and self._times_passed < LPM_PATIENCE:
            return max(self._front, key=self._cached_tokens)
        return self._front[0] if self._front else None

    def remove(self, peeked: Sequence) -> None:
        self._times_passed = 0 if peeked is self._front[0] else self._times_passed + 1
        self._front.remove(peeked)

    def drop_finished(self, num_waiting: int) -> None:
        """A follower or an idle engine never calls `peek`, so its finished sequences would otherwise pile up."""
        if len(self._heap) + len(self._front) > 2 * num_waiting:
            self._front = [sequence for sequence in self._front if not sequence.finished]
            self._heap = [entry for entry in self._heap if not entry[1].finished]
            heapq.heapify(self._heap)
