"""`VERL_PLATFORM=cpu`: verl without an accelerator."""

import contextlib
import functools
import os
from types import SimpleNamespace
from typing import Any

from verl.plugin.platform import PlatformBase, PlatformRegistry


def _nothing(*_: object, **__: object) -> None:
    """A CPU has no streams, allocator cache or device profiler."""


# What verl asks of `torch.cuda`. It reports the host's memory by itself.
_DEVICE_MODULE = SimpleNamespace(
    is_available=lambda: False,
    device_count=lambda: 0,
    get_device_name=lambda: "",
    memory_allocated=lambda: 0,
    memory_reserved=lambda: 0,
    max_memory_allocated=lambda: 0,
    max_memory_reserved=lambda: 0,
    mem_get_info=lambda: (0, 0),
    set_device=_nothing,
    synchronize=_nothing,
    empty_cache=_nothing,
)


class CPUPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _DEVICE_MODULE
    set_device = synchronize = empty_cache = set_allocator_settings = cudart = _nothing
    manual_seed = manual_seed_all = profiler_start = profiler_stop = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def nvtx_range(self, msg: str) -> Any:
        return contextlib.nullcontext()

    def ray_resource_name(self) -> str:
        return "GPU"  # verl counts its ranks by this name, so each node declares as many as it is to run

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False


def register() -> None:
    """Only on request: verl would otherwise detect it in the processes of a GPU job that have no GPU."""
    if os.environ.get("VERL_PLATFORM", "").strip().lower() != "cpu" or PlatformRegistry.get("cpu") is not None:
        return
    from verl.utils import distributed

    PlatformRegistry.register("cpu")(CPUPlatform)
    # verl would ask for the back end "cpu:gloo,cpu:gloo", which torch refuses.
    join = distributed.initialize_global_process_group_ray
    distributed.initialize_global_process_group_ray = functools.partial(join, backend="gloo")
