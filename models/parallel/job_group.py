"""A process group of the ranks of separate jobs. torch.distributed's own world never learns of it.

The other job may die or freeze at any point, so every wait here has a limit, and ends in a RankError.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError, one_line
from megaroll.base.options import MAX_TIMEOUT_SECONDS
from megaroll.models.parallel.heartbeat import disconnect

T = TypeVar("T")

BACKENDS = ("gloo", "nccl")
_DATA = 0
_PROBE = 1
_PROBE_SECONDS = 0.5
_REDIAL_SECONDS = 0.1


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: object) -> "Address":
        host, _, port = text.rpartition(":") if isinstance(text, str) else ("", "", "")
        if not (host and port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
            raise InvalidInputError(f"An address is HOST:PORT, such as 10.0.0.1:29600, not {text!r:.60}.")
        return cls(host.strip("[]"), int(port))


def check_timeout(seconds: object) -> float:
    return checks.number("timeout_seconds", seconds, 1, MAX_TIMEOUT_SECONDS)


def check_backend(backend: str, device: torch.device) -> None:
    checks.one_of("backend", backend, BACKENDS)
    if backend == "nccl" and device.type != "cuda":
        raise InvalidInputError("NCCL needs both jobs on GPUs, and this one is on a CPU; use the backend gloo.")


def in_background(call: Callable[[], T]) -> "Future[T]":
    """In a thread that can be abandoned: neither gloo nor a TCPStore has a way to cancel a wait."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="megaroll-transfer", daemon=True).start()
    return future


class Rendezvous:
    """A connection to the TCPStore at which the jobs meet."""

    def __init__(
        self, address: Address, timeout_seconds: float, world_size: int | None = None, waits: bool = True
    ) -> None:
        """Unless it `waits`, the store must be up already. One that torch made counts to its `world_size`."""
        self.address = address
        self.timeout_seconds = timeout_seconds
        self.timeout = timedelta(seconds=timeout_seconds)
        self.own_host = self._dial(waits)
        self._store = self.bounded(lambda: dist.TCPStore(*address, world_size, timeout=self.timeout))

    def get(self, key: str) -> bytes | None:
        return self.bounded(lambda: self._store.get(key) if self._store.check([key]) else None)

    def set(self, key: str, value: bytes, seconds: float | None = None) -> None:
        """The store does not answer a `set`, so only the `check` shows that it has the value."""
        store: Any = self._store
        self.bounded(lambda: (store.set(key, value), store.check([key])), seconds)

    def add(self, key: str, amount: int) -> int:
        return self.bounded(lambda: self._store.add(key, amount))

    def delete(self, *keys: str) -> None:
        self.bounded(lambda: [self._store.delete_key(key) for key in keys])

    def under(self, prefixes: Sequence[str]) -> dist.Store:
        store: dist.Store = self._store
        for prefix in prefixes:
            store = dist.PrefixStore(prefix, store)
        return store

    def bounded(self, call: Callable[[], T], seconds: float | None = None) -> T:
        """A TCPStore waits for ever for a server that is frozen or cut off, whatever its timeout."""
        try:
            return in_background(call).result(seconds or self.timeout_seconds)
        except TimeoutError:
            raise self.no_answer() from None
        except (RuntimeError, ValueError) as error:
            raise self.lost(error) from error

    def no_answer(self) -> RankError:
        return RankError(
            f"The other job (they meet at {self.address}) gave no answer for {self.timeout_seconds:g} s; "
            "see that it runs and can be reached, or raise timeout_seconds."
        )

    def lost(self, error: Exception) -> RankError:
        if "timed out" in str(error).lower():
            return self.no_answer()
        return RankError(
            f"Lost the other job (they meet at {self.address}); look for its first error. {one_line(error)}."
        )

    def _dial(self, waits: bool) -> str:
        """Returns the address of our interface that reaches the store."""
        deadline = time.monotonic() + self.timeout_seconds
        while True:
            try:
                with socket.create_connection(self.address, max(deadline - time.monotonic(), 1)) as connection:
                    return str(connection.getsockname()[0])
            except (OSError, UnicodeError) as error:
                if not (waits and isinstance(error, OSError)) or time.monotonic() > deadline:
                    raise RankError(
                        f"Nothing answers at {self.address} ({one_line(error)}); start the sender, or correct this."
                    ) from error
            time.sleep(_REDIAL_SECONDS)


def serve_store(address: Address) -> tuple[dist.TCPStore, Address]:
    """Listen on that address alone, where torch would take every interface. Port 0 picks a free one."""
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(
            f"Rank 0 cannot listen at {address} ({one_line(error)}); give its own address, and a free port."
        ) from error
    bound, port = listener.getsockname()[:2]
    if bound in ("0.0.0.0", "::"):
        listener.close()
        raise InvalidInputError(f"Other hosts cannot dial {address}; give the address by which they reach rank 0.")
    store = dist.TCPStore(address.host, port, is_master=True, master_listen_fd=listener.detach())
    return store, address._replace(port=port)


class JobGroup:
    """Sends start at once and return something to `wait` for. After any failure the group is closed."""

    def __init__(
        self, rendezvous: Rendezvous, prefixes: Sequence[str], rank: int, size: int, backend: str, home: torch.device
    ) -> None:
        """All `size` ranks must construct it. Tensors that travel must be on `device`."""
        self._rendezvous = rendezvous
        self._is_gloo = backend == "gloo"
        self.device = torch.device("cpu") if self._is_gloo else home
        store = rendezvous.under(prefixes)
        self._group: Any = rendezvous.bounded(lambda: (self._gloo if self._is_gloo else self._nccl)(store, rank, size))

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def send(self, tensor: Tensor, rank: int) -> dist.Work:
        with self._closing_on_failure() as group:
            return group.send([tensor], rank, _DATA)

    def receive(self, tensor: Tensor, rank: int) -> dist.Work:
        with self._closing_on_failure() as group:
            return group.recv([tensor], rank, _DATA)

    def receive_broadcast(self, tensor: Tensor) -> dist.Work:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        with self._closing_on_failure() as group:
            return group.broadcast([tensor], options)

    def wait(self, works: Sequence[dist.Work], peers: Collection[int]) -> None:
        timeout = self._rendezvous.timeout
        with self._closing_on_failure() as group:
            if not self._is_gloo:
                for work in works:
                    work.wait(timeout)  # with a timeout, this blocks the host too
                return
            # The thread holds the group, whose destructor would block on a broadcast that we have abandoned.
            done = in_background(lambda: (group, [work.wait(timeout) for work in works]))
            while True:
                with contextlib.suppress(TimeoutError):
                    done.result(_PROBE_SECONDS)
                    return
                # Gloo does not end the wait for a message whose sender died halfway through it.
                if not self.reaches(peers) and not done.done():
                    raise ConnectionError("a connection closed in the middle of a message")

    def reaches(self, peers: Collection[int]) -> bool:
        """False once a connection to one of them is known to have closed."""
        if self._group is None:
            return False
        try:
            for peer in peers if self._is_gloo else ():
                self._group.recv([torch.empty(1, device="cpu")], peer, _PROBE)  # nothing is ever sent to it
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        """Under gloo, the other ranks' waits end with an error."""
        group, self._group = self._group, None
        if group is not None:
            disconnect(group) if self._is_gloo else group.abort()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[Any]:
        try:
            if self._group is None:
                raise ConnectionError("the group was closed earlier")
            with contextlib.nullcontext() if self._is_gloo else torch.cuda.device(self.device):
                yield self._group
        except BaseException as error:
            self.close()
            if isinstance(error, RuntimeError | ConnectionError):
                raise self._rendezvous.lost(error) from error
            raise

    def _gloo(self, store: dist.Store, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        if os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo(store, rank, size, self._rendezvous.timeout)
        # Gloo's default is the address of the host's name, which is often the loopback.
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._rendezvous.own_host)]
        options._timeout = self._rendezvous.timeout
        return gloo(store, rank, size, options)

    def _nccl(self, store: dist.Store, rank: int, size: int) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = 4 * self._rendezvous.timeout  # at this one torch ends the process, so we give up first
        return nccl(store, rank, size, options)
