"""What the ranks of one host set up together: their shares of its cores, and their ways through shared memory."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megaroll.base import affinity, machine
from megaroll.base.errors import one_line
from megaroll.models.parallel.collectives import Group, size_of
from megaroll.models.parallel.heartbeat import PATIENCE
from megaroll.models.parallel.mailbox import Mailbox, Route
from megaroll.models.parallel.segment import Segment, host_id
from megaroll.ops.exchange import Link

logger = logging.getLogger(__name__)

SHARED_MEMORY_VARIABLE = "MEGAROLL_SHARED_MEMORY"
PINNING_VARIABLE = "MEGAROLL_PIN_RANKS"
_OPENMP_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_SPIN_NANOSECONDS = 2_000_000  # outlasts what a leader does between two steps

Exchange = Callable[[Any], list[Any]]  # from this rank's value to every rank's
Members = tuple[int, ...]


def share_of_cpus(exchange: Exchange, me: int, num_threads: int | None) -> set[int] | None:
    """The processors to pin this rank to, if any. All ranks must call; one that is to stay free has no `num_threads`.

    The ranks divide all that they may use, so that two jobs on one machine spread over it alike.
    """
    is_free = _is_on(PINNING_VARIABLE) and not any(map(os.environ.get, _OPENMP_PINNING))
    host = host_id()
    cpus = affinity.allowed_cpus()
    reports = exchange((host, cpus, num_threads if is_free else None))
    neighbours = {rank: (theirs, threads) for rank, (where, theirs, threads) in enumerate(reports) if where == host}
    if host is None or len(neighbours) == 1:
        return None
    cores = affinity.cores_of(cpus)
    for theirs, threads in neighbours.values():
        if theirs != cpus or threads is None or threads > len(cores) // len(neighbours):
            return None
    return affinity.share_of(cores, len(neighbours), list(neighbours).index(me))


class SharedMemory:
    """The links and mailboxes whose ranks are all on this host. What is not here goes through gloo."""

    def __init__(self) -> None:
        self.mailboxes: dict[tuple[int, int, int], Mailbox] = {}  # by sender, receiver and tag
        self._links: dict[Members, Link] = {}
        self._segment: Segment | None = None

    def link_for(self, group: Group) -> Link | None:
        if size_of(group) == 1 or not self._links:
            return None
        return self._links.get(tuple(dist.get_process_group_ranks(group)))

    def leave(self) -> None:
        if self._segment is not None:
            self._segment.leave()

    @classmethod
    def connect(
        cls, exchange: Exchange, me: int, groups: Iterable[Members], routes: Iterable[Route], group_timeout: timedelta
    ) -> "SharedMemory":
        """All ranks must call, each with its own groups and with routes that it is an end of."""
        host = host_id() if _is_on(SHARED_MEMORY_VARIABLE) else None
        parts = [(members, members, Link.num_bytes(len(members))) for members in groups]
        parts += [(route, (route.sender, route.receiver), route.num_bytes) for route in routes]
        reports = exchange((host, affinity.current_cpus(), parts))
        neighbours = [rank for rank, report in enumerate(reports) if host is not None and report[0] == host]
        places: dict[Members, slice] = {}
        num_bytes = 0
        for rank in neighbours:
            for key, members, size in reports[rank][2]:
                if key not in places and len(set(members)) > 1 and set(members) <= set(neighbours):
                    places[key] = slice(num_bytes, num_bytes + size)
                    num_bytes += size

        shared = cls()
        shared._segment = segment = _map_together(exchange, me, neighbours if places else [], num_bytes)
        if segment is None:
            return shared
        # Where ranks outnumber processors, one that spins keeps another from running.
        num_cpus = machine.within_quota(len(set().union(*(reports[rank][1] for rank in neighbours))))
        spin_nanoseconds = _SPIN_NANOSECONDS if len(neighbours) <= num_cpus else 0
        for key, place in places.items():
            memory = segment.memory[place]
            if isinstance(key, Route):
                if me in (key.sender, key.receiver):  # ranks wait here while others work or idle
                    wait = functools.partial(segment.wait, limit=PATIENCE)
                    shared.mailboxes[key.sender, key.receiver, key.tag] = Mailbox(memory, key, spin_nanoseconds, wait)
            elif me in key:
                wait = functools.partial(segment.wait, limit=group_timeout)
                shared._links[key] = Link(memory, key, me, spin_nanoseconds, wait)
        return shared


def _map_together(exchange: Exchange, me: int, neighbours: list[int], num_bytes: int) -> Segment | None:
    """One segment on all of `neighbours`, or none on any. All ranks must call."""
    segment = None
    failure = None
    if neighbours[:1] == [me]:
        try:
            segment = Segment.create(num_bytes, me)
        except OSError as error:
            failure = one_line(error)
    handles = exchange(segment and segment.handle)
    if me in neighbours[1:] and (handle := handles[neighbours[0]]) is not None:
        try:
            segment = Segment.open(handle, me)
        except OSError as error:
            failure = one_line(error)
    failures = exchange(failure)
    if (failure := next((failures[rank] for rank in neighbours if failures[rank] is not None), None)) is None:
        return segment
    if me == neighbours[0]:
        logger.warning("The ranks of this host cannot share memory (%s), so they use gloo, which is slower.", failure)
    if segment is not None:
        segment.leave()
    return None


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("0", "false", "no", "off")
