"""The Triton kernels behind `interface.Kernels`."""

import torch
from torch import Tensor

from megaroll.ops import reference
from megaroll.ops.cuda import adapters, attention, latent, products, recurrence, rowwise, runtime, sampling
from megaroll.ops.cuda.cache import PagedCache
from megaroll.ops.interface import UNROUNDED, Operands
from megaroll.ops.recurrence import RecurrentShape
from megaroll.ops.reference import PlainMatrix


class TritonKernels:
    ADAPTER_TILE = adapters.TILE
    embed = staticmethod(rowwise.embed)
    linear = staticmethod(products.linear)
    head_linear = staticmethod(latent.head_linear)
    shrink = staticmethod(adapters.shrink)
    expand = staticmethod(adapters.expand)
    normalize = staticmethod(rowwise.normalize)
    activate = staticmethod(rowwise.activate)
    attend = staticmethod(attention.attend)
    scan = staticmethod(recurrence.scan)
    gated_norm = staticmethod(recurrence.gated_norm)
    sample = staticmethod(sampling.sample)
    kv_bytes_per_token = staticmethod(reference.kv_bytes_per_token)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def empty_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, operands: Operands = UNROUNDED
    ) -> PlainMatrix:
        assert operands.precision is None, "these kernels multiply in the weights' own precision"
        weight = runtime.allocate((outputs, inputs), dtype, self.device, "the next weight", "raise tensor_parallel")
        return PlainMatrix(weight.zero_())

    def state_slots(self, layers: int, shape: RecurrentShape, slots: int) -> recurrence.StateSlots:
        return recurrence.StateSlots(layers, shape, slots, self.device)

    def wrap_matrix(self, weight: Tensor, gated: bool = False) -> PlainMatrix:
        return PlainMatrix(weight)

    def kv_cache(
        self,
        layers: int,
        groups: int,
        head_size: int,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        latent_size: int = 0,
    ) -> PagedCache:
        return PagedCache(layers, groups, head_size, blocks, block_size, dtype, self.device, latent_size)
