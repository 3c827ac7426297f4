"""The tokens of one step."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from megaroll.ops.recurrence import NO_STATE, ZERO_STATE

__all__ = ["NO_STATE", "ZERO_STATE", "Batch", "as_numpy"]


def as_numpy(values: "array[int]") -> np.ndarray:
    return np.frombuffer(values, np.int32)


def _int32s() -> "array[int]":
    return array("i")


@dataclass(kw_only=True)
class Batch:
    """Plain integers, which cost little to build and to send. See `AttentionMetadata` for the cache's fields."""

    tokens: "array[int]" = field(default_factory=_int32s)
    position_ids: "array[int]" = field(default_factory=_int32s)  # what RoPE or a learned table takes as the position
    # In a step with images under mRoPE, RoPE takes these in their place: int32 [tokens, (time, row, column)].
    mrope_positions: np.ndarray | None = None
    positions: "array[int]" = field(default_factory=_int32s)  # the index in the sequence, and so in its cache blocks
    table_starts: "array[int]" = field(default_factory=_int32s)
    tables: "array[int]" = field(default_factory=_int32s)
    # For a stage that keeps its block tables: `tables` holds only their changes, and these say where each one goes.
    table_indexes: "array[int] | None" = None
    outputs: "array[int]" = field(default_factory=_int32s)  # the tokens whose logits are wanted, ascending
    slots: "array[int]" = field(default_factory=_int32s)  # each token's adapter or -1; empty if none has one
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # made before the step
    # If layers with a sliding window have blocks of their own: an entry for each of `tables`, and their copies.
    # The entries before a token's window are of no block.
    window_tables: "array[int] | None" = None
    window_block_copies: list[tuple[int, int]] = field(default_factory=list)
    # For recurrent layers: the state slot that is loaded before each token, and the one that is stored after it.
    # No slot is written twice, or read by one sequence and written by another. Both are empty for other models.
    state_reads: "array[int]" = field(default_factory=_int32s)
    state_writes: "array[int]" = field(default_factory=_int32s)
    length: int = 0  # of the longest sequence
    # In place of `tokens`, while the device is still sampling them: their indexes in the previous step's output.
    feed: "array[int]" = field(default_factory=_int32s)
