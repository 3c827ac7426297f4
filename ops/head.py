"""The output layer and the sampler of a small step, recorded as one native program.

Reading the weights empties the processor's caches, so building these two calls anew would cost
a lone request about 3% of each step.
"""

import ctypes

import numpy as np
import torch
from torch import Tensor

from megaroll.ops import memory
from megaroll.ops.program import Program, Rows
from megaroll.ops.sampler_types import SAMPLING_METADATA, SamplerOutput
from megaroll.ops.storage import PackedMatrix

MAX_ENTRIES = 16


class RecordedHead:
    """`hidden` is a buffer that each step fills, and `rows` says how far."""

    def __init__(self, rows: Rows, hidden: Tensor, matrix: PackedMatrix, vocab_size: int, softmax_size: int) -> None:
        self._num_entries = Rows()
        metadata = np.zeros(MAX_ENTRIES, SAMPLING_METADATA)
        self._address = metadata.ctypes.data
        self._output = SamplerOutput.empty(metadata)
        logits = memory.zeros(MAX_ENTRIES * matrix.outputs, torch.float32).view(MAX_ENTRIES, -1)
        self._program = Program(matrix.instruction_set)
        self._program.linear(rows, hidden, matrix, logits)
        self._program.sample(logits, metadata, vocab_size, softmax_size, None, self._output, rows=self._num_entries)

    @staticmethod
    def takes(metadata: np.ndarray) -> bool:
        return len(metadata) <= MAX_ENTRIES and not any(metadata["num_top"].tolist())

    def sample(self, metadata: np.ndarray) -> SamplerOutput:
        """`metadata` has an entry for every row."""
        count = self._num_entries.value = len(metadata)
        ctypes.memmove(self._address, metadata.tobytes(), metadata.nbytes)
        self._program.run()
        return SamplerOutput(*(part[:count].copy() for part in self._output))
