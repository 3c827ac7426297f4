"""Zeroed host memory on huge pages, committed only as it is touched."""

import contextlib
import mmap
import sys
import threading
import weakref

import torch

from megaroll.base.errors import MegarollError
from megaroll.base.rounding import round_up

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def _map(size: int) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise MegarollError(
            f"Could not get {size / 1e6:,.0f} MB of memory ({error.strerror}); "
            "raise the limit, or lower kv_cache_tokens."
        ) from error
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


class _Arena(threading.local):
    """Small matrices share a region, as each would fill only part of a huge page. It goes with its last tensor."""

    region: "weakref.ref[mmap.mmap] | None" = None
    used = 0


_arena = _Arena()


@torch.inference_mode(False)  # or it could not be written to outside that mode
def zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with a mapping of its own, which goes back to the system when it is dropped."""
    return torch.frombuffer(_map(round_up(count * dtype.itemsize, _HUGE_PAGE)), dtype=dtype, count=count)


def pooled_zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Like `zeros`, for tensors that are made and dropped together."""
    size = round_up(count * dtype.itemsize, _CACHE_LINE)
    if size > _ARENA_BYTES // 2:
        return zeros(count, dtype)
    region = _arena.region() if _arena.region else None
    if region is None or _arena.used + size > _ARENA_BYTES:
        region = _map(_ARENA_BYTES)
        _arena.region = weakref.ref(region)
        _arena.used = 0
    _arena.used += size
    return torch.frombuffer(region, dtype=dtype, count=count, offset=_arena.used - size)
