"""Weights and the KV cache, laid out for the CPU kernels."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base.rounding import cdiv, round_up
from megaroll.ops import abi, memory, native
from megaroll.ops.interface import UNROUNDED, HeadRows, Operands

_MAX_GROUP, _MAX_BLOCK = 256, 64  # of csrc/quantize.h
_MAX_SHARED_SCORES = 1 << 24


class PackedMatrix:
    """A weight in panels (csrc/packing.h). Their width belongs to the instruction set that packed them."""

    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, operands: Operands = UNROUNDED
    ) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.dtype = dtype
        self.gated = gated
        self.operands = operands
        self.instruction_set = kernels = native.chosen()
        self._heads: dict[HeadRows, list[PackedMatrix]] = {}
        leaf = inputs // operands.leaves
        if operands.precision == "bfloat16":
            precision, dot, self._source_dtype = abi.BFLOAT16_PAIRS, kernels.bfloat16_dot, torch.bfloat16
            output_bytes = 4 * operands.leaves * cdiv(leaf, 2)
        elif operands.precision == "int8":
            precision, dot, self._source_dtype = abi.INT8_QUADS, kernels.int8_dot, torch.float32
            group = round_up(cdiv(leaf, cdiv(leaf, _MAX_GROUP)), _MAX_BLOCK)
            output_bytes = 4 * operands.leaves * (cdiv(leaf, 4) + cdiv(leaf, group))
        else:
            precision, dot, self._source_dtype = abi.PRECISIONS[dtype], False, dtype
            output_bytes = inputs * dtype.itemsize
        self.data = memory.pooled_zeros(round_up(outputs, kernels.panel_outputs) * output_bytes, torch.uint8)
        self.struct = abi.Matrix(self.data.data_ptr(), outputs, inputs, precision, gated, operands.leaves, dot)

    def takes(self, leaves: int) -> bool:
        """Whether a product with it can have that many leaves."""
        packed_for_them = self.operands.precision is None or leaves == self.operands.leaves
        return leaves in (1, 2, 4, 8) and self.inputs % leaves == 0 and packed_for_them

    def write(self, first_row: int, rows: Tensor) -> None:
        rows = rows.detach().to("cpu", self.dtype).to(self._source_dtype).contiguous()
        assert rows.shape[1:] == (self.inputs,) and 0 <= first_row <= self.outputs - len(rows)
        self._heads = {}
        self._run(abi.Pack(None, self.struct, rows.data_ptr(), first_row), len(rows))

    def read(self, ids: Tensor, first_id: int = 0) -> Tensor:
        """Rows `ids - first_id` in float32; zeros where that is out of range."""
        ids = ids.to(torch.int32).contiguous()
        out = torch.empty(*ids.shape, self.inputs, dtype=torch.float32, device="cpu")
        self._run(abi.Embed(None, self.struct, ids.data_ptr(), first_id, out.data_ptr()), ids.numel())
        return out

    def unpack(self) -> Tensor:
        return self.read(torch.arange(self.outputs, device="cpu")).to(self.dtype)

    def heads(self, part: HeadRows) -> list["PackedMatrix"]:
        """A copy of each head's matrix. It is kept until the next `write`, and does not follow that."""
        if part not in self._heads:
            weights = part.of(self.unpack())
            matrices = [PackedMatrix(weight.shape[0], weight.shape[1], self.dtype) for weight in weights]
            for matrix, weight in zip(matrices, weights, strict=True):
                matrix.write(0, weight)
            self._heads[part] = matrices
        return self._heads[part]

    def _run(self, op: Any, rows: int) -> None:
        count = ctypes.c_int64(rows)
        op.rows = ctypes.addressof(count)
        native.run(self.instruction_set, (ctypes.c_int64 * 2)(abi.KINDS[type(op)], ctypes.addressof(op)), 1)


class PagedCache:
    """Pages of 16 slots, each with all its layers together, so that the pages in use are one run of memory."""

    def __init__(
        self,
        layers: int,
        groups: int,
        head_size: int,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        latent_size: int = 0,
    ) -> None:
        assert dtype in (torch.float32, torch.bfloat16)
        self.dtype = dtype
        self.layers = layers
        self.groups = groups
        self.head_size = head_size
        self.latent_size = latent_size
        self.block_size = block_size
        self._shape = cdiv(blocks * block_size, abi.PAGE), self.page_elements(layers, groups, head_size, latent_size)
        self._padded = _padded(head_size)
        self._halves = 1 if latent_size else 2  # keys, and values
        self.release()
        self.allocate()

    def release(self) -> None:
        """Programs that were recorded over the cache hold its address, and must not run again."""
        self.pages = self.scores = torch.empty(0, device="cpu")

    def allocate(self) -> None:
        if not len(self.pages):
            self.pages = memory.zeros(math.prod(self._shape), self.dtype).view(self._shape)
            self.scores = memory.zeros(_MAX_SHARED_SCORES, torch.float32)  # for threads that share a long sequence

    @staticmethod
    def page_elements(layers: int, groups: int, head_size: int, latent_size: int) -> int:
        # An odd number of heads a page spreads one head's pages over all the sets of the processor's caches.
        return (layers * groups | 1) * (1 if latent_size else 2) * abi.PAGE * _padded(head_size)

    def struct(self, layer: int, kernels: native.InstructionSet) -> Any:
        assert 0 <= layer < self.layers and len(self.pages)
        head_bytes = self._halves * abi.PAGE * self._padded * self.dtype.itemsize
        start = self.pages.data_ptr() + layer * self.groups * head_bytes
        words = self.pages.stride(0) * self.dtype.itemsize // 4
        precision = abi.BFLOAT16_PAIRS if self.dtype == torch.bfloat16 else abi.PRECISIONS[self.dtype]
        sizes = self.groups, self.head_size, self.block_size
        return abi.Cache(start, words, *sizes, precision, kernels.bfloat16_dot, self.latent_size)

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        size = self.block_size
        if size % abi.PAGE == 0:
            blocks = self.pages.view(-1, size // abi.PAGE * self.pages.stride(0))
            for source, destination in pairs:
                blocks[destination].copy_(blocks[source])
            return
        per_word = 4 // self.dtype.itemsize
        halves = self.pages.view(len(self.pages), -1, self._halves, abi.PAGE * self._padded)
        # Both as [page, word of slots, slot in the word, ...].
        keys = halves[:, :, 0].unflatten(2, (-1, abi.PAGE // per_word, per_word, per_word)).permute(0, 3, 4, 1, 2, 5)
        values = halves[:, :, -1].unflatten(2, (-1, self._padded, per_word)).permute(0, 2, 4, 1, 3)
        read, written = (torch.tensor(pairs).T[:, :, None] * size + torch.arange(size)).flatten(1)
        read_at, written_at = ((x // abi.PAGE, x % abi.PAGE // per_word, x % per_word) for x in (read, written))
        for part in (keys, values)[: self._halves]:
            part[written_at] = part[read_at]


def _padded(head_size: int) -> int:
    return round_up(head_size, abi.PAGE)
