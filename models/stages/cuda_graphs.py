"""A step's integers as one upload, and the CUDA graphs that read them from a fixed place."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.rounding import power_of_two, round_up
from megaroll.models.language_model import LanguageModel
from megaroll.models.stages.batch import Batch
from megaroll.ops.cuda import runtime

GRAPH_TOKENS = 512  # a larger step keeps the GPU busy for longer than its launches take


class DeviceBatch(NamedTuple):
    """The fields of a `Batch`, as views of one int32 tensor: a row of `stride` for each, and then the tables."""

    tokens: Tensor
    position_ids: Tensor
    outputs: Tensor
    positions: Tensor
    table_starts: Tensor
    feed: Tensor
    tables: Tensor

    @classmethod
    def of(cls, packed: Tensor, stride: int, num_tokens: int) -> "DeviceBatch":
        rows = packed[: _NUM_ROWS * stride].view(_NUM_ROWS, stride)[:, :num_tokens]
        return cls._make([*rows, packed[_NUM_ROWS * stride :]])


_NUM_ROWS = len(DeviceBatch._fields) - 1


def pack(batch: Batch, stride: int, padding_block: int) -> np.ndarray:
    """For `DeviceBatch.of`. Each padding token is a sequence of its own, at position 0 of a block that nobody reads."""
    packed = np.zeros(_NUM_ROWS * stride + len(batch.tables) + 1, np.int32)
    rows = dict(zip(DeviceBatch._fields, packed[: _NUM_ROWS * stride].reshape(_NUM_ROWS, stride), strict=False))
    rows["table_starts"][:] = len(batch.tables)
    for name, row in rows.items():
        values = getattr(batch, name)
        row[: len(values)] = as_numpy(values)
    packed[_NUM_ROWS * stride : -1] = as_numpy(batch.tables)
    packed[-1] = padding_block
    return packed


def as_numpy(values: "array[int]") -> np.ndarray:
    return np.frombuffer(values, np.int32)


def padded_size(num_tokens: int) -> int:
    """The size of the graph that runs a step. The products work on tiles of these sizes anyway."""
    return power_of_two(num_tokens) if num_tokens <= 64 else round_up(num_tokens, 64)


class GraphKey(NamedTuple):
    num_tokens: int
    max_length: int | None  # None if attention is not split along the sequence
    num_adapted_layers: int


class Graphs:
    """The graphs of a stage, and the buffers that they read."""

    def __init__(self, model: LanguageModel, max_tables: int) -> None:
        device = model.device
        self.max_tables = max_tables
        self.packed = torch.zeros(_NUM_ROWS * GRAPH_TOKENS + max_tables + 1, dtype=torch.int32, device=device)
        sizes = {padded_size(num_tokens) for num_tokens in range(1, GRAPH_TOKENS + 1)}
        self.batches = {size: DeviceBatch.of(self.packed, GRAPH_TOKENS, size) for size in sizes}
        self.every_token = torch.arange(GRAPH_TOKENS, dtype=torch.int32, device=device)
        num_rows = 0 if model.pre_process else GRAPH_TOKENS
        self.hidden = torch.zeros(num_rows, model.config.hidden_size, dtype=model.activation_dtype, device=device)
        self.recorder = runtime.Recorder(device)
        self.replays: dict[GraphKey, Callable[[], Tensor]] = {}

    def close(self) -> None:
        if self.packed.is_cuda:
            torch.cuda.synchronize(self.packed.device)  # one may be running
        self.replays.clear()
