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
_DONE = b"data: [DONE]\n\n"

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
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(self._dispatcher.submit(each)) for each in self._generations()]

            def give_up(_: object) -> None:
                for stream in streams:
                    stream.fail(400, "The client has left.")

            watch = asyncio.create_task(wait_for_disconnect(receive))
            watch.add_done_callback(give_up)
            try:
                async with contextlib.aclosing(self._body(streams)) as pieces:
                    if self._generation.streamed:
                        for stream in streams:
                            await stream.accepted()
                        await self._stream(pieces, send)
                    else:
                        body = b"".join([piece async for piece in pieces])
                        await Response(body, 200, self.late_headers, self.media_type)(scope, receive, send)
            finally:
                watch.cancel()

    def _generations(self) -> list[GenerationRequest]:
        return [self._generation]

    def _body(self, streams: list[OutputStream]) -> AsyncGenerator[bytes, None]:
        return self._write(streams[0])

    async def _stream(self, pieces: AsyncGenerator[bytes, None], send: Send) -> None:
        headers = [(b"content-type", str(self.media_type).encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class Joined(Answer):
    """A batch whose prompts have settings of their own. Each part answers with a JSON list, or with events."""

    def __init__(self, parts: list[Answer]) -> None:
        first = parts[0]
        super().__init__(first._dispatcher, first._generation, first._write, str(first.media_type))
        self._parts = parts
        self._dispatcher.check_size(sum(part._generation.samples_per_prompt for part in parts))

    def _generations(self) -> list[GenerationRequest]:
        return [part._generation for part in self._parts]

    def _body(self, streams: list[OutputStream]) -> AsyncGenerator[bytes, None]:
        bodies = [part._write(stream) for part, stream in zip(self._parts, streams, strict=True)]
        return _interleaved(bodies) if self._generation.streamed else _concatenated(streams, bodies)


async def _concatenated(
    streams: list[OutputStream], lists: list[AsyncGenerator[bytes, None]]
) -> AsyncGenerator[bytes, None]:
    for stream in streams:  # or a bad prompt would be found only after all earlier ones have finished
        await stream.accepted()
    items = [piece[1:-1] for pieces in lists async for piece in pieces]
    yield b"[%b]" % b",".join(items)


async def _interleaved(bodies: list[AsyncGenerator[bytes, None]]) -> AsyncGenerator[bytes, None]:
    ready: asyncio.Queue[bytes | Exception] = asyncio.Queue(1)

    async def pump(pieces: AsyncGenerator[bytes, None]) -> None:
        try:
            async for piece in pieces:
                await ready.put(piece)
        except Exception as error:
            await ready.put(error)

    tasks = [asyncio.create_task(pump(body)) for body in bodies]
    try:
        num_open = len(bodies)
        while num_open:
            if isinstance(piece := await ready.get(), Exception):
                raise piece
            if piece.startswith(b'data: {"error"'):  # it ends the whole batch
                yield piece
                return
            num_open -= piece.endswith(_DONE)
            yield piece.removesuffix(_DONE) if num_open else piece
    finally:
        for task in tasks:
            task.cancel()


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
        yield _events(last) + _DONE

    return Answer(dispatcher, generation, write, "text/event-stream")


def _events(values: Iterable[Any], encode: Encode = to_json) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(value) for value in values])


def _num_tokens(deltas: list[Delta]) -> int:
    """A prompt counts in full if it is scored. Otherwise it may still be echoed, which costs less for each token."""
    prompts = [delta.prompt for delta in deltas if delta.prompt]
    num_prompt_tokens = sum(len(prompt.log_probs) or len(prompt.tokens) // 16 for prompt in prompts)
    return num_prompt_tokens + sum(len(delta.tokens) for delta in deltas)


def _is_large(generation: GenerationRequest, num_tokens: int) -> bool:
    if generation.details is not None or getattr(generation.params, "routed_experts", False):
        return True  # one token may come with a whole vocabulary, or with a long prompt's routes
    return num_tokens * (1 + generation.top_logprobs) > _MAX_TOKENS_ON_THE_LOOP
