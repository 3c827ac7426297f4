"""The kernels that only training needs: gradients, products grouped by expert, and the softmax's statistics."""

import functools

import torch

from megaroll.ops.backends import uses_triton
from megaroll.ops.training import cpu
from megaroll.ops.training.interface import TrainingKernels


@functools.cache
def training_kernels_for(device: torch.device) -> TrainingKernels:
    if not uses_triton(device):
        return cpu
    from megaroll.ops.training import cuda

    return cuda
