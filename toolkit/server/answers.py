"""A response that submits a request, sends what its route makes of the outputs, and aborts if the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from megaroll.engines.frontend.outputs import Delta
from megaroll.server.dispatcher import Dispatcher
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.web import large_json
from megaroll.web.app import wait_for_disconnect
from megaroll.web.bodies import HttpError, error_body, to_json

_MAX_TOKENS_ON_THE_LOOP = 512  # counting their top log-probabilities; more are serialized in a thread

Encode = Callable[[Any], bytes]
Write = Callable[[OutputStream], AsyncGenerator[bytes, None]]


class Answer(Response):
    """`write` yields the body. If the request is streamed, sending starts once all prompts have passed their checks."""

    def __init__(self, dispatcher: Dispatcher, generation: GenerationRequest, write: Write, media_type: str) -> None:
        super().__init__(media_type=media_type)
        self._dispatcher = dispatcher
        self._generation = generation
        self._write = write
        self.late_headers: dict[str, str] = {}  # `write` may add to these, unless the request is streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._dispatcher.submit(self._generation) as stream:
            watch = asyncio.create_task(wait_for_disconnect(receive))
            watch.add_done_callback(lambda _: stream.fail(400, "The client has left."))
            try:
                async with contextlib.aclosing(self._write(stream)) as pieces:
                    if self._generation.streamed:
                        await stream.accepted()
                        await self._stream(pieces, send)
                    else:
                        body = b"".join([piece async for piece in pieces])
                        await Response(body, 200, self.late_headers, self.media_type)(scope, receive, send)
            finally:
                watch.cancel()

    async def _stream(self, pieces: AsyncGenerator[bytes, None], send: Send) -> None:
        headers = [(b"content-type", str(self.media_type).encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def whole(
    dispatcher: Dispatcher, generation: GenerationRequest, render: Callable[[OutputStream, list[Delta]], Any]
) -> Answer:
    """One JSON value, made of all the samples."""

    async def write(stream: OutputStream) -> AsyncGenerator[bytes, None]:
        results = await stream.results()
        if _is_large(generation, _num_tokens(results)):
            yield await asyncio.to_thread(lambda: large_json.encode_in_pieces(render(stream, results)))
        else:
            yield to_json(render(stream, results))

    return Answer(dispatcher, generation, write, "application/json")


def events(
    dispatcher: Dispatcher,
    generation: GenerationRequest,
    render: Callable[[OutputStream, Delta], Iterable[Any]],
    closing: Callable[[OutputStream], Iterable[Any]] = lambda stream: (),
    cumulative: bool = False,
) -> Answer:
    """Server-sent events, `cumulative` if each repeats its sample so far. An error is the last of them."""

    def rendered(stream: OutputStream, deltas: list[Delta], encode: Encode = to_json) -> bytes:
        return _events((value for delta in deltas for value in render(stream, delta)), encode)

    async def write(stream: OutputStream) -> AsyncGenerator[bytes, None]:
        count = 0
        try:
            async for deltas in stream.deltas():
                count = _num_tokens(deltas) + (count if cumulative else 0)
                if _is_large(generation, count):
                    piece = await asyncio.to_thread(rendered, stream, deltas, large_json.encode_in_pieces)
                else:
                    piece = rendered(stream, deltas)
                if piece:
                    yield piece
            last = closing(stream)
        except HttpError as error:
            last = [error_body(error.status, str(error))]
        yield _events(last) + b"data: [DONE]\n\n"

    return Answer(dispatcher, generation, write, "text/event-stream")


def _events(values: Iterable[Any], encode: Encode = to_json) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(value) for value in values])


def _num_tokens(deltas: list[Delta]) -> int:
    """A prompt counts in full if it is scored. Otherwise it may still be echoed, which costs less for each token."""
    prompts = [delta.prompt for delta in deltas if delta.prompt]
    num_prompt_tokens = sum(len(prompt.log_probs) or len(prompt.tokens) // 16 for prompt in prompts)
    return num_prompt_tokens + sum(len(delta.tokens) for delta in deltas)


def _is_large(generation: GenerationRequest, num_tokens: int) -> bool:
    return num_tokens * (1 + generation.top_logprobs) > _MAX_TOKENS_ON_THE_LOOP
