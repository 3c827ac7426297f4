"""Which device to use, and which kernels serve it. Triton is imported only for a device that needs it."""

import functools
import importlib.util
import logging
import os

import torch

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.extras import install_hint
from megaroll.ops import cpu, native
from megaroll.ops.interface import Kernels

logger = logging.getLogger(__name__)


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    if not uses_triton(device):
        return cpu
    from megaroll.ops.cuda.kernels import TritonKernels

    return TritonKernels(device)


def uses_triton(device: torch.device) -> bool:
    """On a CPU, MEGAROLL_KERNELS=triton runs the CUDA path under Triton's interpreter, to test it."""
    if device.type != "cpu":
        return True
    if os.environ.get(native.VARIABLE, "").strip().lower() != "triton":
        return False
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise InvalidInputError(
            f"{native.VARIABLE}=triton needs Triton's interpreter on a CPU; set TRITON_INTERPRET=1."
        )
    return True


def choose_device(device: str | torch.device) -> torch.device:
    """`auto` is CUDA where we can use it. CUDA with no index is LOCAL_RANK's GPU, or else the current one."""
    if device == "auto":
        if not torch.cuda.is_available():
            return choose_device("cpu")
        if (obstacle := _obstacle(_gpu_index())) is not None:
            logger.warning("Running on the CPU. %s", obstacle)
        return choose_device("cpu" if obstacle else "cuda")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidInputError(f"device must be auto, cpu or cuda, not {device!r:.60}.") from None
    if chosen.type == "cpu":
        uses_triton(chosen)
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise UnsupportedError(f"There are no kernels for device {chosen.type!r}; use cpu or cuda.")
    if not torch.cuda.is_available():
        raise UnsupportedError("Torch finds no CUDA GPU here; install a CUDA build of torch, or use device='cpu'.")
    index = _gpu_index() if chosen.index is None else chosen.index
    if (obstacle := _obstacle(index)) is not None:
        raise UnsupportedError(obstacle)
    if not torch.cuda.memory_reserved(torch.cuda.current_device()):
        torch.cuda.set_device(index)  # nobody uses the current GPU yet, and every rank would leave a context on it
    return torch.device("cuda", index)


def _gpu_index() -> int:
    rank = os.environ.get("LOCAL_RANK", "")
    count = torch.cuda.device_count()
    if not rank.isdigit() or count == 1:  # some launchers show each rank only its own GPU
        return torch.cuda.current_device()
    return int(rank)


def _obstacle(index: int) -> str | None:
    if index >= (count := torch.cuda.device_count()):
        raise InvalidInputError(
            f"This rank needs GPU {index}, but only {count} are visible; start fewer ranks, or use device='cpu'."
        )
    if torch.version.hip is not None or torch.cuda.get_device_capability(index) < (8, 0):
        name = torch.cuda.get_device_name(index)
        return f"The CUDA kernels need an NVIDIA GPU from Ampere on, which {name} is not; use device='cpu'."
    if importlib.util.find_spec("triton") is None:
        return f"The CUDA kernels need Triton; {install_hint('cuda')}."
    return None
