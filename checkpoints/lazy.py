"""Tensors that stay on disk until a part is asked for, and views that rearrange them for free.

Every format comes down to these: resharding, unstacking layers and fusing projections only move
boxes around, and a read touches only the boxes that it overlaps.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.versions import PinnedFile

Index = tuple[int, ...]

_BUFFER_BYTES = 4 << 20
_SKIP_BYTES = 1024  # a shorter gap between rows is cheaper to read than to skip
_BLOCK_BYTES = 16 << 20


class LazyTensor(ABC):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape: Index = tuple(shape)
        self.dtype = dtype

    @abstractmethod
    def fill(self, out: torch.Tensor, start: Index) -> None:
        """Copy the box that begins at `start` and has the shape of `out` into `out`."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: slice = slice(None), columns: slice = slice(None)) -> torch.Tensor:
        """A fresh, contiguous CPU tensor. A vector has only rows."""
        cuts = (rows, columns, *[slice(None)] * len(self.shape))
        ranges = [range(size)[cut] for size, cut in zip(self.shape, cuts, strict=False)]
        assert all(part.step == 1 for part in ranges)
        out = torch.empty([len(part) for part in ranges], dtype=self.dtype, device="cpu")
        if out.numel():
            self.fill(out, tuple(part.start for part in ranges))
        return out

    def blocks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """The whole tensor, a bounded number of rows at a time."""
        return ((rows, self.read(rows)) for rows in row_blocks(self.shape[0], self.num_bytes))

    def rows(self, first: int, count: int) -> "LazyTensor":
        def fill(out: torch.Tensor, start: Index) -> None:
            self.fill(out, (start[0] + first, *start[1:]))

        return View((count, *self.shape[1:]), self.dtype, fill)

    def split(self, count: int) -> list["LazyTensor"]:
        """`count` equal runs of rows."""
        size, rest = divmod(self.shape[0], count)
        if rest:
            raise CheckpointError(f"A tensor of shape {list(self.shape)} does not divide into {count} parts.")
        return [self.rows(part * size, size) for part in range(count)]

    def deinterleave(self, count: int) -> list["LazyTensor"]:
        """Row i goes to part `i % count`."""
        size = self.split(count)[0].shape[0]

        def fill(part: int, out: torch.Tensor, start: Index) -> None:
            rows = out.new_empty(len(out) * count, *out.shape[1:])
            self.fill(rows, (start[0] * count, *start[1:]))
            out.copy_(rows[part::count])

        shape = (size, *self.shape[1:])
        return [self] if count == 1 else [View(shape, self.dtype, partial(fill, part)) for part in range(count)]

    def select(self, index: int) -> "LazyTensor":
        return View(self.shape[1:], self.dtype, lambda out, start: self.fill(out[None], (index, *start)))

    def unbind(self) -> list["LazyTensor"]:
        return [self.select(index) for index in range(self.shape[0])]

    def transposed(self) -> "LazyTensor":
        return View(self.shape[::-1], self.dtype, lambda out, start: self.fill(out.t(), start[::-1]))

    def reshaped(self, shape: Sequence[int]) -> "LazyTensor":
        raise CheckpointError(f"A tensor of shape {list(self.shape)} is not stored in one piece.")


class View(LazyTensor):
    """A tensor whose boxes a function fills."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, fill: Callable[[torch.Tensor, Index], object]) -> None:
        super().__init__(shape, dtype)
        self._fill = fill

    def fill(self, out: torch.Tensor, start: Index) -> None:
        self._fill(out, start)


class Mosaic(LazyTensor):
    """Pieces that tile a tensor, each with the index of its first element."""

    def __init__(self, shape: Sequence[int], pieces: Sequence[tuple[Index, LazyTensor]]) -> None:
        super().__init__(shape, max((piece.dtype for _, piece in pieces), key=lambda dtype: dtype.itemsize))
        self._pieces = pieces

    def fill(self, out: torch.Tensor, start: Index) -> None:
        end = _add(start, out.shape)
        for origin, piece in self._pieces:
            low = tuple(map(max, start, origin))
            size = _subtract(tuple(map(min, end, _add(origin, piece.shape))), low)
            if all(length > 0 for length in size):
                piece.fill(_box(out, _subtract(low, start), size), _subtract(low, origin))

    def unbind(self) -> list[LazyTensor]:
        # Sorting the pieces once spares each expert a scan over those of every layer.
        groups: list[list[tuple[Index, LazyTensor]]] = [[] for _ in range(self.shape[0])]
        for origin, piece in self._pieces:
            for index, part in enumerate(piece.unbind(), origin[0]):
                groups[index].append((origin[1:], part))
        return [Mosaic(self.shape[1:], group) for group in groups]


class FileTensor(LazyTensor):
    """Strided elements in one version of a file. They are read with pread, so no page stays mapped."""

    def __init__(
        self,
        file: PinnedFile,
        offset: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self._file = file
        self._offset = offset
        self._strides = tuple(strides or _dense_strides(shape))

    def fill(self, out: torch.Tensor, start: Index) -> None:
        offset = self._offset + self.dtype.itemsize * sum(map(int.__mul__, start, self._strides))
        # Walk the box in the file's order, without its axes of length 1.
        axes = sorted(range(out.ndim), key=lambda axis: -self._strides[axis])
        strides = [self._strides[axis] for axis in axes if out.shape[axis] > 1]
        try:
            with self._file.open() as file:
                self._copy(file.fileno(), offset, strides, out.permute(axes).squeeze())
        except (OSError, EOFError) as error:
            raise CheckpointError(f"Cannot read {self._file.path}: {error}. Was it changed while loading?") from error

    def reshaped(self, shape: Sequence[int]) -> LazyTensor:
        if self._strides != _dense_strides(self.shape) or math.prod(shape) != math.prod(self.shape):
            return super().reshaped(shape)
        return FileTensor(self._file, self._offset, shape, self.dtype)

    def _copy(self, file: int, offset: int, strides: Sequence[int], out: torch.Tensor) -> None:
        width = self.dtype.itemsize
        span = 1 + sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
        if span == out.numel() and out.is_contiguous() and out.dtype == self.dtype:
            _pread(file, as_bytes(out), offset)
        elif span * width > _BUFFER_BYTES:
            half = len(out) // 2
            for part, first in ((out[:half], 0), (out[half:], half)):
                inner = strides if len(part) > 1 else strides[1:]
                self._copy(file, offset + first * strides[0] * width, inner, part.squeeze(0))
        elif out.ndim == 2 and strides[1] == 1 and (strides[0] - out.shape[1]) * width >= _SKIP_BYTES:
            buffer = torch.empty(out.shape, dtype=self.dtype, device="cpu")
            target, size = as_bytes(buffer), out.shape[1] * width
            for row in range(len(out)):
                _pread(file, target[row * size : (row + 1) * size], offset + row * strides[0] * width)
            out.copy_(buffer)
        else:
            buffer = torch.empty(span, dtype=self.dtype, device="cpu")
            _pread(file, as_bytes(buffer), offset)
            out.copy_(buffer.as_strided(out.shape, strides))


class _InMemory(LazyTensor):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor

    def fill(self, out: torch.Tensor, start: Index) -> None:
        out.copy_(_box(self._tensor, start, out.shape))

    def reshaped(self, shape: Sequence[int]) -> LazyTensor:
        return _InMemory(self._tensor.reshape(shape))


def concatenate(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    shapes = [part.shape for part in parts]
    if len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1 or min(map(len, shapes)) <= axis:
        raise CheckpointError(f"Parts of shapes {[list(shape) for shape in shapes[:4]]} do not fit together.")
    pieces, position = [], 0
    for part in parts:
        pieces.append((tuple(position if each == axis else 0 for each in range(len(part.shape))), part))
        position += part.shape[axis]
    return Mosaic((*shapes[0][:axis], position, *shapes[0][axis + 1 :]), pieces)


def stack(parts: Sequence[LazyTensor]) -> LazyTensor:
    def with_first_axis(part: LazyTensor) -> LazyTensor:
        return View((1, *part.shape), part.dtype, lambda out, start: part.fill(out[0], start[1:]))

    return concatenate([with_first_axis(part) for part in parts])


def interleave(parts: Sequence[LazyTensor]) -> LazyTensor:
    """The inverse of `deinterleave`."""
    count = len(parts)

    def fill(out: torch.Tensor, start: Index) -> None:
        for offset in range(min(count, len(out))):
            row, part = divmod(start[0] + offset, count)
            parts[part].fill(out[offset::count], (row, *start[1:]))

    return View((count * parts[0].shape[0], *parts[0].shape[1:]), parts[0].dtype, fill)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> LazyTensor:
    return View(shape, dtype, lambda out, _: out.zero_())


def in_memory(tensor: torch.Tensor) -> LazyTensor:
    return _InMemory(tensor.detach())


def looks_equal(left: LazyTensor, right: LazyTensor, num_rows: int) -> bool:
    """By a few rows spread over the first `num_rows`: enough to tell a copy from a matrix that was trained apart."""
    samples = [slice(row, row + 1) for row in range(0, num_rows, num_rows // 16 + 1)]
    return all(torch.equal(left.read(rows).float(), right.read(rows).float()) for rows in samples)


def row_blocks(num_rows: int, num_bytes: int) -> list[slice]:
    """Ranges of rows that cut a tensor of `num_bytes` into blocks small enough to hold."""
    step = max(1, _BLOCK_BYTES * num_rows // num_bytes)
    return [slice(first, min(first + step, num_rows)) for first in range(0, num_rows, step)]


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def _dense_strides(shape: Sequence[int]) -> Index:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _pread(file: int, target: memoryview, offset: int) -> None:
    while target:
        count = os.preadv(file, [target], offset)
        if not count:
            raise EOFError("it ends too early")
        target, offset = target[count:], offset + count


def _box(tensor: torch.Tensor, start: Index, size: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(map(slice, start, _add(start, size)))]


def _add(left: Sequence[int], right: Sequence[int]) -> Index:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _subtract(left: Sequence[int], right: Sequence[int]) -> Index:
    return tuple(a - b for a, b in zip(left, right, strict=True))
