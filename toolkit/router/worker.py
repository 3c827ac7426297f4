"""A worker's state, and the calls that the router itself makes to it."""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp
import pydantic_core
from yarl import URL

from megaroll.base.errors import InvalidInputError
from megaroll.router.breaker import Breaker
from megaroll.router.inventory import Inventory
from megaroll.router.journal import Applied, Call
from megaroll.router.policy import Load

logger = logging.getLogger(__name__)

LOST = (aiohttp.ClientError, OSError)  # what a call raises when no whole answer comes; TimeoutError is an OSError
State = Literal["down", "foreign", "catching-up", "stale", "ready"]

_URL = re.compile(r"https?://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d+)?(/[\w.~/-]*)?", re.ASCII | re.IGNORECASE)


def worker_url(text: str) -> str:
    """The canonical form of a worker's URL. OpenAI's base URLs end in /v1, which the routes repeat."""
    with contextlib.suppress(ValueError):
        if len(text) <= 512 and _URL.fullmatch(text := text.strip()):
            url = URL(text)
            (url.host or "").encode("idna")  # which the resolver would raise on
            return str(url).rstrip("/").removesuffix("/v1")
    raise InvalidInputError("A worker's URL must look like http://127.0.0.1:8001, with no user or query; correct it.")


def new_session(api_key: str | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # uvicorn's default is to close an idle connection after 5 seconds; ours must go first.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(sock_connect=10),
        headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def cause_of(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "it refuses connections, as a server does until it has loaded"
    return "it stopped answering" if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"[:200]


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    headers: Mapping[str, str]

    def value(self) -> Any:
        """The body as JSON, or else its beginning as text."""
        try:
            return pydantic_core.from_json(self.body)
        except ValueError:
            return self.body[:1000].decode(errors="replace")

    def fields(self) -> dict[str, Any]:
        return value if isinstance(value := self.value(), dict) else {}

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300 and self.fields().get("success") is not False

    def __str__(self) -> str:
        return f"status {self.status}, {self.body[:300].decode(errors='replace')}"


@dataclass(eq=False, kw_only=True)
class Worker(Load):
    url: str
    session: aiohttp.ClientSession
    state: State = "down"
    reason: str | None = None  # why it is not ready
    applied: Applied = field(default_factory=dict)
    inventory: Inventory = field(default_factory=Inventory)  # as it last reported
    breaker: Breaker = field(default_factory=Breaker)
    replay_time: float = 0.0  # the earliest time of a stale worker's next replay
    can_tokenize: bool | None = None  # None until a health check finds out
    num_requests: int = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # once its first check and replay are over
    checked: asyncio.Event = field(default_factory=asyncio.Event)  # once its first check is over
    went_stale: asyncio.Event = field(default_factory=asyncio.Event)  # until its checks have taken note
    _waits: dict[asyncio.Timeout, bool] = field(default_factory=dict)  # of the open calls; True for the router's own

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.url))

    @property
    def is_failing(self) -> bool:
        return self.state == "ready" and self.breaker.is_open

    @property
    def has_open_calls(self) -> bool:
        return bool(self._waits)

    def count_failure(self, cause: str) -> None:
        if self.breaker.count_failure(cause, time.monotonic()):
            logger.warning("%s is failing: %s", self.url, self.breaker.reason)
            self.forget_prefixes()

    def become(self, state: State, reason: str | None = None) -> None:
        if reason and reason != self.reason:
            logger.warning("%s is %s: %s", self.url, state, reason)
        elif state == "ready" and self.reason:
            logger.info("%s is ready", self.url)
        if state in ("down", "foreign"):
            self.can_tokenize = None
            self.num_other_sequences = 0
        elif self.state in ("down", "foreign"):  # it may be a new process
            self.breaker.close()
            self.applied = dict.fromkeys(self.applied)
            self.forget_prefixes()
        if (self.state, state) == ("ready", "stale"):
            self.went_stale.set()
        if state != "catching-up":
            self.settled.set()
            self.reason = reason
        self.state = state

    def abandon(self, keep_requests: bool = False) -> None:
        """End the open calls with a TimeoutError. A host that has gone silent closes no connection."""
        for wait, is_own in self._waits.items():
            if not wait.expired() and (is_own or not keep_requests):
                wait.reschedule(0)

    @contextlib.asynccontextmanager
    async def open(
        self, call: Call, headers: Mapping[str, str], seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which makes the worker abort the request.

        Only the router's own calls have a limit of `seconds`. Clients' requests have none.
        """
        url = URL(self.url + call.path + (f"?{call.query}" if call.query else ""), encoded=True)
        async with asyncio.timeout(seconds) as wait:
            self._waits[wait] = seconds is not None
            try:
                async with self.session.request(
                    call.method, url, data=call.body or None, headers=headers, allow_redirects=False
                ) as response:
                    yield response
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                self.become("down", cause_of(error))
                raise
            finally:
                del self._waits[wait]

    async def ask(self, call: Call, seconds: float) -> Reply:
        async with self.open(call, {"Content-Type": "application/json"} if call.body else {}, seconds) as response:
            return Reply(response.status, await response.read(), response.headers)

    def describe(self) -> dict[str, Any]:
        load = {"load": self.total, "tokens_in_flight": self.num_tokens, "requests": self.num_requests}
        state, reason = ("failing", self.breaker.reason) if self.is_failing else (self.state, self.reason)
        return {"id": self.id, "url": self.url, "state": state, "reason": reason, **self.inventory.describe(), **load}
