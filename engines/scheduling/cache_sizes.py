"""The sizes of an engine's pools."""

from collections.abc import Sequence
from typing import NamedTuple

from megaroll.engines.scheduling.window_blocks import blocks_per_sequence


class CacheSizes(NamedTuple):
    """A pool that the model has no layers for has size 0."""

    num_blocks: int
    block_size: int
    window: int = 0  # of the layers that have blocks of their own
    num_window_blocks: int = 0
    num_state_slots: int = 0

    @classmethod
    def smallest(cls, proposals: Sequence["CacheSizes"]) -> "CacheSizes":
        """What fits on every rank. A pipeline stage has no say in a pool that its layers do not use."""
        return cls._make(min(filter(None, column), default=0) for column in zip(*proposals, strict=True))

    @property
    def min_window_blocks(self) -> int:
        """With these, any sequence that fits the other blocks can run."""
        return min(self.num_blocks, blocks_per_sequence(self.window, self.block_size)) if self.window else 0

    def scaled_to(self, num_blocks: int) -> "CacheSizes":
        """All pools shrink in proportion, down to what one sequence needs."""
        scaled = self._replace(num_blocks=num_blocks)
        window_blocks = self.num_window_blocks * num_blocks // self.num_blocks
        slots = self.num_state_slots * num_blocks // self.num_blocks
        return scaled._replace(
            num_window_blocks=max(window_blocks, scaled.min_window_blocks),
            num_state_slots=max(slots, min(1, self.num_state_slots)),
        )
