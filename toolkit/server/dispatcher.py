"""Sends requests and commands from rank 0's event loop to the ranks, and brings their outputs back to the routes."""

import asyncio
import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megaroll.engines.scheduling.scheduler import Load
from megaroll.server.messages import (
    Abort,
    Command,
    FromRank,
    GenerationRequest,
    Job,
    Outputs,
    Prepared,
    Reply,
    State,
    ToRank,
    WakeUp,
)
from megaroll.server.metrics import Totals
from megaroll.server.output_stream import OutputStream, status_for
from megaroll.web.bodies import HttpError

MAX_SAMPLES_PER_PROMPT = 256
_POLL_SECONDS = 0.05


class Peer(NamedTuple):
    """A rank, which may be our own."""

    send: Callable[[ToRank], None]
    is_leader: bool
    commands_are_relayed: bool  # by rank 0 of its EP group, so that all the group's leaders run them in one round


class Dispatcher:
    """Only `receive`, `broadcast`, `check_size` and `close` may be called from other threads."""

    def __init__(self, max_queue: int) -> None:
        self.state = State()
        self.totals = Totals()
        self.paused = False
        self.loads: dict[int, Load] = {}  # by leader
        self.refusal: str | None = None  # why no more requests are taken
        self._max_queue = max_queue
        self._num_queued = 0
        self._peers: dict[int, Peer] = {}
        self._in_flight: dict[int, int] = {}  # samples, by leader
        self._streams: dict[int, OutputStream] = {}
        self._replies: dict[int, tuple[list[Reply], asyncio.Future[None]]] = {}
        self._ids = itertools.count()
        self._loop: asyncio.AbstractEventLoop | None = None

    def connect(self, peers: dict[int, Peer]) -> None:
        self._peers = peers
        self.loads = {rank: Load() for rank, peer in peers.items() if peer.is_leader}
        self._in_flight = dict.fromkeys(self.loads, 0)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def submit(self, generation: GenerationRequest) -> Iterator[OutputStream]:
        """Leaving the block aborts what is unfinished."""
        self._check(generation)
        shares = self._share_out(generation)
        counts = {leader: len(indexes) * generation.samples_per_prompt for leader, indexes in shares.items()}
        stream = OutputStream(next(self._ids), generation, counts)
        self._streams[stream.id] = stream
        self._num_queued += stream.num_samples
        for leader, indexes in shares.items():
            self._in_flight[leader] += counts[leader]
            share = dataclasses.replace(generation, prompts=[generation.prompts[index] for index in indexes])
            self._peers[leader].send(Job(stream.id, share, indexes))
        try:
            yield stream
        finally:
            stream.has_reader = False
            self._abort(stream)
            self._release(stream)

    async def abort(self, prefix: str | None = None) -> bool:
        """Abort the requests whose names start so, or all, and return whether any was open.

        They answer with their tokens so far.
        """
        streams = [
            stream
            for stream in self._streams.values()
            if not stream.finished.is_set() and (stream.generation.name or "").startswith(prefix or "")
        ]
        for stream in streams:
            self._abort(stream)
        for stream in streams:
            await stream.finished.wait()
        return bool(streams)

    def num_samples(self, leader: int) -> int:
        """Those that it has yet to finish, including any that have not reached it."""
        return self._in_flight[leader]

    def check_size(self, num_samples: int) -> None:
        if num_samples > self._max_queue:
            raise HttpError(400, f"The request has {num_samples:,} samples, but --max-queue is {self._max_queue:,}.")

    async def pause(self, mode: str) -> None:
        """New requests wait for `resume`. Open ones are aborted, waited for, or kept where they are."""
        self.paused = True
        await self.command("pause", mode=mode)
        if mode == "abort":
            await self.abort()
        while mode == "wait" and any(reply.has_work for reply in await self.command("report")) and self.paused:
            await asyncio.sleep(_POLL_SECONDS)

    async def resume(self) -> None:
        self.paused = False
        await self.command("resume")

    async def prepared(self) -> None:
        """Returns once the leaders have prepared all requests so far, which then hold on to their adapters."""
        for stream in list(self._streams.values()):
            await stream.prepared.wait()

    async def command(self, name: str, /, **arguments: Any) -> list[Reply]:
        """Have every rank do something between two steps."""
        if self._loop is None:
            raise HttpError(503, str(self.refusal))
        replies: list[Reply] = []
        done = self._loop.create_future()
        self._replies[self.broadcast(name, arguments)] = replies, done
        await done
        if failure := next((reply.failure for reply in replies if reply.failure), None):
            raise HttpError(status_for(failure), failure.message)
        return replies

    def broadcast(self, name: str, arguments: dict[str, Any]) -> int:
        """Send a command without waiting for the replies. Returns its id."""
        command = Command(next(self._ids), name, arguments)
        for peer in self._peers.values():
            if not peer.commands_are_relayed:
                peer.send(command)
        return command.id

    def drain(self, seconds: float) -> None:
        """Take no more requests, and abort the open ones after `seconds`, or now if they cannot go on."""
        self.refusal = self.refusal or "The server is shutting down; send the request elsewhere."
        stuck = self.paused or not self.state.ready
        asyncio.get_running_loop().call_later(0 if stuck else seconds, self._abort_all)

    def close(self, cause: str) -> None:
        """The ranks have gone, so fail everything that waits for them."""
        self._call_soon(self._fail_all, cause)

    def receive(self, rank: int, message: FromRank) -> None:
        if isinstance(message, WakeUp):
            return self._peers[message.rank].send(message)
        if isinstance(message, Outputs):
            if message.load is not None:
                self.loads[rank] = message.load
            if not message.deltas:  # waking the event loop's thread would take a core from the kernels
                return
        self._call_soon(self._handle, rank, message)

    def _call_soon(self, function: Callable[..., None], *arguments: object) -> None:
        if (loop := self._loop) is not None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(function, *arguments)

    def _check(self, generation: GenerationRequest) -> None:
        n = generation.samples_per_prompt
        num_samples = len(generation.prompts) * n
        if n > MAX_SAMPLES_PER_PROMPT or (n > 1 and not generation.generates):
            most = MAX_SAMPLES_PER_PROMPT if generation.generates else "1 when no token is generated"
            raise HttpError(400, f"n must be at most {most}, not {n}.")
        self.check_size(num_samples)
        if self.refusal:
            raise HttpError(503, self.refusal)
        if self.state.asleep:
            raise HttpError(503, "The server is asleep; POST /wake_up first.")
        if not self.state.ready and not (self.paused and self.state.update_is_open):
            raise HttpError(503, "The server has dropped its weights; POST /update_weights_from_disk first.")
        if self._num_queued + num_samples > self._max_queue:
            raise HttpError(429, f"The queue of {self._max_queue:,} samples is full; try again, or raise --max-queue.")

    def _share_out(self, generation: GenerationRequest) -> dict[int, list[int]]:
        """The indexes of each leader's prompts. Each prompt goes to the replica with the fewest samples."""
        heap = sorted((count, leader) for leader, count in self._in_flight.items())
        shares: dict[int, list[int]] = {}
        for index in range(len(generation.prompts)):
            count, leader = heap[0]
            shares.setdefault(leader, []).append(index)
            heapq.heapreplace(heap, (count + generation.samples_per_prompt, leader))
        return shares

    def _handle(self, rank: int, message: Outputs | Prepared | Reply) -> None:
        if self._loop is None:
            return
        if isinstance(message, Outputs):
            for job_id, delta, stats in message.deltas:
                self.totals.count(delta, stats)
                stream = self._streams[job_id]
                stream.add(delta, stats)
                if delta.finish is not None:
                    self._count_finished(stream, rank, 1)
        elif isinstance(message, Prepared):
            stream = self._streams[message.id]
            stream.job_prepared(message.failure)
            if message.failure is not None:
                self._count_finished(stream, rank, stream.unfinished[rank])
        elif message.id in self._replies:
            replies, done = self._replies[message.id]
            replies.append(message)
            if rank == 0:
                self.state = message.state
            if len(replies) == len(self._peers):
                del self._replies[message.id]
                if not done.done():  # its route may have been cancelled
                    done.set_result(None)

    def _count_finished(self, stream: OutputStream, leader: int, num_samples: int) -> None:
        self._in_flight[leader] -= num_samples
        stream.unfinished[leader] -= num_samples
        if not any(stream.unfinished.values()):
            stream.finish()
            self._release(stream)

    def _release(self, stream: OutputStream) -> None:
        """A request keeps its place in the queue until both the ranks and its reader are done with it."""
        if stream.finished.is_set() and not stream.has_reader:
            del self._streams[stream.id]
            self._num_queued -= stream.num_samples

    def _abort(self, stream: OutputStream) -> None:
        for leader, num_unfinished in stream.unfinished.items():
            if num_unfinished:
                self._peers[leader].send(Abort(stream.id))

    def _abort_all(self) -> None:
        for stream in self._streams.values():
            self._abort(stream)

    def _fail_all(self, cause: str) -> None:
        self.refusal = cause
        self._loop = None
        for stream in self._streams.values():
            stream.unfinished.clear()
            stream.fail(503, cause)
            stream.finish()
        for _, done in self._replies.values():
            if not done.done():
                done.set_exception(HttpError(503, cause))
