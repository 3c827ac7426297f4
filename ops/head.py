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

MAX_DRAWS = 16


class RecordedHead:
    """`hidden` is a buffer that each step fills, and `rows` says how far."""

    def __init__(self, rows: Rows, hidden: Tensor, matrix: PackedMatrix, vocab_size: int, softmax_size: int) -> None:
        self._num_draws, draws = Rows(), np.zeros(MAX_DRAWS, SAMPLING_METADATA)
        self._address, self._drawn = draws.ctypes.data, SamplerOutput.empty(draws)
        logits = memory.zeros(MAX_DRAWS * matrix.outputs, torch.float32).view(MAX_DRAWS, -1)
        self._program = Program(matrix.instruction_set)
        self._program.linear(rows, hidden, matrix, logits)
        self._program.sample(logits, draws, vocab_size, softmax_size, None, self._drawn, rows=self._num_draws)

    @staticmethod
    def takes(draws: np.ndarray) -> bool:
        return len(draws) <= MAX_DRAWS and not any(draws["num_top"].tolist())

    def draw(self, draws: np.ndarray) -> SamplerOutput:
        """Every row must have a draw."""
        count = self._num_draws.value = len(draws)
        ctypes.memmove(self._address, draws.tobytes(), draws.nbytes)
        self._program.run()
        return SamplerOutput(*(part[:count].copy() for part in self._drawn))
