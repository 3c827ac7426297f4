"""The CPU back end (see `interface.Kernels`): each call is a native program of its own."""

import numpy as np
import torch
from torch import Tensor

from megaroll.ops import abi
from megaroll.ops.adapters import RANK_TILE, Bank, Groups
from megaroll.ops.interface import UNROUNDED, Activation, AttentionMetadata, CosSin, HeadRows, Norm, Operands, Softmax
from megaroll.ops.program import Program, Rows
from megaroll.ops.recurrence import Recurrence, RecurrentShape, ScanInputs, StateMetadata, StateSlots
from megaroll.ops.recurrent_program import record_gated_norm, record_scan
from megaroll.ops.sampler_types import SamplerOutput
from megaroll.ops.storage import PackedMatrix, PagedCache

ADAPTER_TILE = RANK_TILE


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float32


def empty_matrix(
    outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, operands: Operands = UNROUNDED
) -> PackedMatrix:
    return PackedMatrix(outputs, inputs, dtype, gated, operands)


def wrap_matrix(weight: Tensor, gated: bool = False) -> None:
    return None


def kv_cache(
    layers: int, groups: int, head_size: int, blocks: int, block_size: int, dtype: torch.dtype, latent_size: int = 0
) -> PagedCache:
    return PagedCache(layers, groups, head_size, blocks, block_size, dtype, latent_size)


def kv_bytes_per_token(layers: int, groups: int, head_size: int, dtype: torch.dtype, latent_size: int = 0) -> int:
    return PagedCache.page_elements(layers, groups, head_size, latent_size) * dtype.itemsize // abi.PAGE


def embed(table: PackedMatrix, ids: Tensor, first_id: int = 0) -> Tensor:
    return table.read(ids, first_id)


def linear(x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None, leaves: int = 1, wide: bool = False) -> Tensor:
    program = Program(matrix.instruction_set)
    out = x.new_empty(*x.shape[:-1], matrix.outputs)
    program.linear(_rows(x), x.contiguous(), matrix, out, bias=bias, leaves=leaves)
    program.run()
    return out


def head_linear(x: Tensor, matrix: PackedMatrix, part: HeadRows) -> Tensor:
    program = Program(matrix.instruction_set)
    matrices = matrix.heads(part)
    out = x.new_empty(len(x), part.heads, matrices[0].outputs + part.passed)
    program.head_linear(Rows(len(x)), x.contiguous(), matrices, out)
    program.run()
    return out


def shrink(x: Tensor, bank: Bank, groups: Groups, leaves: int = 1) -> Tensor:
    program = Program()
    out = x.new_zeros(len(x), bank.width)
    program.shrink(x.contiguous(), bank, groups, out, leaves)
    program.run()
    return out


def expand(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    program = Program()
    program.expand(x, bank, groups, out)
    program.run()


def normalize(x: Tensor, norm: Norm) -> Tensor:
    program = Program()
    out = x.new_empty(x.shape)
    program.normalize(_rows(x), x.contiguous(), norm, out)
    program.run()
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    program = Program()
    out = x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if activation.gated else 1))
    program.activate(_rows(x), x.contiguous(), activation, out)
    program.run()
    return out


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    cache: PagedCache,
    layer: int,
    metadata: AttentionMetadata,
    softmax: Softmax,
) -> Tensor:
    program = Program()
    rows = Rows(len(queries))
    out = queries.new_empty(*queries.shape[:2], cache.latent_size or cache.head_size)
    if cache.latent_size:  # the kernel rotates in place
        heads, keys = (each.clone(memory_format=torch.contiguous_format) for each in (queries[:, None], keys[:, None]))
        program.store_latent(rows, heads, keys, cos_sin, cache, layer, metadata)
    else:
        heads = torch.cat([queries.unflatten(1, (cache.groups, -1)), keys[:, :, None], values[:, :, None]], dim=2)
        program.store(rows, heads, cos_sin, cache, layer, metadata)
    program.attend(rows, heads, cache, layer, metadata, softmax, out.flatten(1))
    program.run()
    return out


def state_slots(layers: int, shape: RecurrentShape, slots: int) -> StateSlots:
    return StateSlots(layers, shape, slots)


def scan(projected: Tensor, recurrence: Recurrence, slots: StateSlots, layer: int, metadata: StateMetadata) -> Tensor:
    program = Program()
    shape = recurrence.shape
    widths = shape.channels, shape.heads, shape.heads, shape.values
    *between, out = (projected.new_empty(len(projected), width) for width in widths)
    state = slots, layer, metadata
    record_scan(program, _rows(projected), projected.contiguous(), recurrence, *state, ScanInputs(*between), out)
    program.run()
    return out


def gated_norm(scanned: Tensor, projected: Tensor, recurrence: Recurrence) -> Tensor:
    program = Program()
    out = scanned.clone()
    record_gated_norm(program, _rows(out), out, projected.contiguous(), recurrence)
    program.run()
    return out


def sample(
    logits: Tensor,
    metadata: np.ndarray,
    vocab_size: int,
    softmax_size: int,
    edited: Tensor | None = None,
    masks: np.ndarray | None = None,
) -> SamplerOutput:
    program = Program()
    output = SamplerOutput.empty(metadata)
    program.sample(logits, metadata, vocab_size, softmax_size, edited, output, masks=masks)
    program.run()
    return output


def _rows(x: Tensor) -> Rows:
    return Rows(x.numel() // x.shape[-1])
