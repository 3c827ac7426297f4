"""A vision tower's layers on the device's fast executor."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaroll.base.rounding import cdiv
from megaroll.models.executors.cpu import CpuExecutor
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.layers.decoder_layer import states_of
from megaroll.models.parallel.host import SharedMemory
from megaroll.models.state import StageCache
from megaroll.models.vision.tower import Tower
from megaroll.ops.backends import kernels_for, uses_triton
from megaroll.ops.interface import AttentionMetadata

_BLOCK_SIZE = 16

# From `Tower.embed` to the tower's output, both [tiles * positions, hidden size]. Valid until the next call.
TowerRunner = Callable[[Tensor], Tensor]


def new_tower_runner(
    tower: Tower, max_tiles: int, device: torch.device, dtype: torch.dtype, shared_memory: SharedMemory
) -> TowerRunner:
    """It holds the weights' addresses, and a scratch KV cache."""
    layers = tower.decoder.layers
    blocks_per_tile = cdiv(tower.seq_length, _BLOCK_SIZE)
    num_blocks = max_tiles * blocks_per_tile
    cache = StageCache(states_of(layers), kernels_for(device), dtype, num_blocks, _BLOCK_SIZE, scratch=True)
    rows = torch.arange(max_tiles * tower.seq_length, dtype=torch.int32, device=device)
    tables = torch.arange(num_blocks, dtype=torch.int32, device=device)
    metadata = AttentionMetadata(rows % tower.seq_length, rows // tower.seq_length * blocks_per_tile, tables)
    batch = PagedBatch(cache, metadata, {})
    return _on_gpu(tower, batch) if uses_triton(device) else _on_cpu(tower, batch, len(rows), shared_memory)


def _on_cpu(tower: Tower, batch: PagedBatch, max_rows: int, shared_memory: SharedMemory) -> TowerRunner:
    ex = CpuExecutor(max_rows, batch, shared_memory=shared_memory)
    first = ex.new_input(tower.config.hidden_size)
    input_buffer = first.tensor
    result = ex.record_layers(first, tower.decoder.layers, tower.ln_post)

    def run(hidden: Tensor) -> Tensor:
        input_buffer[: len(hidden)] = hidden
        ex.num_tokens.value = len(hidden)
        ex.run()
        return result[: len(hidden)]

    return run


def _on_gpu(tower: Tower, batch: PagedBatch) -> TowerRunner:
    from megaroll.models.executors.cuda import CudaExecutor  # imports Triton

    ex = CudaExecutor(tower.decoder.layers)
    return lambda hidden: ex.run(hidden, batch, {}, tower.ln_post)
