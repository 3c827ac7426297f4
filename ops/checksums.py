"""Checksums of tensors' bits. They tell that a weight changed when no version counter does."""

import ctypes
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
import xxhash
from torch import Tensor

from megaroll.ops.backends import uses_triton

if TYPE_CHECKING:
    from megaroll.ops.cuda.checksums import ChecksumTable

_PIECE_BYTES = 16 << 20  # worth a thread


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each of `tensors`, which are on one device. An accelerator is waited for once."""
    return Watch(tensors).checksums


class Watch:
    """The checksums of some tensors as they are now, and on a GPU a cheap way to see later that they were written."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._table: ChecksumTable | None = None
        contiguous = [tensor.contiguous() for tensor in tensors]
        if not tensors or not uses_triton(tensors[0].device):
            self.checksums = _hashes(contiguous)
            return
        from megaroll.ops.cuda import checksums as on_gpu  # imports Triton

        table = on_gpu.ChecksumTable(contiguous)
        self.checksums, self._sample = table.sums()
        if all(tensor.is_contiguous() for tensor in tensors):
            self._table = table
            self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
            self._marks = self._addresses_and_versions()

    def looks_unchanged(self) -> bool:
        """By addresses, version counters, and the first 2 KiB of every 512. Never on a CPU, which reads them all."""
        if self._table is None or self._addresses_and_versions() != self._marks:
            return False
        return self._table.sample() == self._sample

    def _addresses_and_versions(self) -> tuple[list[int], list[int]]:
        return [tensor.data_ptr() for tensor in self._tensors], [tensor._version for tensor in self._counted]


def _hashes(tensors: Sequence[Tensor]) -> list[int]:
    pieces = [_pieces(tensor) for tensor in tensors]
    threads = min(torch.get_num_threads(), sum(tensor.nbytes for tensor in tensors) // _PIECE_BYTES)
    with ThreadPoolExecutor(max(1, threads)) as pool:
        digests = (pool.map if threads > 1 else map)(xxhash.xxh3_64_digest, itertools.chain(*pieces))
        return [xxhash.xxh3_64_intdigest(b"".join(itertools.islice(digests, len(each)))) for each in pieces]


def _pieces(tensor: Tensor) -> list[memoryview]:
    # Not through numpy, after which a trainer could no longer resize the storage to offload it.
    data = memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
