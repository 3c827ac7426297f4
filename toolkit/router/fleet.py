"""The workers: adding and removing them, checking their health, and polling their load."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Collection, Coroutine, Iterable
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from megaroll.base.errors import InvalidInputError
from megaroll.router.control import Control
from megaroll.router.journal import Call
from megaroll.router.options import RouterOptions
from megaroll.router.policy import Policy
from megaroll.router.worker import LOST, Worker, cause_of, worker_url
from megaroll.web.bodies import HttpError

_MAX_WORKERS = 1024
ROUTER_HEADER = "x-megaroll-router"
_SETTLING_SECONDS = 5.0
_EXPIRIES_AT_ONCE = 500
_LOAD_SERIES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


def check_count(urls: Collection[str]) -> None:
    if len(urls) > _MAX_WORKERS:
        raise InvalidInputError(f"A router takes at most {_MAX_WORKERS:,} workers; share them among several.")


class Fleet:
    def __init__(self, options: RouterOptions, session: aiohttp.ClientSession) -> None:
        self._options = options
        self._session = session
        self.identity = secrets.token_hex(8)  # in our /health, so that we never become our own worker
        self.policy = Policy(options)
        self._by_url: dict[str, Worker] = {}
        self.workers = self._by_url.values()
        self.control = Control(self.workers, self.policy.tree)
        self._watches: dict[Worker, asyncio.Task[None]] = {}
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
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLING_SECONDS):
                for worker in [self._by_url[url] for url in urls]:
                    await worker.settled.wait()

    def remove(self, url: str) -> None:
        """Its open requests run to their end."""
        if (worker := self._by_url.pop(url := worker_url(url), None)) is None:
            raise HttpError(404, f"{url} is not a worker of this router; see GET /workers.")
        self._watches.pop(worker).cancel()

    def close(self) -> None:
        """Open requests end as if their workers were lost."""
        self._sweeper.cancel()
        for worker in list(self.workers):
            self.remove(worker.url)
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
            while True:
                if fault := await self._check(worker):
                    worker.become("down", fault)
                else:
                    if worker.can_tokenize is None and self._options.asks_workers_for_tokens:
                        await _try_tokenize(worker)
                    if worker.state == "down" or (worker.state == "stale" and time.monotonic() > worker.replay_time):
                        start("replay", self._replay(worker))
                    if self._options.load_source == "metrics":
                        start("poll", self._poll(worker))
                await asyncio.sleep(self._options.health_interval)
        finally:
            for job in jobs.values():
                job.cancel()

    async def _replay(self, worker: Worker) -> None:
        worker.become("catching-up")
        await self.control.catch_up(worker)

    async def _check(self, worker: Worker) -> str | None:
        """What is wrong with the worker, if anything."""
        try:
            for path in ("/health", "/v1/models"):  # OpenAI's API has no health route
                reply = await worker.ask(Call("GET", path), self._options.health_timeout)
                if reply.status not in (404, 405):
                    break
        except LOST as error:
            if isinstance(error, TimeoutError):
                worker.abandon()  # not after a refused connection: a draining worker still finishes its requests
            return cause_of(error)
        if reply.headers.get(ROUTER_HEADER) == self.identity:
            return "it is this router itself"
        return None if reply.status < 300 or reply.status == 429 else f"GET {path} gave {reply}"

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


async def _try_tokenize(worker: Worker) -> None:
    """Probe /tokenize with a request of our own, since a client's request could fail for reasons of its own."""
    with contextlib.suppress(*LOST):
        reply = await worker.ask(Call("POST", "/tokenize", body=b'{"prompt": "1"}'), 1.0)
        if reply.status not in (429, 503):
            worker.can_tokenize = reply.succeeded and bool(reply.fields().get("tokens"))
