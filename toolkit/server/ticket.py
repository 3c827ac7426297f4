"""An order on its way, as its route sees it."""

import asyncio
from collections.abc import AsyncIterator

from megaroll.base.errors import Failure, FailureKind
from megaroll.server.messages import Delta, Order
from megaroll.web.bodies import HttpError


def status_for(failure: Failure) -> int:
    return 500 if failure.kind is FailureKind.INTERNAL else 400


class Ticket:
    """News that is not read yet is merged, so a slow reader costs no more than its result, and nobody waits for it."""

    def __init__(self, id: int, order: Order, shares: dict[int, int]) -> None:
        self.id, self.order = id, order
        self.shares = shares  # the unfinished samples, by the leader that has them
        self.num_samples, self._unprepared = sum(shares.values()), len(shares)
        self.prepared, self.finished = asyncio.Event(), asyncio.Event()
        self.has_reader, self._refused = True, False
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._unread: dict[int, Delta] = {}
        self._changed = asyncio.Event()
        self._error: HttpError | None = None

    async def accepted(self) -> None:
        """Returns once every prompt has proved good."""
        await self.prepared.wait()
        if self._refused:
            self._raise_error()

    async def news(self) -> AsyncIterator[list[Delta]]:
        """Whenever there is any, until all samples have ended."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            finished, deltas, self._unread = self.finished.is_set(), list(self._unread.values()), {}
            if deltas:
                yield deltas
            self._raise_error()
            if finished:
                return

    async def results(self) -> list[Delta]:
        """Of an order that is not streamed: each sample whole, in order."""
        return sorted([delta async for deltas in self.news() for delta in deltas], key=lambda delta: delta.index)

    def share_prepared(self, failure: Failure | None) -> None:
        self._unprepared -= 1
        if failure is not None:
            self._refused = True
            self.fail(status_for(failure), failure.message)
        if not self._unprepared:
            self.prepared.set()

    def add(self, delta: Delta) -> None:
        if (opening := delta.opening) is not None and opening.sample_index == 0:
            self.prompt_tokens += len(opening.tokens)
            self.cached_tokens += opening.num_cached_tokens
        if (ending := delta.ending) is not None:
            self.generated_tokens += ending.num_tokens
            if ending.failure is not None:
                return self.fail(status_for(ending.failure), ending.failure.message)
        if (unread := self._unread.setdefault(delta.index, delta)) is not delta:
            unread.absorb(delta)
        self._changed.set()

    def finish(self) -> None:
        self.prepared.set()
        self.finished.set()
        self._changed.set()

    def fail(self, status: int, message: str) -> None:
        self._error = self._error or HttpError(status, message)
        self._changed.set()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise HttpError(self._error.status, str(self._error))  # a kept one would keep its traceback's frames
