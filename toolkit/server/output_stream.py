"""The outputs of one client's request, as its route reads them."""

import asyncio
from collections.abc import AsyncIterator

from megaroll.base.errors import Failure, FailureKind
from megaroll.engines.frontend.outputs import Delta
from megaroll.server.messages import FinishStats, GenerationRequest
from megaroll.web.bodies import HttpError

# The client can mend none of these by changing its request.
_SERVER_FAULTS = {
    FailureKind.INTERNAL,
    FailureKind.NOT_FINITE,
    FailureKind.TOKENIZER,
    FailureKind.CODEC,
    FailureKind.ADAPTER_LOAD,
}


class OutputStream:
    """Deltas that have not been read are merged, so a slow reader costs only its result's memory and delays nobody."""

    def __init__(self, id: int, generation: GenerationRequest, unfinished: dict[int, int]) -> None:
        self.id = id
        self.generation = generation
        self.unfinished = unfinished  # how many samples each leader has yet to finish
        self.num_samples = sum(unfinished.values())
        self.prepared = asyncio.Event()
        self.finished = asyncio.Event()
        self.has_reader = True
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.weight_versions: dict[int, str] = {}  # of the finished samples, by index
        self._num_unprepared = len(unfinished)
        self._refused = False
        self._unread: dict[int, Delta] = {}
        self._changed = asyncio.Event()
        self._error: HttpError | None = None

    async def accepted(self) -> None:
        """Returns once every prompt has passed its checks, and raises if one has not."""
        await self.prepared.wait()
        if self._refused:
            self.raise_if_failed()

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields whenever there are any, until all samples have finished."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            finished = self.finished.is_set()
            deltas = list(self._unread.values())
            self._unread = {}
            if deltas:
                yield deltas
            self.raise_if_failed()
            if finished:
                return

    async def results(self) -> list[Delta]:
        """For a request that is not streamed: each sample as a single delta, in order."""
        return sorted([delta async for deltas in self.deltas() for delta in deltas], key=lambda delta: delta.index)

    def job_prepared(self, failure: Failure | None) -> None:
        self._num_unprepared -= 1
        if failure is not None:
            self._refused = True
            self.fail(status_for(failure), failure.message)
        if not self._num_unprepared:
            self.prepared.set()

    def add(self, delta: Delta, stats: FinishStats | None) -> None:
        if (prompt := delta.prompt) is not None and prompt.sample_index == 0:
            self.prompt_tokens += len(prompt.tokens)
            self.cached_tokens += prompt.num_cached_tokens
        if (finish := delta.finish) is not None:
            assert stats is not None
            self.generated_tokens += finish.num_tokens
            self.weight_versions[delta.index] = stats.weight_version
            if finish.failure is not None:
                return self.fail(status_for(finish.failure), finish.failure.message)
        if (unread := self._unread.setdefault(delta.index, delta)) is not delta:
            unread.merge(delta)
        self._changed.set()

    def finish(self) -> None:
        self.prepared.set()
        self.finished.set()
        self._changed.set()

    def fail(self, status: int, message: str) -> None:
        self._error = self._error or HttpError(status, message)
        self._changed.set()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            # A copy, because the stored error would keep the frames of its traceback alive.
            raise HttpError(self._error.status, str(self._error))


def status_for(failure: Failure) -> int:
    return 500 if failure.kind in _SERVER_FAULTS else 400
