"""Checksums of many tensors in one launch, which reads each byte once through a table of addresses.

A checksum is the sum modulo 2**64 of each 16-bit word times odd keys for its place, so a change to one word shows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.ops.cuda import runtime

PIECE_WORDS = 1 << 18  # for one program
SAMPLE_WORDS = 1 << 10  # at the start of each piece
_BLOCK = 4096
_BLOCK_KEY = constexpr(0x2545F4914F6CDD1D)


class Sums(NamedTuple):
    whole: list[int]  # for each tensor
    sample: bytes  # of the first words of every piece


class ChecksumTable:
    """It holds the addresses of contiguous tensors, and keeps none alive: make a new one if any has moved."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        starts, sizes = np.array([(each.data_ptr(), each.nbytes // 2) for each in tensors], np.int64).T
        counts = np.maximum(1, -(-sizes // PIECE_WORDS))
        self._first_pieces = counts.cumsum() - counts
        places = np.arange(counts.sum()) - self._first_pieces.repeat(counts)  # of each piece in its tensor
        addresses = starts.repeat(counts) + 2 * PIECE_WORDS * places
        num_words = np.minimum(PIECE_WORDS, sizes.repeat(counts) - PIECE_WORDS * places)
        self._piece_keys = _odd_keys(_BLOCK + places)
        self._lane_keys = runtime.upload(_odd_keys(np.arange(_BLOCK)).view(np.int64), device)
        # A view of a trainer's flat buffer may start anywhere. Only aligned pieces can be read in wide loads.
        is_aligned = (addresses % 16 == 0) & (num_words % 8 == 0)
        pieces = np.stack([addresses, num_words, np.arange(len(places))], axis=1)
        self._pieces = {aligned: runtime.upload(pieces[is_aligned == aligned], device) for aligned in (True, False)}

    def sums(self) -> Sums:
        """Reads everything, and waits for the device."""
        whole, sample = self.launch(PIECE_WORDS).wait().view(np.uint64)
        return Sums(np.add.reduceat(whole * self._piece_keys, self._first_pieces).tolist(), sample.tobytes())

    def sample(self) -> bytes:
        """`sums().sample`, for 1/256 of the reading."""
        return self.launch(SAMPLE_WORDS).wait()[1].tobytes()

    def launch(self, max_words: int) -> runtime.Download:
        out = self._lane_keys.new_empty(2, len(self._piece_keys))
        for aligned, pieces in self._pieces.items():
            runtime.launch(
                _checksum,
                (len(pieces),),
                *(pieces, self._lane_keys, out[0], out[1], max_words),
                ALIGNED=aligned,
                SAMPLE=SAMPLE_WORDS,
                BLOCK=_BLOCK,
                num_warps=8,
            )
        return runtime.Download(out)


def _odd_keys(indexes: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    keys = (indexes.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return (keys ^ (keys >> np.uint64(31))) | np.uint64(1)


@triton.jit
def _checksum(
    pieces: tensor,
    lane_keys: tensor,
    whole: tensor,
    sample: tensor,
    max_words: tensor,
    ALIGNED: constexpr,
    SAMPLE: constexpr,
    BLOCK: constexpr,
) -> None:
    piece = pieces + 3 * tl.program_id(0)
    words = tl.load(piece).to(tl.pointer_type(tl.uint16))
    count = tl.minimum(tl.load(piece + 1).to(tl.int32), max_words)
    index = tl.load(piece + 2)
    if ALIGNED:
        words = tl.multiple_of(words, 16)
        count = count // 8 * 8
    lanes = tl.arange(0, BLOCK)
    sums = tl.load(words + lanes, lanes < count, 0).to(tl.int64)
    keys = tl.load(lane_keys + lanes)
    tl.store(sample + index, tl.sum(tl.where(lanes < SAMPLE, sums * keys, 0), 0))
    for first in range(BLOCK, count, BLOCK):
        sums = sums * _BLOCK_KEY + tl.load(words + first + lanes, first + lanes < count, 0).to(tl.int64)
    tl.store(whole + index, tl.sum(sums * keys, 0))
