"""Forwarding a request to a worker, with retries on other workers as long as the client has been sent nothing."""

import asyncio
import time
from typing import Any, NamedTuple
from urllib.parse import quote

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from megaroll.router.answers import Answer, is_streamed, read_whole
from megaroll.router.demands import DemandReader
from megaroll.router.fleet import Fleet
from megaroll.router.journal import Call
from megaroll.router.metrics import Metrics
from megaroll.router.options import RouterOptions
from megaroll.router.policy import Demand
from megaroll.router.prompts import Prompt, read_prompt
from megaroll.router.worker import LOST, Reply, Worker, cause_of
from megaroll.web.app import wait_for_disconnect
from megaroll.web.bodies import HttpError, error_response, parse_object, read_body, to_json

_PROMPT_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/chat/completions",
    "/generate",
    "/api",
    "/inference/v1/generate",
)
_OTHER_MODEL_ROUTES = ("/v1/embeddings", "/v1/audio/speech")
_BUSY = (429, 502, 503, 504)
_BROKEN = (401, 500)  # a client's key is never forwarded, so a 401 is not the client's fault
_UNKNOWN = (404, 405)  # the worker's fault only if another worker knows the route and the model
_CLIENT_LEFT = 499  # as in nginx's logs
_PASSED_HEADERS = ("content-type", "accept", "user-agent", "traceparent", "tracestate")


class _Summary(NamedTuple):
    """What routing needs of a request's body."""

    prompt: Prompt | None
    model: str | None
    session_id: bytes | None


async def call_of(request: Request) -> Call:
    query = quote(request.scope["query_string"], safe="%&=+,:/")
    return Call(request.method, request.scope["path"], query, await request.body())


class Relay:
    """An ASGI application for the routes that one worker answers."""

    def __init__(self, options: RouterOptions, fleet: Fleet, metrics: Metrics, tokenizer: Any) -> None:
        self._options = options
        self._fleet = fleet
        self._metrics = metrics
        self._reader = DemandReader(options, fleet, tokenizer)
        self._num_open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._num_open >= self._options.max_requests:
            self._metrics.requests.labels(scope["path"], 429).inc()
            raise HttpError(429, f"{self._num_open:,} requests are open; try again, or raise --max-requests.")
        self._num_open += 1
        try:
            await self._serve(Request(scope, receive), Answer(send))
        finally:
            self._num_open -= 1

    async def _serve(self, request: Request, answer: Answer) -> None:
        call = await call_of(request)
        forwarding = asyncio.create_task(self._forward(call, request, answer))
        leaving = asyncio.create_task(wait_for_disconnect(request.receive))
        try:
            await asyncio.wait((forwarding, leaving), return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()
        finally:
            forwarding.cancel()
            leaving.cancel()
            self._metrics.requests.labels(call.path, answer.status or _CLIENT_LEFT).inc()

    async def _forward(self, call: Call, request: Request, answer: Answer) -> None:
        summary = await read_body(call.body, lambda _: _summary_of(call))
        demand = Demand(num_sequences=int(call.path in _OTHER_MODEL_ROUTES))
        if summary.prompt is not None:
            demand, source = await self._reader.read(summary.prompt)
            self._metrics.prompts.labels(source).inc()
        headers = {
            name: value
            for name, value in request.headers.items()
            if (name in _PASSED_HEADERS or name.startswith("x-")) and value.isascii() and value.isprintable()
        }
        worker = await self._try_workers(call, headers, demand, summary.model, answer)
        session_id = summary.session_id or _session_id(request.headers.get("x-session-id"))
        if worker and answer.status == 200 and session_id:
            self._metrics.note_session(session_id, worker.url)

    async def _try_workers(
        self, call: Call, headers: dict[str, str], demand: Demand, model: str | None, answer: Answer
    ) -> Worker | None:
        """Answers the client, and returns the worker that gave the answer."""
        failure = error_response(503, "No worker is ready; see GET /workers, and try again.")
        tried: dict[Worker, str] = {}  # and how each failed
        num_retries_left = self._options.max_retries
        cause = None
        unknowing: dict[Worker, str] = {}
        while num_retries_left >= 0:
            ready = _serving(self._fleet.ready(), model)
            # A broken connection may be no fault of the worker's, so that one is asked again if no other is left.
            workers = [w for w in ready if w not in tried] or [w for w in ready if tried[w] == "lost"]
            if not workers:
                break
            if cause:
                self._metrics.retries.labels(cause).inc()
            worker = self._choose(workers, demand)
            try:
                if (refusal := await self._attempt(worker, call, headers, demand, answer)) is None:
                    if answer.status == 200 and demand.num_sequences:
                        worker.breaker.close()
                        for other, description in unknowing.items():
                            other.count_failure(description)
                    return worker
                failure = refusal
                cause = "busy" if refusal.status_code in _BUSY else "failed"
                description = str(Reply(refusal.status_code, bytes(refusal.body), {}))
                if refusal.status_code in _UNKNOWN:
                    unknowing[worker] = description
                elif demand.num_sequences:
                    worker.count_failure(description)
            except LOST as error:
                worker.count_failure(cause_of(error))
                message = f"The worker {worker.url} was lost ({cause_of(error)}); send the request again."
                if answer.status is not None:
                    await answer.break_off(message)
                    return worker
                failure = error_response(502, message)
                cause = "lost"
            # Finding a worker down costs no retry, so that a request outlives the death of many at once.
            num_retries_left -= worker.state != "down" or worker in tried or not self._options.max_retries
            tried[worker] = cause
        await answer.whole(failure)
        return None

    def _choose(self, workers: list[Worker], demand: Demand) -> Worker:
        if not demand.num_sequences:  # look-ups such as /tokenize must not advance the round robin
            return min(workers, key=lambda worker: (worker.is_failing, worker.total))
        start = time.monotonic()
        if trial := next((worker for worker in workers if worker.breaker.is_due_for_trial(start)), None):
            trial.breaker.start_trial(start)
            workers = [trial]
        # Failing workers are the last resort, so that requests which fail everywhere cannot shut the router down.
        workers = [worker for worker in workers if not worker.is_failing] or workers
        decision = self._fleet.policy.choose(workers, demand, start)
        self._metrics.decision_seconds.observe(time.monotonic() - start)
        self._metrics.decisions.labels(decision.rule).inc()
        self._metrics.blocks.inc(len(demand.keys))
        self._metrics.hit_blocks.inc(decision.num_hit_blocks)
        return decision.worker

    async def _attempt(
        self, worker: Worker, call: Call, headers: dict[str, str], demand: Demand, answer: Answer
    ) -> Response | None:
        """Pass the worker's response on and return None. If another worker may do better, return the response."""
        worker.num_requests += 1
        worker.add(demand)
        try:
            async with worker.open(call, headers) as upstream:
                if is_streamed(upstream):
                    return await answer.stream(upstream, worker.url)
                response = await read_whole(upstream, worker.url)
        finally:
            worker.add(demand, -1)
        if response.status_code in _BUSY + _BROKEN + _UNKNOWN:
            return response
        await answer.whole(response)
        return None


def _serving(workers: list[Worker], model: str | None) -> list[Worker]:
    """If `model` names an adapter, the workers that have it."""
    with_adapter = [worker for worker in workers if model in worker.inventory.adapters]
    return with_adapter or workers


def _summary_of(call: Call) -> _Summary:
    try:
        fields = parse_object(call.body)
    except HttpError:
        fields = {}  # the worker's parser may take what ours does not, and otherwise says why
    model = fields.get("lora_path") or fields.get("model")
    return _Summary(
        read_prompt(fields) if call.path in _PROMPT_ROUTES else None,
        model if isinstance(model, str) else None,
        _session_id(fields.get("session_id")),
    )


def _session_id(value: object) -> bytes | None:
    return None if value in (None, "") else to_json(value)
