"""What the scheduler asks of a pool for layers that do not keep every token: a window of them, or a recurrent state."""

from abc import ABC, abstractmethod

from megaroll.engines.scheduling.block_pool import BlockPool
from megaroll.engines.scheduling.sequence import Sequence


class SidePool(ABC):
    """Its entries are published under the keys of the KV cache's blocks, and evicted apart from those.

    Steps run in the order in which they are scheduled. So what a step reads can be handed out again by the next one.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.pool = BlockPool(size)
        self._block_size = block_size

    @abstractmethod
    def longest_hit(self, keys: list[bytes], num_blocks: int) -> int:
        """The most blocks, up to `num_blocks`, after which a sequence with these keys could start."""

    @abstractmethod
    def can_admit(self, sequence: Sequence, num_cached_blocks: int, watermark: int) -> bool:
        """Whether it may join other sequences in the step that is being scheduled."""

    @abstractmethod
    def can_fork(self, parent: Sequence, num_shared: int) -> bool:
        """Whether the parent still has what a fork needs to go on after its first `num_shared` tokens."""

    @abstractmethod
    def start(self, sequence: Sequence, parent: Sequence | None) -> None:
        """Give it what it needs of its first `num_computed` tokens: the parent's, or else the prefix cache's."""

    @abstractmethod
    def has_room(self, sequence: Sequence) -> bool:
        """For a running sequence's next token. It first gives up what it can do without."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """All that it holds."""
