"""An application whose routes are guarded, and whose errors all have OpenAI's shape."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megaroll.base.errors import MegarollError
from megaroll.web import CONTROL_ROUTES, TRANSFER_ROUTES
from megaroll.web.bodies import HttpError, error_response, status_of

_OPENAI_PATHS = ("/completions", "/models", "/audio/speech")  # as asked for without /v1


def new_app(
    *,
    api_key: str | None,
    max_body_bytes: int,
    enable_control: bool,
    control_routes: Collection[str] = CONTROL_ROUTES + TRANSFER_ROUTES,
    lifespan: Any = None,
) -> FastAPI:
    """A control route is a path, or a method and the first part of a path, such as `POST /workers`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
    app.add_middleware(_Guard, api_key, max_body_bytes, enable_control, control_routes)
    for kind in (MegarollError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def wait_for_disconnect(receive: Receive) -> None:
    """Call it once the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, MegarollError):
        is_control = request.scope["path"] in CONTROL_ROUTES + TRANSFER_ROUTES
        return error_response(status_of(error), str(error), **{"success": False} if is_control else {})
    if isinstance(error, HTTPException):
        path = request.scope["path"]
        hint = "; end the client's base URL with /v1" if path in _OPENAI_PATHS else ""
        return error_response(error.status_code, f"{error.detail}: {request.method} {path!r:.200}{hint}.")
    if isinstance(error, ClientDisconnect):
        return error_response(400, "The body was cut short; send it again.")
    return error_response(500, f"The server failed with {type(error).__name__}; its log has the details.")


@dataclass
class _Guard:
    """Refuses what it can from the headers alone, before any of the body is read."""

    app: ASGIApp
    api_key: str | None
    max_body_bytes: int
    enable_control: bool
    control_routes: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self._check(scope["method"], scope["path"], Headers(scope=scope))
        except HttpError as error:
            return await error_response(error.status, str(error))(scope, receive, send)
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        await self.app(scope, counted, send)

    def _check(self, method: str, path: str, headers: Headers) -> None:
        if self.api_key is not None and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.strip().encode())
            if scheme.lower() != "bearer" or not matches:
                raise HttpError(401, "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")
        bare = path.rstrip("\n")  # older Starlettes match a route despite a final newline
        if bare in self.control_routes or f"{method} /{bare[1:].partition('/')[0]}" in self.control_routes:
            if not self.enable_control:
                raise HttpError(403, f"{path} is a control route, and those are off; start with --enable-control.")
            # Any page that the operator visits can reach loopback. Its GET of an image has no Origin.
            if "origin" in headers or "sec-fetch-site" in headers:
                raise HttpError(403, "Control routes refuse web pages; leave out Origin and Sec-Fetch-Site.")
        if (length := headers.get("content-length", "")).isdecimal():
            self._check_size(float(length))

    def _check_size(self, size: float) -> None:
        if size > self.max_body_bytes:
            raise HttpError(
                413, f"The body is over {self.max_body_bytes:,} bytes; shrink it, or raise --max-body-bytes."
            )
