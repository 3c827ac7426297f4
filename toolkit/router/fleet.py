"""The workers: adding and removing them, checking their health and what they serve, and polling their load."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Collection, Coroutine, Iterable
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from megaroll.base.errors import InvalidInputError
from megaroll.router import inventory
from megaroll.router.control import Control
from megaroll.router.inventory import Inventory
from megaroll.router.journal import WEIGHTS, Call
from megaroll.router.options import RouterOptions
from megaroll.router.policy import Policy
from megaroll.router.worker import LOST, Reply, State, Worker, cause_of, worker_url
from megaroll.web.bodies import HttpError

_MAX_WORKERS = 1024
ROUTER_HEADER = "x-megaroll-router"
_SETTLING_SECONDS = 5.0
_DOWN_SECONDS = 600.0  # for which a worker that is down, and so may be draining, keeps its requests
_RESURVEY_SECONDS = 2.0
# A worker that has just gone stale is probably finishing the same update, so it is checked often for a while.
_EAGER_SECONDS = 30.0
_EAGER_INTERVAL = 0.05
_EXPIRIES_AT_ONCE = 500
_LOAD_SERIES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


def check_count(urls: Collection[str]) -> None:
    if len(urls) > _MAX_WORKERS:
        raise InvalidInputError(f"A router takes at most {_MAX_WORKERS:,} workers; share them among several.")


class _Unfit(Exception):
    """A check's verdict. The message is the reason."""

    def __init__(self, state: State, reason: str) -> None:
        super().__init__(reason)
        self.state = state


class Fleet:
    def __init__(self, options: RouterOptions, session: aiohttp.ClientSession) -> None:
        self._options = options
        self._session = session
        self.identity = secrets.token_hex(8)  # in our /health, so that we never become our own worker
        self.policy = Policy(options)
        self._by_url: dict[str, Worker] = {}
        self.workers = self._by_url.values()
        self.control = Control(self.workers, self.policy.tree)
        self._watches: dict[Worker, asyncio.Task[None]] = {}  # also of removed workers with open requests
        self._started = asyncio.Event()
        self._sweeper = asyncio.create_task(self._sweep())

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state == "ready"]

    async def add(self, urls: Iterable[str]) -> None:
        """Waits a moment for the first checks, so that a healthy worker is ready on return."""
        urls = [worker_url(url) for url in urls]
        check_count({*urls, *self._by_url})
        for url in urls:
            if url not in self._by_url:
                worker = self._by_url[url] = Worker(url=url, session=self._session)
                self._watches[worker] = asyncio.create_task(self._watch(worker))
        added = [self._by_url[url] for url in urls]
        if not self._started.is_set():  # the first workers are judged together, so that the quickest does not decide
            await _wait_a_moment([worker.checked for worker in added])
            self.control.consensus.update()
            self._started.set()
            added = [worker for worker in added if worker.checked.is_set()]
        await _wait_a_moment([worker.settled for worker in added])

    def remove(self, url: str) -> None:
        """Its open requests run to their end."""
        if (worker := self._by_url.pop(url := worker_url(url), None)) is None:
            raise HttpError(404, f"{url} is not a worker of this router; see GET /workers.")
        self._watches[worker].cancel()
        self._watches[worker] = asyncio.create_task(self._see_off(worker))
        self.control.consensus.update()

    def close(self) -> None:
        """Open requests end as if their workers were lost."""
        self._sweeper.cancel()
        self._by_url.clear()
        for worker, watch in self._watches.items():
            watch.cancel()
            worker.abandon()

    async def _sweep(self) -> None:
        while True:
            is_done = self.policy.tree.expire(time.monotonic(), _EXPIRIES_AT_ONCE) < _EXPIRIES_AT_ONCE
            await asyncio.sleep(self._options.health_interval if is_done else 0.001)

    async def _watch(self, worker: Worker) -> None:
        # The other jobs run beside the checks, so that a slow one does not delay noticing a dead worker.
        jobs: dict[str, asyncio.Task[None]] = {}

        def start(name: str, job: Coroutine[Any, Any, None]) -> None:
            if name in jobs and not jobs[name].done():
                job.close()
            else:
                jobs[name] = asyncio.create_task(job)

        try:
            async for is_fit in self._checks(worker):
                if is_fit and (reason := self.control.consensus.why_foreign(worker)):
                    worker.become("foreign", reason)
                elif is_fit:
                    if worker.can_tokenize is None and self._options.asks_workers_for_tokens:
                        await _try_tokenize(worker)
                    is_due = worker.state == "stale" and time.monotonic() > worker.replay_time
                    if is_due or worker.state in ("down", "foreign"):
                        start("replay", self._replay(worker))
                    if self._options.load_source == "metrics":
                        start("poll", self._poll(worker))
        finally:
            for job in jobs.values():
                job.cancel()

    async def _see_off(self, worker: Worker) -> None:
        """Go on checking a removed worker, which could otherwise freeze with its last requests."""
        if worker.has_open_calls:
            async for _ in self._checks(worker):
                if not worker.has_open_calls:
                    break
        del self._watches[worker]

    async def _checks(self, worker: Worker) -> AsyncIterator[bool]:
        """Yields the result of each check, and ends the calls of a worker that stays down."""
        up_time = time.monotonic()
        eager_until = 0.0
        while True:
            is_fit = await self._check(worker)
            if worker.state != "down":
                up_time = time.monotonic()
            elif (down_seconds := time.monotonic() - up_time) > min(self._options.health_timeout, _DOWN_SECONDS):
                worker.abandon(keep_requests=down_seconds <= _DOWN_SECONDS)
            worker.checked.set()
            await self._started.wait()
            yield is_fit
            interval = self._options.health_interval
            if worker.state in ("stale", "catching-up") and time.monotonic() < eager_until:
                interval = min(interval, _EAGER_INTERVAL)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await worker.went_stale.wait()
                worker.went_stale.clear()
                eager_until = time.monotonic() + _EAGER_SECONDS

    async def _replay(self, worker: Worker) -> None:
        worker.become("catching-up")
        await self.control.catch_up(worker)

    async def _check(self, worker: Worker) -> bool:
        """Check the worker's health, and update its inventory. Returns whether it may go on to serve requests."""
        epoch = None if worker.state == "catching-up" else self.control.epoch
        try:
            found = await self._survey(worker)
        except _Unfit as unfit:
            worker.become(unfit.state, str(unfit))
            return False
        except LOST as error:
            if isinstance(error, TimeoutError):
                worker.abandon()  # not after a refused connection: a draining worker still finishes its requests
            worker.become("down", cause_of(error))
            return False
        surveys = {worker: found}
        if epoch is not None and _has_new_weights(worker, found):
            surveys |= await self._survey_others(worker)
        if epoch is None or epoch != self.control.epoch:  # a control call may have outdated the answers
            return worker.state == "ready"
        if updated := {each: new for each, new in surveys.items() if new and _has_new_weights(each, new)}:
            for each, new in updated.items():
                each.inventory = new
                each.forget_prefixes()
            self.control.consensus.update()
        if found is not None and found != worker.inventory:
            if found.instance != worker.inventory.instance and worker.state != "down":
                worker.become("down", "it has restarted")
            worker.inventory = found
            if self._started.is_set():
                self.control.consensus.update()
        return True

    async def _survey_others(self, updated: Worker) -> dict[Worker, Inventory | None]:
        """A trainer updates all workers at once, and then starts a rollout. If the others counted as stale until their
        own next checks, this worker would get the whole of it.
        """

        async def survey(worker: Worker) -> Inventory | None:
            with contextlib.suppress(_Unfit, *LOST):
                return await asyncio.wait_for(self._survey(worker), _RESURVEY_SECONDS)
            return None

        others = [worker for worker in self.ready() if worker is not updated]
        return dict(zip(others, await asyncio.gather(*map(survey, others)), strict=True))

    async def _survey(self, worker: Worker) -> Inventory | None:
        """What the worker serves, or None if it is too busy to say."""

        async def get(path: str) -> Reply:
            reply = await worker.ask(Call("GET", path), self._options.health_timeout)
            if reply.status == 401:
                raise _Unfit("foreign", "it refuses the router's API key; give it the key of --worker-api-key")
            return reply

        health = await get("/health")
        has_health = health.status not in (404, 405)  # OpenAI's API has no such route
        if health.headers.get(ROUTER_HEADER) == self.identity:
            raise _Unfit("down", "it is this router itself")
        if has_health:
            _require_success("/health", health)
        listing = await get("/v1/models")
        if not has_health:
            _require_success("/v1/models", listing)
        replies = [listing]
        # Another router would pass the question to a different server each time.
        if inventory.is_megaroll(listing.fields()) and ROUTER_HEADER not in health.headers:
            replies.append(await get("/server_info"))
        if any(reply.status == 429 or reply.status >= 500 for reply in replies):
            return None
        return inventory.read(*(reply.fields() for reply in replies))

    async def _poll(self, worker: Worker) -> None:
        """Read the load from other clients off the worker's metrics. The router counts its own requests itself."""
        others = 0
        ours = worker.num_sequences
        with contextlib.suppress(*LOST, ValueError, OverflowError):
            page = (await worker.ask(Call("GET", "/metrics"), self._options.health_timeout)).body.decode()
            lines = "\n".join(line for line in page.splitlines() if line.startswith(_LOAD_SERIES))
            samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
            reported = sum(int(sample.value) for sample in samples if sample.name in _LOAD_SERIES)
            others = reported - max(ours, worker.num_sequences)
        worker.num_other_sequences = max(0, others)


def _has_new_weights(worker: Worker, found: Inventory | None) -> bool:
    """Whether it was updated by a call that did not come through us."""
    known = worker.inventory.versions.get(WEIGHTS)
    if found is None or known is None or found.instance != worker.inventory.instance:
        return False
    return found.versions.get(WEIGHTS) != known


def _require_success(path: str, reply: Reply) -> None:
    if reply.status >= 300 and reply.status != 429:
        raise _Unfit("down", f"GET {path} gave {reply}")


async def _wait_a_moment(events: list[asyncio.Event]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SETTLING_SECONDS):
            for event in events:
                await event.wait()


async def _try_tokenize(worker: Worker) -> None:
    """Probe /tokenize with a request of our own, since a client's request could fail for reasons of its own."""
    with contextlib.suppress(*LOST):
        reply = await worker.ask(Call("POST", "/tokenize", body=b'{"prompt": "1"}'), 1.0)
        if reply.status not in (429, 503):
            worker.can_tokenize = reply.succeeded and bool(reply.fields().get("tokens"))
