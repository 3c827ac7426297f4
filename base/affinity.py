"""The processors that this process runs on: dividing them among ranks, and pinning a rank to its share."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

CPU_FOLDER = Path("/sys/devices/system/cpu")

_pins: list[tuple[set[int], set[int]]] = []  # for each open `pinned`: the processors before it, and its own


def current_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def allowed_cpus() -> set[int]:
    """Those that we were given, whether or not we have pinned ourselves since."""
    current = current_cpus()
    return next((before for before, ours in _pins if ours == current), current)


def cores_of(cpus: set[int]) -> list[set[int]]:
    """`cpus` by physical core. Cores of one NUMA node follow each other, and within it those that share an L3 cache."""
    cores = defaultdict(set)
    for cpu in cpus:
        folder = CPU_FOLDER / f"cpu{cpu}"
        node = min((int(path.name.removeprefix("node")) for path in folder.glob("node[0-9]*")), default=0)
        cache = _first_cpu(folder / "cache/index3/shared_cpu_list", 0)
        cores[node, cache, _first_cpu(folder / "topology/thread_siblings_list", cpu)].add(cpu)
    return [cores[key] for key in sorted(cores)]


def share_of(cores: list[set[int]], num_ranks: int, index: int) -> set[int]:
    return set().union(*cores[len(cores) * index // num_ranks : len(cores) * (index + 1) // num_ranks])


@contextlib.contextmanager
def pinned(cpus: set[int]) -> Iterator[None]:
    """Keep this process's threads on `cpus`, but for any that someone else has placed. Blocks may end in any order."""
    pin = allowed_cpus(), cpus
    _pins.append(pin)
    _move_threads(*pin)
    try:
        yield
    finally:
        _pins.remove(pin)
        if pin not in _pins:
            _move_threads(*reversed(pin))


def _move_threads(source: set[int], target: set[int]) -> None:
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # it has ended, or the system forbids it
            if os.sched_getaffinity(thread) == source:
                os.sched_setaffinity(thread, target)


def _first_cpu(path: Path, default: int) -> int:
    """Of a list such as `0-3,8-11`."""
    try:
        return int(path.read_text().replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return default
