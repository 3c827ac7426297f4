"""Passing a worker's response to the client. Headers and partial events are held back, to allow a retry or an error."""

import re
from collections.abc import AsyncIterator

import aiohttp
from fastapi import Response
from starlette.types import Send

from megaroll.web.bodies import error_body, to_json

WORKER_HEADER = b"x-megaroll-worker"
_DROPPED_HEADERS = frozenset(
    b"connection keep-alive transfer-encoding content-length content-encoding date server trailer upgrade".split()
)
_WHOLE_EVENTS = re.compile(rb".*(\n\r?\n|\r\r)", re.DOTALL)
_UNAVAILABLE = re.compile(rb'data: ?\{"error": ?\{[^\n]*"code": ?503\b')  # as from a worker that has lost a rank
_FAILED = re.compile(rb'data: ?\{"error": ?\{[^\n]*"code": ?500\b')

Headers = list[tuple[bytes, bytes]]


class Answer:
    """The client's side of one request."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._has_events = False
        self.status: int | None = None  # once the headers are out

    async def whole(self, response: Response) -> None:
        await self._start(response.status_code, response.raw_headers)
        await self._write(bytes(response.body), is_last=True)

    async def stream(self, upstream: aiohttp.ClientResponse, url: str) -> Response | None:
        """Headers are sent only with the first chunk of the body, so the request can be retried until then.

        A stream that starts with an internal error is not sent, but returned.
        """
        self._has_events = upstream.content_type == "text/event-stream"
        async for piece in _events(upstream) if self._has_events else upstream.content.iter_any():
            if self.status is None:
                if _UNAVAILABLE.match(piece):
                    raise aiohttp.ClientPayloadError("its first event was an error of status 503")
                if _FAILED.match(piece):
                    return _whole(piece, upstream, url)
                await self._start(upstream.status, _headers(upstream, url))
            await self._write(piece)
        if self.status is None:
            await self._start(upstream.status, _headers(upstream, url))
        await self._write(b"", is_last=True)
        return None

    async def break_off(self, message: str) -> None:
        """End an event stream with an error event. Any other body is left unfinished, which HTTP clients raise on."""
        if self._has_events:
            await self._write(b"data: " + to_json(error_body(502, message)) + b"\n\n", is_last=True)

    async def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, body: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def is_streamed(upstream: aiohttp.ClientResponse) -> bool:
    return upstream.status == 200 and upstream.content_type != "application/json"


async def read_whole(upstream: aiohttp.ClientResponse, url: str) -> Response:
    return _whole(await upstream.read(), upstream, url)


def _whole(body: bytes, upstream: aiohttp.ClientResponse, url: str) -> Response:
    response = Response(body, upstream.status)
    response.raw_headers += _headers(upstream, url)
    return response


def _headers(upstream: aiohttp.ClientResponse, url: str) -> Headers:
    kept = [(name.lower(), value) for name, value in upstream.raw_headers if name.lower() not in _DROPPED_HEADERS]
    return [*kept, (WORKER_HEADER, url.encode())]


async def _events(upstream: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yields only complete server-sent events, so that an error event never follows half of another."""
    held = bytearray()
    last = b""
    async for chunk in upstream.content.iter_any():
        searched = max(0, len(held) - 2)
        held += chunk
        if found := _WHOLE_EVENTS.match(held, searched):
            last = bytes(held[: found.end()])
            held = held[found.end() :]
            yield last
    # If a body ends by closing the connection, only a missing [DONE] event shows that the worker died.
    is_framed = "Content-Length" in upstream.headers or "Transfer-Encoding" in upstream.headers
    if not is_framed and not (last + held).rstrip().endswith(b"[DONE]"):
        raise aiohttp.ClientPayloadError("the stream ended before [DONE]")
    if held:
        yield bytes(held)
