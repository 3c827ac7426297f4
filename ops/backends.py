"""Which kernels serve which device."""

import torch

from megaroll.base.errors import UnsupportedError
from megaroll.ops import cpu
from megaroll.ops.interface import Kernels


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return cpu
    raise UnsupportedError(f"There are no kernels for device {device.type!r}; use device='cpu'.")
