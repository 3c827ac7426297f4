"""What a stream yields."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from megaroll.controllers.request import Request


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


@dataclass
class Cursor:
    """How much of a request its stream has yielded."""

    tokens: int = 0
    characters: int = 0

    def advance(self, request: Request) -> Chunk:
        chunk = Chunk(
            request_id=request.request_id,
            prompt_index=request.prompt_index,
            sample_index=request.sample_index,
            text=(request.generated_text or "")[self.characters :],
            tokens=request.generated_tokens[self.tokens :],
            log_probs=request.generated_log_probs[self.tokens :],
            finish_reason=request.finish_reason,
            error=request.error,
            result=request if request.finish_reason else None,
        )
        self.tokens += len(chunk.tokens)
        self.characters += len(chunk.text)
        return chunk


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
