"""All that talks to the GPU itself: launches, copies that do not wait, and graphs.

Each also takes CPU tensors, on which Triton's interpreter runs the kernels.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from megaroll.base.errors import MegarollError


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one program may use


@functools.cache
def limits(device: torch.device) -> Limits:
    if device.type == "cpu":
        return Limits(4, 1 << 20)
    found = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
    return Limits(found["multiprocessor_count"], found["max_shared_mem"])


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton and graphs use the thread's current device, wherever their tensors are."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    """On the device of the first argument, which is a tensor."""
    if all(grid):
        with current(args[0].device):
            # A multiply-add that the compiler fused in one variant of a kernel and not in another would change bits.
            kernel[grid](*args, enable_fp_fusion=False, **settings)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, what: str, remedy: str) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except torch.OutOfMemoryError:
        size = math.prod(shape) * dtype.itemsize / 2**30
        raise MegarollError(
            f"{device} has no room for {what} ({size:.2f} GiB); free some memory, or {remedy}."
        ) from None


def upload(values: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Queue a copy to the device. Torch reuses a pinned buffer only once its copy is done."""
    host = torch.from_numpy(values)
    if out is None:
        out = torch.empty(host.shape, dtype=host.dtype, device=device)
    return out.copy_(host.pin_memory() if device.type == "cuda" else host, non_blocking=True)


class Download:
    """A queued copy to the host. `wait` waits for that copy, and not for what was queued after it."""

    def __init__(self, values: Tensor) -> None:
        self._host = values
        self._done = None
        if values.is_cuda:
            self._host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
            self._host.copy_(values, non_blocking=True)
            self._done = torch.cuda.current_stream(values.device).record_event()

    def wait(self) -> np.ndarray:
        if self._done is not None:
            self._done.synchronize()
        return self._host.numpy()


class Recorder:
    """Makes graphs that share their memory: a graph's result is valid until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)

    def record(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`function` is run once meanwhile, so running it twice must do no harm."""
        if self._device.type != "cuda":
            return function
        graph = torch.cuda.CUDAGraph()
        ours = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(ours):  # a failed capture would leave its own current
            # Compiling kernels, and connecting NCCL or cuBLAS, are not allowed during a capture.
            self._stream.wait_stream(ours)
            with torch.cuda.stream(self._stream):
                function()
            ours.wait_stream(self._stream)
            # Other threads, such as a trainer's data loader, stay free to use the GPU.
            with (
                _no_collections(),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The garbage collector might destroy an older graph, which would void the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
