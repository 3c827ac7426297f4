"""Makes one transaction of the buckets that a trainer broadcasts. SGLang's API need not say where an update ends."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

from megaroll.engines.weights.sources import is_optional
from megaroll.models.architecture import Architecture
from megaroll.server.dispatcher import Dispatcher
from megaroll.web.bodies import HttpError

logger = logging.getLogger(__name__)


class WeightUpdates:
    """An update that `begin` opened ends at `end`. Any other starts with its first bucket, and ends with the pause
    that it began in, or else with its last tensor.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        architecture: Architecture,
        seconds: float,
        in_place: bool,
        on_commit: Callable[[], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._architecture = architecture
        self._seconds = seconds
        self._in_place = in_place
        self._on_commit = on_commit
        self._lock = asyncio.Lock()
        self._was_begun = False  # by `begin`
        self._label: str | None = None
        self._names: set[str] = set()  # of the latest update's tensors
        self._ended_by_itself = False  # with what looked like its last tensor
        self._first_names: set[str] = set()  # of an uncommitted update that no pause or version tells from the next
        self._failure: str | None = None  # why the last update was dropped, until a call that would commit it is told
        self._expiry: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._dispatcher.state.update_is_open

    async def join_group(self, **group: Any) -> None:
        async with self._step():
            await self._call("join_group", **group, timeout_seconds=self._seconds)
            self._first_names = set()

    async def leave_group(self, name: str) -> None:
        async with self._step():
            await self._call("leave_group", name=name)

    async def begin(self) -> None:
        async with self._step():
            await self._begin()
            self._was_begun = True

    async def receive(self, label: str | None, **bucket: Any) -> None:
        names = {name for name in bucket["names"] if isinstance(name, str)}
        async with self._step():
            is_unmarked = not (label or self._dispatcher.paused)
            if not self.is_open and self._is_late(label, names):
                await self._call("skip_bucket", **bucket)
                self._names |= names
                logger.warning("%.100s came after its update had ended; pause for an update to use it.", min(names))
                return
            # The rest of a dropped update must not open one, which the next update's first buckets would complete.
            if not self.is_open and is_unmarked and self._first_names and self._first_names.isdisjoint(names):
                await self._call("skip_bucket", **bucket)
                raise HttpError(
                    400, "This bucket's update was dropped; start again from its first, or give a weight_version."
                )
            # Another version's buckets are the rest of nothing: its trainer gave up, and they must not be mixed in.
            if not self.is_open or (label and self._label and label != self._label):
                await self._begin()
            self._label = label or self._label
            if is_unmarked and not self._names:
                self._first_names = names
            self._names |= names
            await self._call("receive_bucket", **bucket)
            if self._dispatcher.state.update_is_complete and not (self._was_begun or self._dispatcher.paused):
                await self._commit()
                self._ended_by_itself = True

    async def set_version(self, label: str) -> None:
        """Of the open update, or else of the weights that are being served."""
        async with self._step():
            if self.is_open:
                self._label = label
                return
            self._raise_if_dropped()
            await self._dispatcher.command("set_version", label=label)
            self._on_commit()

    async def end(self) -> None:
        async with self._step():
            self._raise_if_dropped()
            if not self.is_open:
                raise HttpError(400, "No weight update is open; POST /begin_weight_update first.")
            await self._commit()

    async def end_with_pause(self) -> None:
        if not self._dispatcher.paused:
            return
        async with self._step():
            self._raise_if_dropped()
            if self.is_open and not self._was_begun:
                await self._commit()

    async def discard(self, even_if_begun: bool) -> None:
        """Before a new round of updating."""
        async with self._step():
            if self.is_open and (even_if_begun or not self._was_begun):
                await self._call("abort")
        self._failure = None

    def _is_late(self, label: str | None, names: set[str]) -> bool:
        """Whether a bucket has only what the last update could do without, such as MTP layers or a tied head."""
        if not (names and self._ended_by_itself) or self._dispatcher.paused or label not in (None, self._label):
            return False
        return self._names.isdisjoint(names) and all(is_optional(name, self._architecture) for name in names)

    @contextlib.asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._expiry is not None:
                self._expiry.cancel()
            try:
                yield
            finally:
                self._expiry = asyncio.create_task(self._expire()) if self.is_open else None

    async def _expire(self) -> None:
        """A trainer that dies between two buckets closes no connection that anyone reads."""
        await asyncio.sleep(self._seconds)
        async with self._lock:
            if self.is_open:
                with contextlib.suppress(HttpError):  # the server is shutting down
                    await self._call("abort")
                    await self._dropped(f"no bucket came for {self._seconds:g} s (--transfer-seconds)")

    async def _begin(self) -> None:
        await self._call("begin", in_place=self._in_place)
        self._was_begun = self._ended_by_itself = False
        self._label = self._failure = None
        self._names = set()
        self._first_names = set()

    async def _commit(self) -> None:
        try:
            await self._command("commit_update", label=self._label)
        finally:
            self._failure = None  # the caller is told now
        self._first_names = set()
        self._on_commit()

    async def _call(self, method: str, **arguments: Any) -> None:
        await self._command("transfer", method=method, arguments=arguments)

    async def _command(self, name: str, **arguments: Any) -> None:
        was_open = self.is_open
        try:
            await self._dispatcher.command(name, **arguments)
        except HttpError as error:
            if was_open and not self.is_open:
                await self._dropped(str(error))
            raise

    async def _dropped(self, cause: str) -> None:
        logger.warning("A weight update was dropped: %s", cause)
        self._failure = cause
        if self._in_place and not self._dispatcher.state.ready:  # they would wait for weights that may never come
            await self._dispatcher.abort()

    def _raise_if_dropped(self) -> None:
        if (cause := self._failure) is not None:
            self._failure = None
            raise HttpError(400, f"The weight update was dropped, so send it again: {cause}")
