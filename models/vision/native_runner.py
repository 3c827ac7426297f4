"""A native-resolution tower's layers on the device's fast executor."""

import copy
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.models.executors.cpu import CpuExecutor
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.decoder_layer import decoder_stack, states_of
from megaroll.models.layers.norm import Norm
from megaroll.models.parallel.host import SharedMemory
from megaroll.models.state import StageCache
from megaroll.models.vision.native_tower import NativeTower
from megaroll.models.vision.patch_layout import PatchLayout
from megaroll.ops.backends import kernels_for, uses_triton
from megaroll.ops.interface import AttentionMetadata

_BLOCK_SIZE = 16


class _Runs(NamedTuple):
    """The sequences of a layer: frames, or windows."""

    batch: PagedBatch
    lengths: Tensor  # see `Softmax.length`


def run_layers(tower: NativeTower, hidden: Tensor, layout: PatchLayout, shared_memory: SharedMemory) -> list[Tensor]:
    """`NativeTower.run_layers`, with the same bits."""
    layers = tower.decoder.layers
    runs = _runs_by_core(tower, hidden, layout)
    ends = [layer + 1 for layer in tower.vision.deepstack_layers] + [len(layers)]
    parts = [layers[start:end] for start, end in itertools.pairwise([0, *ends])]
    batch = next(iter(runs.values())).batch
    if uses_triton(hidden.device):
        from megaroll.models.executors.cuda import CudaExecutor  # imports Triton

        executors = (_within_runs(CudaExecutor)(runs, part) for part in parts)
        return list(itertools.accumulate(executors, lambda x, ex: ex.run(x, batch, {}, None), initial=hidden))[1:]

    ex = _within_runs(CpuExecutor)(runs, len(hidden), batch, shared_memory=shared_memory)
    value = ex.new_input(hidden.shape[1])
    value.tensor.copy_(hidden)
    outputs = []
    for part in parts:
        value = decoder_stack(ex, part, value, None)
        outputs.append(value if part is parts[-1] else ex.scale(value, 1.0))  # a copy: later layers overwrite it
    ex.num_tokens.value = len(hidden)
    ex.run()
    return [output.tensor for output in outputs]


@functools.cache
def _within_runs(executor: Any) -> Any:
    """A subclass of `executor` in which each layer attends within its own runs."""

    class Executor(executor):
        def __init__(self, runs: dict[CoreAttention, _Runs], *arguments: Any, **more: Any) -> None:
            super().__init__(*arguments, **more)
            self._runs = runs

        def attention(self, qkv: Any, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Any:
            self._batch, lengths = self._runs[core]
            core = copy.copy(core)
            core.full_length = lengths
            return super().attention(qkv, core, query_norm, key_norm)

    return Executor


def _runs_by_core(tower: NativeTower, hidden: Tensor, layout: PatchLayout) -> dict[CoreAttention, _Runs]:
    device = hidden.device
    layers = tower.decoder.layers
    table = tower.rope.table(int(layout.places.max()) + 1, device)
    cos_sin = tower.rope.gather(table, torch.from_numpy(tower.rope.position_ids(layout)).to(device))
    num_blocks = int((-(-layout.window_lengths // _BLOCK_SIZE)).sum())  # whole frames need no more
    cache = StageCache(states_of(layers), kernels_for(device), hidden.dtype, num_blocks, _BLOCK_SIZE, scratch=True)

    def runs_of(lengths: np.ndarray) -> _Runs:
        blocks = -(-lengths // _BLOCK_SIZE)
        positions = np.arange(len(hidden)) - (lengths.cumsum() - lengths).repeat(lengths)
        fields = positions, (blocks.cumsum() - blocks).repeat(lengths), np.arange(num_blocks), lengths.repeat(lengths)
        *metadata, each_length = (torch.tensor(field, dtype=torch.int32, device=device) for field in fields)
        return _Runs(PagedBatch(cache, AttentionMetadata(*metadata), {tower.rope: cos_sin}), each_length)

    frames, windows = runs_of(layout.frame_lengths), runs_of(layout.window_lengths)
    return {
        layer.self_attention.core_attention: windows if tower.vision.has_window(index) else frames
        for index, layer in enumerate(layers)
    }
