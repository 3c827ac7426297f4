"""The router's routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from yarl import URL

from megaroll.base.errors import InvalidInputError
from megaroll.router import inventory
from megaroll.router.fleet import ROUTER_HEADER, Fleet, check_count
from megaroll.router.journal import Call
from megaroll.router.metrics import Metrics
from megaroll.router.options import RouterOptions
from megaroll.router.relay import Relay, call_of
from megaroll.router.worker import LOST, Worker, cause_of, new_session, worker_url
from megaroll.web import CONTROL_ROUTES
from megaroll.web.app import new_app
from megaroll.web.bodies import HttpError, error_response, json_response, parse_object, read_body
from megaroll.web.hosts import AllowedHosts

# A list, not a catch-all: another engine's control routes must not reach one worker, unguarded.
FORWARDED_ROUTES = {
    "/v1/completions": "POST",
    "/v1/chat/completions": "POST",
    "/chat/completions": "POST",
    "/v1/chat/completions/render": "POST",
    "/inference/v1/generate": "POST",
    "/v1/embeddings": "POST",
    "/v1/audio/speech": "POST",
    "/generate": "POST",
    "/api": "PUT",
    "/tokenize": "POST",
    "/detokenize": "POST",
    "/tokenizer_info": "GET",
    "/v1/models": "GET",
    "/server_info": "GET",
    "/get_server_info": "GET",
    "/model_info": "GET",
    "/get_model_info": "GET",
    "/get_weight_version": "GET",
    "/get_world_size": "GET",
    "/health_generate": "GET",
    "/version": "GET",
    "/openapi.json": "GET",
}
STATE_ROUTES = ("/is_paused", "/is_sleeping")
WORKER_ROUTES = ("/add_worker", "/remove_worker")
_WORKER_RESOURCES = ("POST /workers", "DELETE /workers")  # sglang-router's newer API for the same


class Router:
    def __init__(
        self,
        urls: Sequence[str],
        options: RouterOptions,
        *,
        tokenizer: Any,
        worker_api_key: str | None,
        worker_hosts: Sequence[str] = (),
        **guards: Any,
    ) -> None:
        """`guards` are the arguments of `new_app`."""
        self._urls = [worker_url(url) for url in urls]
        check_count(set(self._urls))
        if worker_api_key and not worker_api_key.strip().isprintable():
            raise InvalidInputError("The workers' API key has a control character in it; remove that.")
        self._options = options
        self._hosts = AllowedHosts("--worker-host", worker_hosts)
        self._tokenizer = tokenizer
        self._worker_api_key = worker_api_key
        self.app = new_app(
            control_routes=CONTROL_ROUTES + WORKER_ROUTES + _WORKER_RESOURCES, lifespan=self._running, **guards
        )

    def stop_in(self, seconds: float) -> None:
        """End the requests that are still open by then, each with an error."""
        asyncio.get_running_loop().call_later(seconds, self._fleet.close)

    @contextlib.asynccontextmanager
    async def _running(self, app: FastAPI) -> AsyncIterator[None]:
        async with new_session(self._worker_api_key) as session:
            with contextlib.closing(Fleet(self._options, session)) as self._fleet:
                self._metrics = Metrics(self._fleet)
                self._add_routes(app, Relay(self._options, self._fleet, self._metrics, self._tokenizer))
                await self._fleet.add(self._urls)
                yield

    def _add_routes(self, app: FastAPI, relay: Any) -> None:
        for path, method in FORWARDED_ROUTES.items():
            app.add_route(path, relay, [method])
        for path in CONTROL_ROUTES:
            app.add_route(path, self._fan_out, ["POST", "GET"] if path == "/flush_cache" else ["POST"])
        for path in STATE_ROUTES:
            app.add_route(path, self._fan_out, ["GET"])
        app.add_route("/add_worker", self._add_worker, ["POST"])
        app.add_route("/remove_worker", self._remove_worker, ["POST"])
        app.add_route("/workers", self._list_workers, ["GET"])
        app.add_route("/workers", self._register_worker, ["POST"])
        app.add_route("/workers/{id:path}", self._one_worker, ["GET", "DELETE"])
        app.add_route("/v1/models/{name:path}", self._one_model, ["GET"])
        app.add_route("/health", self._health, ["GET"])
        app.add_route("/metrics", self._scrape, ["GET"])

    async def _fan_out(self, request: Request) -> Response:
        status, body = await self._fleet.control.fan_out(await call_of(request))
        return json_response(body, status)

    async def _add_worker(self, request: Request) -> Response:
        url = worker_url(request.query_params.get("url", ""))
        if self._hosts:  # this route is older than the list
            self._hosts.check(URL(url).host or "")
        await self._fleet.add([url])
        return await self._list_workers(request)

    async def _register_worker(self, request: Request) -> Response:
        fields = await read_body(await request.body(), parse_object)
        url = worker_url(str(fields.pop("url", "")))
        for name, value in fields.items():
            if value not in (None, {}) and (name, value) != ("worker_type", "regular"):
                raise InvalidInputError(f"A worker's {name!r:.60} of {value!r:.60} is not supported; leave it out.")
        self._hosts.check(URL(url).host or "")
        await self._fleet.add([url])
        worker = self._worker(url)
        return json_response({"worker_id": worker.id, "location": f"/workers/{worker.id}", **worker.describe()})

    async def _one_worker(self, request: Request) -> Response:
        worker = self._worker(request.path_params["id"])
        if request.method == "DELETE":
            self._fleet.remove(worker.url)
        return json_response(worker.describe())

    def _worker(self, id_or_url: str) -> Worker:
        for worker in self._fleet.workers:
            if id_or_url in (worker.id, worker.url):
                return worker
        raise HttpError(404, f"There is no worker {id_or_url!r:.200}; see GET /workers.")

    async def _one_model(self, request: Request) -> Response:
        """From a worker's list, so that no client's text becomes part of a worker's URL."""
        name = request.path_params["name"]
        if not (ready := self._fleet.ready()):
            raise HttpError(503, "No worker is ready; see GET /workers, and try again.")
        worker = min(ready, key=lambda each: (name not in each.inventory.adapters, each.total))
        try:
            listing = await worker.ask(Call("GET", "/v1/models"), self._options.health_timeout)
        except LOST as error:
            raise HttpError(502, f"The worker {worker.url} was lost ({cause_of(error)}); ask again.") from None
        if (card := inventory.card_of(listing.fields(), name)) is None:
            raise HttpError(404, f"There is no model {name!r:.200}; use one of GET /v1/models.")
        return json_response(card)

    async def _remove_worker(self, request: Request) -> Response:
        self._fleet.remove(request.query_params.get("url", ""))
        return await self._list_workers(request)

    async def _list_workers(self, request: Request) -> Response:
        return json_response({"workers": [worker.describe() for worker in self._fleet.workers]})

    async def _health(self, request: Request) -> Response:
        response = Response() if self._fleet.ready() else error_response(503, "No worker is ready; see GET /workers.")
        response.headers[ROUTER_HEADER] = self._fleet.identity
        return response

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
