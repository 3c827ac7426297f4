"""The buffers of a recorded program. Each is used again as soon as no later operation can name its value."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

from megaroll.ops import memory
from megaroll.ops.program import Rows


class Buffer:
    """A value that a recorded operation writes. A run fills the first `rows.value` rows of its tensor."""

    def __init__(self, tensor: Tensor, rows: Rows, free: list[Tensor]) -> None:
        self.rows = rows
        self._tensor = tensor
        self._free = free
        # Operations run in the order in which they are recorded. So once the layer's code has dropped this object,
        # the operations that it records later may overwrite the memory.
        self._give_back = weakref.finalize(self, free.append, tensor)

    @property
    def tensor(self) -> Tensor:
        if not self._give_back.alive:
            raise RuntimeError("A block used a value after an operation had consumed it.")
        return self._tensor

    @property
    def width(self) -> int:
        return self._tensor.shape[1]

    def consume(self) -> "Buffer":
        """The same memory, for an operation to overwrite. This object can no longer be read."""
        tensor = self.tensor
        self._give_back.detach()
        return Buffer(tensor, self.rows, self._free)


class BufferPool:
    """Hands out the most recently freed memory first, so that all layers work in the same few cache-warm buffers."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by width

    def new(self, rows: Rows, width: int) -> Buffer:
        free = self._free[width]
        tensor = free.pop() if free else memory.zeros(self._max_rows * width, torch.float32).view(-1, width)
        return Buffer(tensor, rows, free)
