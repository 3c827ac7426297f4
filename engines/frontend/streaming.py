"""What the public streams yield, and their bridge to asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from megaroll.controllers.request import Request
from megaroll.engines.frontend.outputs import Delta


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """What is new of one sample. Its last chunk has a `finish_reason`, and the whole `result`."""

    request_id: int
    prompt_index: int
    sample_index: int
    text: str
    tokens: list[int]
    log_probs: list[float]
    finish_reason: str | None
    error: str | None
    result: Request | None


def as_chunk(request: Request, delta: Delta) -> Chunk:
    """The ending is read from the delta, because another thread's step may have finished the request since."""
    finish = delta.finish
    return Chunk(
        request_id=request.request_id,
        prompt_index=request.prompt_index,
        sample_index=request.sample_index,
        text=delta.text,
        tokens=delta.tokens,
        log_probs=delta.log_probs,
        finish_reason=finish.reason if finish else None,
        error=finish.failure.message if finish and finish.failure else None,
        result=request if finish else None,
    )


async def in_thread(chunks: Generator[Chunk, None, None]) -> AsyncGenerator[Chunk, None]:
    """Iterate in a thread of its own, since a stream waits for steps. Cancelling closes `chunks`."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="megaroll-stream")
    try:
        while (chunk := await asyncio.wrap_future(thread.submit(next, chunks, None))) is not None:
            yield chunk
    finally:
        closed = thread.submit(chunks.close)
        thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))
