"""What this machine, or the container that we run in, has to spare."""

import ctypes
import os
import resource
from pathlib import Path

from megaroll.base import affinity

_CGROUP = Path("/sys/fs/cgroup")


def local_ranks() -> int:
    """How many ranks share this machine, as torchrun or Slurm says."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    return 1


def usable_cores() -> int:
    """Physical cores that we may run on, within the container's quota."""
    return within_quota(len(affinity.cores_of(affinity.allowed_cpus())))


def within_quota(cores: int) -> int:
    quota = _read(_CGROUP / "cpu.max").split() or [
        _read(_CGROUP / "cpu/cpu.cfs_quota_us"),
        _read(_CGROUP / "cpu/cpu.cfs_period_us"),
    ]
    if quota[0].isdigit():
        cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, cores)


def cores_per_rank() -> int:
    """srun has already given each task cores of its own; torchrun's ranks all see the same ones."""
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if granted.isdigit() and "LOCAL_WORLD_SIZE" not in os.environ:
        return max(1, min(usable_cores(), int(granted)))
    return max(1, usable_cores() // local_ranks())


def free_memory() -> int:
    """Bytes that can be had without swapping, within the container's limit and the process's own."""
    free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for folder, limit, used in ((_CGROUP, "memory.max", "anon"), (_CGROUP / "memory", "memory.limit_in_bytes", "rss")):
        if (text := _read(folder / limit)).isdigit():
            free = min(free, int(text) - _field(folder / "memory.stat", used))
    for kind, used in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, allowed - _field(Path("/proc/self/status"), used) * 1024)
    return max(0, free)


def trim_heap() -> None:
    """Give freed buffers back to the system. glibc keeps those that lie between live objects."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def _field(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in _read(path).splitlines() if line.split()[0] == name), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
