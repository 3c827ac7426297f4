"""Orders and commands, from rank 0's event loop to the ranks and back. It knows no dialect."""

import asyncio
import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megaroll.server.messages import Abort, Command, Job, Load, News, Nudge, Obeyed, Order, Prepared, State
from megaroll.server.metrics import Totals
from megaroll.server.ticket import Ticket, status_for
from megaroll.web.bodies import HttpError

MAX_SAMPLES_A_PROMPT = 256
_POLL_SECONDS = 0.05


class Peer(NamedTuple):
    """A rank, which may be our own."""

    send: Callable[[Any], None]
    is_leader: bool
    hears_from_hub: bool  # a leader that must obey a command in the same round as the replicas that share its experts


class Core:
    """Only `receive`, `tell_all` and `close` may be called from other threads."""

    def __init__(self, max_queue: int) -> None:
        self.state, self.totals, self.paused = State(), Totals(), False
        self.loads: dict[int, Load] = {}
        self.refusal: str | None = None  # why no more orders are taken
        self._max_queue, self._num_queued = max_queue, 0
        self._peers: dict[int, Peer] = {}
        self._in_flight: dict[int, int] = {}  # samples, by leader
        self._tickets: dict[int, Ticket] = {}
        self._replies: dict[int, tuple[list[Obeyed], asyncio.Future[None]]] = {}
        self._ids = itertools.count()
        self._loop: asyncio.AbstractEventLoop | None = None

    def connect(self, peers: dict[int, Peer]) -> None:
        self._peers = peers
        self.loads = {rank: Load() for rank, peer in peers.items() if peer.is_leader}
        self._in_flight = dict.fromkeys(self.loads, 0)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    @contextlib.contextmanager
    def submit(self, order: Order) -> Iterator[Ticket]:
        """Leaving the block aborts what is unfinished."""
        self._check(order)
        shares = self._share_out(order)
        counts = {leader: len(indexes) * order.samples_a_prompt for leader, indexes in shares.items()}
        ticket = Ticket(next(self._ids), order, counts)
        self._tickets[ticket.id] = ticket
        self._num_queued += ticket.num_samples
        for leader, indexes in shares.items():
            self._in_flight[leader] += counts[leader]
            share = dataclasses.replace(order, prompts=[order.prompts[index] for index in indexes])
            self._peers[leader].send(Job(ticket.id, share, indexes))
        try:
            yield ticket
        finally:
            ticket.has_reader = False
            self._abort(ticket)
            self._release(ticket)

    async def abort(self, name: str | None = None) -> None:
        """The orders of that name, or all. They answer with their tokens so far."""
        tickets = [ticket for ticket in self._tickets.values() if name in (None, ticket.order.name)]
        for ticket in tickets:
            self._abort(ticket)
        for ticket in tickets:
            await ticket.finished.wait()

    async def pause(self, mode: str) -> None:
        """New orders wait for `resume`. Open ones are aborted, waited for, or kept where they are."""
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
        """Returns once the orders so far have become requests, and so have taken hold of their adapters."""
        for ticket in list(self._tickets.values()):
            await ticket.prepared.wait()

    async def command(self, name: str, /, **arguments: Any) -> list[Obeyed]:
        """Have every rank do something between two steps."""
        if self._loop is None:
            raise HttpError(503, str(self.refusal))
        replies, done = self._replies[self.tell_all(name, arguments)] = [], self._loop.create_future()
        await done
        if failure := next((reply.failure for reply in replies if reply.failure), None):
            raise HttpError(status_for(failure), failure.message)
        return replies

    def tell_all(self, name: str, arguments: dict[str, Any]) -> int:
        command = Command(next(self._ids), name, arguments)
        for peer in self._peers.values():
            if not peer.hears_from_hub:
                peer.send(command)
        return command.id

    def drain(self, seconds: float) -> None:
        """Take no more orders, and abort the open ones after `seconds`, or now if they cannot go on."""
        self.refusal = self.refusal or "The server is shutting down; send the request elsewhere."
        stuck = self.paused or not self.state.ready
        asyncio.get_running_loop().call_later(0 if stuck else seconds, self._abort_all)

    def close(self, cause: str) -> None:
        """The ranks have gone: fail all that waits for them."""
        self._call_soon(self._fail_all, cause)

    def receive(self, rank: int, message: Any) -> None:
        if isinstance(message, Nudge):
            return self._peers[message.hub].send(message)
        if isinstance(message, News):
            self.loads[rank] = message.load
            if not message.deltas:  # the loop's thread sleeps on, and leaves the cores to the kernels
                return
        self._call_soon(self._take, rank, message)

    def _call_soon(self, function: Callable[..., None], *arguments: Any) -> None:
        if (loop := self._loop) is not None:
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(function, *arguments)

    def _check(self, order: Order) -> None:
        count, n = len(order.prompts), order.samples_a_prompt
        if n > MAX_SAMPLES_A_PROMPT or (n > 1 and not order.generates):
            most = MAX_SAMPLES_A_PROMPT if order.generates else "1 when no token is generated"
            raise HttpError(400, f"n must be at most {most}, not {n}.")
        if count * n > self._max_queue:
            raise HttpError(400, f"The request has {count * n:,} samples, but --max-queue is {self._max_queue:,}.")
        if self.refusal:
            raise HttpError(503, self.refusal)
        if self.state.asleep:
            raise HttpError(503, "The server is asleep; POST /wake_up first.")
        if not self.state.ready:
            raise HttpError(503, "The server has dropped its weights; POST /update_weights_from_disk first.")
        if self._num_queued + count * n > self._max_queue:
            raise HttpError(429, f"The queue of {self._max_queue:,} samples is full; try again, or raise --max-queue.")

    def _share_out(self, order: Order) -> dict[int, list[int]]:
        """Each prompt goes to the replica with the fewest samples."""
        heap = sorted((count, leader) for leader, count in self._in_flight.items())
        shares: dict[int, list[int]] = {}
        for index in range(len(order.prompts)):
            count, leader = heap[0]
            shares.setdefault(leader, []).append(index)
            heapq.heapreplace(heap, (count + order.samples_a_prompt, leader))
        return shares

    def _take(self, rank: int, message: Any) -> None:
        if self._loop is None:
            return
        if isinstance(message, News):
            for id, delta in message.deltas:
                self.totals.count(delta)
                (ticket := self._tickets[id]).add(delta)
                if delta.ending is not None:
                    self._ended(ticket, rank, 1)
        elif isinstance(message, Prepared):
            ticket = self._tickets[message.id]
            ticket.share_prepared(message.failure)
            if message.failure is not None:
                self._ended(ticket, rank, ticket.shares[rank])
        elif message.id in self._replies:
            replies, done = self._replies[message.id]
            replies.append(message)
            if rank == 0:
                self.state = message.state
            if len(replies) == len(self._peers) and not self._replies.pop(message.id)[1].done():
                done.set_result(None)

    def _ended(self, ticket: Ticket, leader: int, count: int) -> None:
        self._in_flight[leader] -= count
        ticket.shares[leader] -= count
        if not any(ticket.shares.values()):
            ticket.finish()
            self._release(ticket)

    def _release(self, ticket: Ticket) -> None:
        """An order has its place in the queue until both the ranks and its reader are done with it."""
        if ticket.finished.is_set() and not ticket.has_reader:
            del self._tickets[ticket.id]
            self._num_queued -= ticket.num_samples

    def _abort(self, ticket: Ticket) -> None:
        for leader, unfinished in ticket.shares.items():
            if unfinished:
                self._peers[leader].send(Abort(ticket.id))

    def _abort_all(self) -> None:
        for ticket in self._tickets.values():
            self._abort(ticket)

    def _fail_all(self, cause: str) -> None:
        self.refusal, self._loop = cause, None
        for ticket in self._tickets.values():
            ticket.shares.clear()
            ticket.fail(503, cause)
            ticket.finish()
        for _, done in self._replies.values():
            if not done.done():
                done.set_exception(HttpError(503, cause))
