"""Triton with no GPU behind it: a launch compiles the kernel, as specialized for its arguments, and runs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from megaroll.ops.cuda import products, runtime

# Multiprocessors, and the shared memory that one program may use.
GPUS = {80: (108, 163 << 10), 86: (84, 99 << 10), 90: (132, 227 << 10)}


@contextmanager
def compiling_for(capability: int, compile: bool = True) -> Iterator[dict[str, Any]]:
    """Yields the compiled kernels, by hash. Every tensor that a kernel gets must be on the meta device."""
    multiprocessors, shared = GPUS[capability]
    properties = {"multiprocessor_count": multiprocessors, "max_shared_mem": shared}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its target, and its kernels, by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    found, run = {}, triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **settings: Any) -> None:
        devices = {value.device.type for value in (*args, *settings.values()) if isinstance(value, torch.Tensor)}
        assert devices == {"meta"}, f"{kernel} got tensors on {devices}"
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        if compile:
            compiled = run(kernel, *args, grid=grid, warmup=True, **settings)
            assert compiled.metadata.shared <= shared, f"{kernel} needs too much shared memory with {settings}"
            found[compiled.hash] = compiled

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        try:
            yield found
        finally:
            runtime.limits.cache_clear()
            products._choose_tile.cache_clear()
