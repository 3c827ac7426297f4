"""OpenAI's POST /v1/audio/speech. The ranks make frames, and rank 0 decodes them to audio."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.speech.params import SpeechParams
from megaroll.controllers.speech.writing import FORMATS, Writer
from megaroll.engines.speech.audio import joined
from megaroll.engines.speech.intake import SpeechPrompt
from megaroll.models.speech.codec import SAMPLE_RATE, Codec
from megaroll.server import answers, voices
from megaroll.server.dispatcher import Dispatcher
from megaroll.server.fields import Fields
from megaroll.server.messages import GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.service import Service
from megaroll.web.bodies import HttpError

router = APIRouter()
# One thread, since each gets a pool of torch's own. Requests take turns on it, a piece at a time.
_codec_thread = ThreadPoolExecutor(1, "megaroll-codec")


@router.post("/v1/audio/speech")
async def speak(request: Request) -> Response:
    service = Service.of(request)
    fields = await Fields.of(request)
    controller: Any = service.model(fields.take("model")).controller
    text = fields.need("input", str)
    name = fields.take("response_format", str, "wav")
    checks.one_of("response_format", name, FORMATS)
    if (framing := fields.take("stream_format", str)) not in (None, "audio"):
        raise InvalidInputError("stream_format can only be audio; use that, or leave it out.")
    if (streamed := fields.take("stream", bool, framing is not None)) and FORMATS[name].codec is not None:
        raise InvalidInputError(f"{name} cannot be streamed; use wav or pcm, or ask for it whole.")
    params = SpeechParams(**fields.some(*(each.name for each in dataclasses.fields(SpeechParams))))
    reference = await asyncio.to_thread(voices.asked_for, fields, service.voices)
    salt = fields.name("cache_salt")
    fields.only(speed=1, instructions="")
    fields.ignore("user", "session_id")
    fields.done()
    writer = Writer(name, SAMPLE_RATE)
    if reference is not None:
        reference = await voices.as_codes(reference, controller, request)
    generation = GenerationRequest(
        prompts=[SpeechPrompt(text, reference)], params=params, streamed=streamed, cache_salt=salt
    )
    return _Audio(service.dispatcher, generation, controller.model.codec, writer, FORMATS[name].media_type)


class _Audio(answers.Answer):
    """Frames that arrive while the codec is busy are decoded together, so a loaded server sends longer pieces."""

    def __init__(
        self, dispatcher: Dispatcher, generation: GenerationRequest, codec: Codec, writer: Writer, media_type: str
    ) -> None:
        super().__init__(dispatcher, generation, self._pieces, media_type)
        self._codec = codec
        self._writer = writer

    async def _pieces(self, stream: OutputStream) -> AsyncGenerator[bytes, None]:
        loop = asyncio.get_running_loop()
        unsent: list[np.ndarray] = []
        layer_states: dict[object, Any] = {}
        async for (delta,) in stream.deltas():
            if delta.finish is not None:
                if delta.finish.reason == "abort":
                    raise HttpError(503, "The server aborted the request; send it again.")
                self.late_headers["x-finish-reason"] = delta.finish.reason
            segments = self._codec.decode(np.array(delta.frames), layer_states)
            while True:
                stream.raise_if_failed()  # so that the codec stops once the client has left
                if (samples := await loop.run_in_executor(_codec_thread, next, segments, None)) is None:
                    break
                if stream.generation.streamed:
                    yield self._writer.write(samples, last=False)
                else:
                    unsent.append(samples)
        stream.raise_if_failed()
        yield await asyncio.to_thread(self._writer.write, joined(unsent), True)

    async def _stream(self, pieces: AsyncGenerator[bytes, None], send: Send) -> None:
        first = await anext(pieces)  # before the status, so that a request which makes no audio gets its error

        async def every() -> AsyncGenerator[bytes, None]:
            yield first
            async for piece in pieces:
                yield piece

        try:
            await super()._stream(every(), send)
        except HttpError:
            return  # audio has no place for an error, so the connection ends without the body's last chunk
