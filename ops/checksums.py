"""Checksums of tensors' bits. They tell that a weight changed when no version counter does."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 4096
_BLOCK_ROWS = 4096
_PIECE_BYTES = 16 << 20  # worth a thread


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each of `tensors`, which are on one device. An accelerator is waited for once."""
    if not tensors or tensors[0].is_cpu:
        return _hashes([tensor.contiguous() for tensor in tensors])
    return torch.stack([keyed_sum(tensor) for tensor in tensors]).tolist()


def keyed_sum(tensor: Tensor) -> Tensor:
    """The sum modulo 2**64 of each word times odd keys for its place, so that no change to one word can cancel."""
    words = tensor.detach().reshape(-1).view(torch.int32 if tensor.dtype.itemsize == 4 else torch.int16)
    column_keys, row_keys, block_key = _keys(tensor.device)
    total = column_keys.new_zeros(())
    for block in words.split(_ROW_WORDS * _BLOCK_ROWS):
        if short := -len(block) % _ROW_WORDS:
            block = torch.nn.functional.pad(block, (0, short))
        rows = (block.view(-1, _ROW_WORDS) * column_keys).sum(1)
        total = total * block_key + (rows * row_keys[: len(rows)]).sum()
    return total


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


@functools.cache
def _keys(device: torch.device) -> tuple[Tensor, ...]:
    sizes = [_ROW_WORDS, _BLOCK_ROWS, 1]
    keys = torch.randint(-(2**62), 2**62, (sum(sizes),), generator=torch.Generator().manual_seed(0), device="cpu")
    columns, rows, block = (2 * keys + 1).to(device).split(sizes)
    return columns, rows, block[0]
