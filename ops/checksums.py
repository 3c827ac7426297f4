"""Checksums of tensors' bits. They tell that a weight changed when no version counter does."""

import functools
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

_ROW_WORDS, _BLOCK_ROWS = 4096, 4096


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """One for each of `tensors`, which are on one device. An accelerator is waited for once."""
    if not tensors or tensors[0].is_cpu:
        return [xxhash.xxh3_64_intdigest(_flat(tensor, torch.uint8).numpy().data) for tensor in tensors]
    return torch.stack([keyed_sum(tensor) for tensor in tensors]).tolist()


def keyed_sum(tensor: Tensor) -> Tensor:
    """The sum modulo 2**64 of each word times odd keys for its place, so that no change to one word can cancel."""
    words = _flat(tensor, torch.int32 if tensor.dtype.itemsize == 4 else torch.int16)
    column_keys, row_keys, block_key = _keys(tensor.device)
    total = column_keys.new_zeros(())
    for block in words.split(_ROW_WORDS * _BLOCK_ROWS):
        if short := -len(block) % _ROW_WORDS:
            block = torch.nn.functional.pad(block, (0, short))
        rows = (block.view(-1, _ROW_WORDS) * column_keys).sum(1)
        total = total * block_key + (rows * row_keys[: len(rows)]).sum()
    return total


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(dtype)


@functools.cache
def _keys(device: torch.device) -> tuple[Tensor, ...]:
    sizes = [_ROW_WORDS, _BLOCK_ROWS, 1]
    keys = torch.randint(-(2**62), 2**62, (sum(sizes),), generator=torch.Generator().manual_seed(0), device="cpu")
    columns, rows, block = (2 * keys + 1).to(device).split(sizes)
    return columns, rows, block[0]
