"""A trainer's end of a sharded weight transfer: each rank sends slices of its own Parameters, and nobody gathers."""

import contextlib
import functools
import itertools
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import RankError, one_line
from megaroll.engines.weights import protocol, sources
from megaroll.engines.weights.protocol import Manifest, Message, key
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.job_group import Address, JobGroup, Rendezvous, check_backend, in_background, serve_store
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.parallel.transfer_plan import Holders, Move, holders_of
from megaroll.models.weights import Shard

_REASON_SECONDS = 2.0  # how long an engine that has hung up gets to say why


@dataclass
class _Link:
    """To one engine. Each has a group of its own, so that one that dies harms no other."""

    num_ranks: int
    wanted: Holders
    group: JobGroup | None = None
    rounds: list[list[Move]] | None = None

    def close(self) -> None:
        if self.group is not None:
            self.group.close()


class _Arrival(NamedTuple):
    slot: int
    name: str | None  # of a server
    error: str | None
    group_name: str = ""
    new_link: _Link | None = None


@dataclass
class _Update:
    id: str
    calls: dict[str, Future[object]] = field(default_factory=dict)  # on rank 0: the request to each server
    arrivals: list[_Arrival] = field(default_factory=list)


class Sender:
    """All ranks of the trainer make the same calls. Rank 0 serves the store at which engines find it."""

    def __init__(
        self, source: Any, ranks: Ranks, address: Address, backend: str, bucket_bytes: int, timeout_seconds: float
    ) -> None:
        self._source = source
        self._ranks = ranks
        self._is_first = ranks.me == ranks.world[0]
        self._backend = backend
        self._bucket_bytes = bucket_bytes
        self._timeout_seconds = timeout_seconds
        self._model: LanguageModel = sources.readable_model(source, ranks)
        self._shards = {shard.name: shard for shard in weights.shards(self._model)}
        self._server: dist.TCPStore | None = None
        with ranks.together(ranks.world):
            check_backend(backend, self._model.device)
            if self._is_first:
                self._server, address = serve_store(address)
                self._store = Rendezvous(address, timeout_seconds)
        self.address = ranks.exchange(ranks.world, address)[0]
        self._held: dict[str, tuple[weights.Part, torch.dtype]] = {}
        self._manifest: Manifest
        self._manifest_key = ""
        self._links: dict[str, _Link] = {}  # by the name of the group

    def send(self, version: int | None, num_engines: int, servers: Mapping[str, Callable[[], object]]) -> None:
        """Update all engines that come, which must be `num_engines` or more, and the servers, which we have to call."""
        ranks = self._ranks
        shards = self._shards
        sources.readable_model(self._source, ranks, self._model, shards.values())
        with ranks.together(ranks.world):
            version = None if version is None else checks.integer("version", version, 0)
            # On a GPU this also waits for the optimizer's kernels, before other threads read the weights.
            sources.check_finite(self._model, ((shard, shard.value()) for shard in shards.values()))
        self._publish_manifest(shards)
        update = _Update(ranks.exchange(ranks.world, uuid.uuid4().hex)[0])
        arrivals = self._arrivals(update, version, num_engines, servers)
        sendings: dict[int, Future[None]] = {}
        # NCCL's communicators can deadlock unless all ranks use them in one order.
        with ThreadPoolExecutor(1 if self._backend == "nccl" else 64, "megaroll-sender") as threads:
            while True:
                with ranks.together(ranks.world):
                    ours = next(arrivals, None) if self._is_first else None
                if (arrival := ranks.exchange(ranks.world, ours)[0]) is None:
                    break
                update.arrivals.append(arrival)
                if arrival.new_link is not None:
                    self._links[arrival.group_name] = arrival.new_link
                if arrival.error is None:
                    sendings[arrival.slot] = threads.submit(self._send_to, arrival.group_name, shards)
        errors = {slot: one_line(error) for slot, each in sendings.items() if (error := each.exception())}
        all_errors = {slot: error for each in ranks.exchange(ranks.world, errors) for slot, error in each.items()}
        with ranks.together(ranks.world):
            outcome = self._conclude(update, all_errors, num_engines) if self._is_first else ([], set())
        faults, updated = ranks.exchange(ranks.world, outcome)[0]
        broken = {arrival.group_name for arrival in update.arrivals if arrival.slot in all_errors}
        for name in self._links.keys() - (updated - broken):
            self._links.pop(name).close()
        if faults:
            raise RankError(f"{' '.join(faults)} Engines that took the update: {len(updated)}.")

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
        self._server = None

    def _publish_manifest(self, shards: Mapping[str, Shard]) -> None:
        """Once, unless a weight changes its precision."""
        ranks = self._ranks
        held = {name: (shard.part, shard.dtype) for name, shard in shards.items()}
        if not any(ranks.exchange(ranks.world, held != self._held)):
            return
        by_rank = ranks.exchange(ranks.world, held)
        holders = holders_of({name: part for name, (part, _) in each.items()} for each in by_rank)
        dtypes = {name: dtype for each in by_rank for name, (_, dtype) in each.items()}
        description = sources.describe(self._model.architecture)
        self._manifest = Manifest(description, len(by_rank), holders, dtypes, self._backend, self._bucket_bytes)
        for link in self._links.values():
            link.rounds = None
        with ranks.together(ranks.world):
            if self._is_first:
                self._manifest_key = key(uuid.uuid4().hex, "manifest")
                self._store.set(self._manifest_key, self._manifest.encode())
        self._held = held

    def _arrivals(
        self, update: _Update, version: int | None, num_engines: int, servers: Mapping[str, Callable[[], object]]
    ) -> Iterator[_Arrival]:
        """On rank 0: offer the update, and answer each engine as it comes. The caller lists them in `update`."""
        store = self._store
        offer = {"update": update.id, "version": version, "manifest": self._manifest_key}
        store.set(protocol.OFFER, protocol.encode(offer))
        update.calls = {name: in_background(call) for name, call in servers.items()}
        deadline = time.monotonic() + self._timeout_seconds
        last_slot = None  # known once the offer is closed
        for slot in itertools.count(1):
            while (data := store.get(key(update.id, slot, "request"))) is None:
                names = [arrival.name for arrival in update.arrivals]
                awaited = [name for name, call in update.calls.items() if not (name in names or call.done())]
                is_late = time.monotonic() > deadline
                if last_slot is None and (is_late or (names.count(None) >= num_engines and not awaited)):
                    last_slot = store.add(key(update.id, protocol.CLAIMS), protocol.CLOSED) - protocol.CLOSED
                    store.set(protocol.OFFER, protocol.encode({}))
                    deadline = time.monotonic() + self._timeout_seconds
                elif last_slot is not None and slot > last_slot:
                    return
                elif is_late or self._is_overtaken(update, slot, deadline):
                    break
                else:
                    time.sleep(protocol.POLL_SECONDS)
            yield self._answer(update, slot, data)

    def _is_overtaken(self, update: _Update, slot: int, deadline: float) -> bool:
        """An engine that died between its claim and its request must not keep the next waiting until that gives up."""
        is_half_over = deadline - time.monotonic() < self._timeout_seconds / 2
        return is_half_over and self._store.get(key(update.id, slot + 1, "request")) is not None

    def _answer(self, update: _Update, slot: int, data: bytes | None) -> _Arrival:
        if data is None:
            return _Arrival(slot, None, "It answered the offer, and then no more.")
        try:
            with protocol.reading():
                request = protocol.decode(data)
                arrival = _Arrival(slot, request["name"], request["error"], request.get("group") or "")
                if arrival.error is None and arrival.group_name not in self._links:
                    link = _Link(request["num_ranks"], protocol.holders_from_json(request["wanted"]))
                    arrival = arrival._replace(group_name=key(update.id, slot, "group"), new_link=link)
        except Exception as error:
            return _Arrival(slot, None, one_line(error))
        self._store.set(key(update.id, slot, "reply"), protocol.encode({"group": arrival.group_name}))
        return arrival

    def _send_to(self, group_name: str, shards: Mapping[str, Shard]) -> None:
        """In a thread. One round is made ready while the one before it travels."""
        link = self._links[group_name]
        num_senders = len(self._ranks.world)
        try:
            if link.group is None:
                store = Rendezvous(self.address, self._timeout_seconds, waits=False)
                size = num_senders + link.num_ranks
                link.group = JobGroup(store, [group_name], self._ranks.me, size, self._backend, self._model.device)
            if link.rounds is None:
                link.rounds = self._manifest.plan(link.wanted, sender=self._ranks.me)
            group = link.group
            matrix_of = functools.lru_cache(1)(lambda name: _as_matrix(shards[name].value()))
            travelling: tuple[list[dist.Work], set[int]] = [], set()
            for moves in link.rounds:
                slices: dict[tuple[str, int, int], Tensor] = {}  # data-parallel replicas get the same ones
                works = []
                for move in moves:
                    corner = move.name, move.read[0].start, move.read[1].start
                    if corner not in slices or slices[corner].shape != move.shape:
                        value = matrix_of(move.name)[move.read]
                        slices[corner] = value.to(group.device, self._manifest.dtypes[move.name]).contiguous()
                    works.append(group.send(slices[corner], num_senders + move.receiver))
                group.wait(*travelling)
                travelling = works, {num_senders + move.receiver for move in moves}
            group.wait(*travelling)
        except BaseException:
            link.close()
            raise

    def _conclude(self, update: _Update, errors: Mapping[int, str], num_engines: int) -> tuple[list[str], set[str]]:
        """On rank 0: what went wrong, and the groups of the engines that have committed."""
        faults = []
        updated = set()
        for arrival in update.arrivals:
            if (error := arrival.error or self._result(update, arrival, errors.get(arrival.slot))) is None:
                updated.add(arrival.group_name)
            else:
                faults.append(f"{arrival.name or f'Engine {arrival.slot}'} failed: {error.rstrip('.')}.")
            self._store.delete(*(key(update.id, arrival.slot, word) for word in ("request", "reply", "result")))
        names = [arrival.name for arrival in update.arrivals]
        for name, call in update.calls.items():
            with contextlib.suppress(TimeoutError):  # its answer follows its commit
                call.exception(self._timeout_seconds if name in names and not faults else 0)
            if name not in names:
                cause = call.exception() if call.done() else f"no answer within {self._timeout_seconds:g} s"
                faults.append(f"{name} did not come for the update: {str(cause).rstrip('.')}.")
        if names.count(None) < num_engines:
            faults.append(
                f"Only {names.count(None)} of {num_engines} engines came to {self.address} within "
                f"{self._timeout_seconds:g} s; call receive on each, or raise timeout_seconds."
            )
        return faults, updated

    def _result(self, update: _Update, arrival: _Arrival, our_error: str | None) -> str | None:
        """The engine's error, or else ours, or None once it has committed."""
        group = self._links[arrival.group_name].group
        deadline = time.monotonic() + self._timeout_seconds
        for polls in itertools.count():
            if (data := self._store.get(key(update.id, arrival.slot, "result"))) is not None:
                with protocol.reading():
                    result: Message = protocol.decode(data)
                    return result["error"] and str(result["error"])
            if polls % 50 == 49 and not (group is not None and group.reaches([len(self._ranks.world)])):
                our_error = our_error or "It hung up before it had committed"
            if our_error is not None:
                deadline = min(deadline, time.monotonic() + _REASON_SECONDS)
            if time.monotonic() > deadline:
                break
            time.sleep(protocol.POLL_SECONDS)
        return our_error or f"It did not commit within {self._timeout_seconds:g} s"


def _as_matrix(value: Tensor) -> Tensor:
    return value[:, None] if value.ndim == 1 else value.flatten(1)
