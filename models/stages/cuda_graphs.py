"""A step's integers as one upload, and the CUDA graphs that read them from a fixed place."""

import functools
from array import array
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.rounding import power_of_two, round_up
from megaroll.models.language_model import LanguageModel
from megaroll.models.stages.batch import NO_STATE, ZERO_STATE, Batch, as_numpy
from megaroll.ops.cuda import runtime, work_lists

GRAPH_TOKENS = 512  # a larger step keeps the GPU busy for longer than its launches take


class DeviceBatch(NamedTuple):
    """The fields of a `Batch`, as views of one int32 tensor: a row of `stride` for each."""

    tokens: Tensor
    position_ids: Tensor
    outputs: Tensor
    positions: Tensor
    table_starts: Tensor
    feed: Tensor
    state_reads: Tensor
    state_writes: Tensor

    @classmethod
    def of(cls, packed: Tensor, stride: int, num_tokens: int) -> "DeviceBatch":
        return cls._make(packed.view(_NUM_ROWS, stride)[:, :num_tokens])


_NUM_ROWS = len(DeviceBatch._fields)
_rows_of = attrgetter(*DeviceBatch._fields)


def pack(batch: Batch, stride: int, padding_start: int) -> np.ndarray:
    """For `DeviceBatch.of`. Each padding token is a sequence of its own, at position 0 of a block that nobody reads."""
    packed = _padding(stride, padding_start)[:]
    for row, values in enumerate(_rows_of(batch)):
        packed[row * stride : row * stride + len(values)] = values
    return as_numpy(packed)


@functools.lru_cache(4)
def _padding(stride: int, padding_start: int) -> "array[int]":
    packed = np.zeros((_NUM_ROWS, stride), np.int32)
    packed[DeviceBatch._fields.index("table_starts")] = padding_start
    packed[DeviceBatch._fields.index("state_reads")] = ZERO_STATE
    packed[DeviceBatch._fields.index("state_writes")] = NO_STATE
    return array("i", packed.tobytes())


def padded_size(num_tokens: int) -> int:
    """The size of the graph that runs a step. The products work on tiles of these sizes anyway."""
    return power_of_two(num_tokens) if num_tokens <= 64 else round_up(num_tokens, 64)


class GraphKey(NamedTuple):
    num_tokens: int
    num_adapted_layers: int


class Graphs:
    """The graphs of a stage, and the buffers that they read."""

    def __init__(self, model: LanguageModel, shapes: set[work_lists.Shape]) -> None:
        device = model.device
        self.packed = torch.zeros(_NUM_ROWS * GRAPH_TOKENS, dtype=torch.int32, device=device)
        sizes = {padded_size(num_tokens) for num_tokens in range(1, GRAPH_TOKENS + 1)}
        self.batches = {size: DeviceBatch.of(self.packed, GRAPH_TOKENS, size) for size in sizes}
        self.work = work_lists.GraphWorkLists(shapes, GRAPH_TOKENS, device)
        num_rows = 0 if model.pre_process else GRAPH_TOKENS
        self.hidden = torch.zeros(num_rows, model.config.hidden_size, dtype=model.activation_dtype, device=device)
        self.recorder = runtime.Recorder(device)
        self.replays: dict[GraphKey, Callable[[], Tensor]] = {}

    def close(self) -> None:
        if self.packed.is_cuda:
            torch.cuda.synchronize(self.packed.device)  # one may be running
        self.replays.clear()
