"""Memory that the ranks of one host share, and how they notice that one of them is gone.

It is a file with no name (`memfd_create`), which the others open through its maker's /proc. So it takes no room in
/dev/shm, and goes with its last process, however that ends. Each rank locks the byte whose offset is its number,
and the system drops that lock when the rank dies.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import threading
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

_ATTEMPT = timedelta(seconds=0.1)  # after which a native wait gives up


class Handle(NamedTuple):
    path: str
    name: str
    num_bytes: int


def host_id() -> str | None:
    """Equal for processes that see each other in /proc. A host name is not enough, as containers may share one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


class Segment:
    """`create` and `open` raise an OSError where the system allows no such memory."""

    def __init__(self, descriptor: int, name: str, num_bytes: int, me: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()  # the heartbeat's thread may close the file
        self.handle = Handle(f"/proc/{os.getpid()}/fd/{descriptor}", name, num_bytes)
        try:
            self._file.truncate(num_bytes)
            self.memory = memoryview(mmap.mmap(descriptor, num_bytes))
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, me)
        except OSError:
            self._file.close()
            raise

    @classmethod
    def create(cls, num_bytes: int, me: int) -> "Segment":
        if not hasattr(os, "memfd_create"):
            raise OSError("this Python has no memfd_create")
        name = f"megaroll-{secrets.token_hex(16)}"
        return cls(os.memfd_create(name), name, num_bytes, me)

    @classmethod
    def open(cls, handle: Handle, me: int) -> "Segment":
        if handle.name not in os.readlink(handle.path):
            raise OSError(f"{handle.path} is another process's file")
        return cls(os.open(handle.path, os.O_RDWR), handle.name, handle.num_bytes, me)

    def leave(self) -> None:
        """Ends our waits, and those of the others for us. What we have written stays readable."""
        with self._lock:
            self._file.close()

    def wait(self, attempt: Callable[[], int | None], limit: timedelta) -> None:
        """Repeat `attempt` until it names no rank that it waits for. The errors are RuntimeErrors, as gloo's are."""
        gone = None
        waited = timedelta()  # counted in attempts, so that time in which the job is suspended does not count
        while (late := attempt()) is not None:
            if late == gone:  # only now, since it may have done its part just before it left
                raise RuntimeError(f"rank {late} has exited or disconnected")
            gone = late if self._has_left(late) else None
            waited += _ATTEMPT
            if waited > limit:
                raise RuntimeError(f"timed out after waiting {limit.total_seconds():.0f} s for rank {late}")

    def _has_left(self, rank: int) -> bool:
        with self._lock:
            if self._file.closed:
                raise RuntimeError("this rank has disconnected")
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
                return True
        return False
