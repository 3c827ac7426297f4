"""Weights and the KV cache, laid out for the CPU kernels."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base.rounding import cdiv, round_up
from megaroll.ops import abi, memory, native


class PackedMatrix:
    """A weight in panels (csrc/packing.h). Their width belongs to the instruction set that packed them."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.dtype = dtype
        self.gated = gated
        self.instruction_set = native.chosen()
        panel = self.instruction_set.panel_outputs
        self.data = memory.pooled_zeros(round_up(outputs, panel) * inputs, dtype)
        self.struct = abi.Matrix(self.data.data_ptr(), outputs, inputs, abi.PRECISIONS[dtype], gated)

    def write(self, first_row: int, rows: Tensor) -> None:
        rows = rows.detach().to("cpu", self.dtype).contiguous()
        assert rows.shape[1:] == (self.inputs,) and 0 <= first_row <= self.outputs - len(rows)
        self._run(abi.Pack(None, self.struct, rows.data_ptr(), first_row), len(rows))

    def read(self, ids: Tensor, first_id: int = 0) -> Tensor:
        """Rows `ids - first_id` in float32; zeros where that is out of range."""
        ids = ids.to(torch.int32).contiguous()
        out = torch.empty(*ids.shape, self.inputs, dtype=torch.float32, device="cpu")
        self._run(abi.Embed(None, self.struct, ids.data_ptr(), first_id, out.data_ptr()), ids.numel())
        return out

    def unpack(self) -> Tensor:
        return self.read(torch.arange(self.outputs, device="cpu")).to(self.dtype)

    def _run(self, op: Any, rows: int) -> None:
        count = ctypes.c_int64(rows)
        op.rows = ctypes.addressof(count)
        native.run(self.instruction_set, (ctypes.c_int64 * 2)(abi.KINDS[type(op)], ctypes.addressof(op)), 1)


class PagedCache:
    """Pages of 16 slots, each with all its layers together, so that the pages in use are one run of memory."""

    def __init__(self, layers: int, groups: int, head_size: int, blocks: int, block_size: int) -> None:
        self.layers = layers
        self.groups = groups
        self.head_size = head_size
        self.block_size = block_size
        self._shape = cdiv(blocks * block_size, abi.PAGE), self.page_floats(layers, groups, head_size)
        self._padded = _padded(head_size)
        self.release()
        self.allocate()

    def release(self) -> None:
        """Programs that were recorded over the cache hold its address, and must not run again."""
        self.pages = torch.empty(0, device="cpu")

    def allocate(self) -> None:
        if not len(self.pages):
            self.pages = memory.zeros(math.prod(self._shape), torch.float32).view(self._shape)

    @staticmethod
    def page_floats(layers: int, groups: int, head_size: int) -> int:
        # An odd number of heads a page spreads one head's pages over all the sets of the processor's caches.
        return (layers * groups | 1) * 2 * abi.PAGE * _padded(head_size)

    def struct(self, layer: int) -> Any:
        assert 0 <= layer < self.layers and len(self.pages)
        start = self.pages.data_ptr() + layer * self.groups * 2 * abi.PAGE * self._padded * 4
        return abi.Cache(start, self.pages.stride(0), self.groups, self.head_size, self.block_size)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        size = self.block_size
        if size % abi.PAGE == 0:
            blocks = self.pages.view(-1, size // abi.PAGE * self.pages.stride(0))
            for source, destination in pairs:
                blocks[destination].copy_(blocks[source])
            return
        keys = self.pages.view(len(self.pages), -1, 2, self._padded, abi.PAGE)[:, :, 0].permute(0, 3, 1, 2)
        values = self.pages.view(len(self.pages), -1, 2, abi.PAGE, self._padded)[:, :, 1].permute(0, 2, 1, 3)
        read, written = (torch.tensor(pairs).T[:, :, None] * size + torch.arange(size)).flatten(1)
        for part in (keys, values):
            part[written // abi.PAGE, written % abi.PAGE] = part[read // abi.PAGE, read % abi.PAGE]


def _padded(head_size: int) -> int:
    return round_up(head_size, abi.PAGE)
