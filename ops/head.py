"""The output layer and the sampler of a small step, recorded as one native program.

Reading the weights empties the processor's caches, so building these two calls anew would cost
a lone request about 3% of each step.
"""

import ctypes

import numpy as np
import torch
from torch import Tensor

from megaroll.ops import memory
from megaroll.ops.exchange import Link
from megaroll.ops.interface import Activation
from megaroll.ops.program import Program, Rows
from megaroll.ops.sampler_types import SAMPLING_METADATA, SamplerOutput
from megaroll.ops.storage import PackedMatrix

MAX_ENTRIES = 16


class Logits:
    """The output layer, with room for `max_rows`. With a `link`, `matrix` is this rank's shard of the vocabulary."""

    def __init__(self, matrix: PackedMatrix, link: Link | None, max_rows: int, softcap: float | None = None) -> None:
        self._softcap = softcap
        self._matrix = matrix
        self._link = link
        self._shard = _zeros(max_rows, matrix.outputs)
        self.tensor = self._shard if link is None else _zeros(max_rows, link.size * matrix.outputs)

    def record(self, rows: Rows, hidden: Tensor) -> Program:
        program = Program(self._matrix.instruction_set)
        program.linear(rows, hidden, self._matrix, self._shard)
        if self._softcap is not None:
            program.scale(rows, self._shard, 1 / self._softcap, self._shard)
            program.activate(rows, self._shard, Activation("tanh"), self._shard)
            program.scale(rows, self._shard, self._softcap, self._shard)
        if self._link is not None:
            self._link.all_gather(program, rows, self._shard, self.tensor)
        return program


class RecordedHead:
    """`hidden` is a buffer that each step fills, and `rows` says how far."""

    def __init__(self, rows: Rows, hidden: Tensor, logits: Logits, vocab_size: int, softmax_size: int) -> None:
        self._num_entries = Rows()
        metadata = np.zeros(MAX_ENTRIES, SAMPLING_METADATA)
        self._address = metadata.ctypes.data
        self._output = SamplerOutput.empty(metadata)
        self._program = logits.record(rows, hidden)
        sizes = vocab_size, softmax_size
        self._program.sample(logits.tensor, metadata, *sizes, None, self._output, rows=self._num_entries)

    @staticmethod
    def takes(metadata: np.ndarray) -> bool:
        return len(metadata) <= MAX_ENTRIES and not any(metadata["num_top"].tolist())

    def sample(self, metadata: np.ndarray) -> SamplerOutput:
        """`metadata` has an entry for every row."""
        count = self._num_entries.value = len(metadata)
        ctypes.memmove(self._address, metadata.tobytes(), metadata.nbytes)
        self._program.run()
        return SamplerOutput(*(part[:count].copy() for part in self._output))


def _zeros(rows: int, width: int) -> Tensor:
    return memory.zeros(rows * width, torch.float32).view(rows, width)
