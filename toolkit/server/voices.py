"""A speech model's voices: the operator's by name, and a request's own. No client's text is ever read as a path."""

import asyncio
import base64
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.speech.controller import SpeechController
from megaroll.controllers.speech.params import VoiceReference
from megaroll.engines.speech.engine import SpeechEngine
from megaroll.engines.text import TextEngine
from megaroll.server.fields import Fields
from megaroll.web.app import wait_for_disconnect
from megaroll.web.bodies import HttpError

# Clients must name a voice, and most send one of OpenAI's. These mean no reference, unless the operator took them.
_PLAIN = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
# New recordings wait their turn at the codec. In asyncio's default pool, a few of them would block all requests.
_recording_threads = ThreadPoolExecutor(32, "megaroll-voice")


def encoded(engine: TextEngine, voices: Mapping[str, VoiceReference]) -> dict[str, VoiceReference]:
    """The operator's voices as codes, so that a bad one stops the server from starting."""
    if voices and not isinstance(engine, SpeechEngine):
        raise InvalidInputError("--voice is for speech models; leave it out.")
    controller: Any = engine.text_generation_controller
    found = {}
    for name, reference in voices.items():
        try:
            _, voice = controller.tokenize_prompt(".", reference, max_length=engine.max_length)
        except InvalidInputError as error:
            raise InvalidInputError(f"--voice {name}: {error}") from None
        found[name] = VoiceReference(reference.text, codes=voice.frames.T)
    return found


def asked_for(fields: Fields, named: Mapping[str, VoiceReference]) -> VoiceReference | None:
    """`reference` wins over `voice`."""
    name = fields.take("voice", default="default")
    given = fields.take("reference")
    if (given is None) != ((text := fields.take("reference_text", str)) is None):
        raise InvalidInputError("reference and reference_text go together; give both, or neither.")
    if isinstance(given, list):
        return VoiceReference(text, codes=given)
    if given is not None:
        return VoiceReference(text, audio=_from_data_url(given))
    name = name.get("id") if isinstance(name, dict) else name
    if not isinstance(name, str) or not (name in named or name in _PLAIN):
        raise InvalidInputError(
            f"There is no voice {name!r:.60}; choose from {', '.join([*named, 'default'])}, or send a reference."
        )
    return named.get(name)


async def as_codes(reference: VoiceReference, controller: SpeechController, request: Request) -> VoiceReference:
    """Encode a recording in a thread, for as long as its client waits."""
    left = threading.Event()

    def check() -> None:
        if left.is_set():
            raise HttpError(400, "The client has left.")

    watch = asyncio.create_task(wait_for_disconnect(request.receive))
    watch.add_done_callback(lambda _: left.set())
    try:
        threads = _recording_threads if reference.codes is None else None
        frames = await asyncio.get_running_loop().run_in_executor(threads, controller.frames_of, reference, check)
    finally:
        watch.cancel()
    return VoiceReference(reference.text, codes=frames.T)


def _from_data_url(url: Any) -> bytes:
    if not isinstance(url, str) or url[:5].lower() != "data:" or ";base64," not in url[:200]:
        raise InvalidInputError(f"reference must be codes or a data URL (data:audio/wav;base64,...), not {url!r:.60}.")
    try:
        return base64.b64decode(url.partition(";base64,")[2] + "==")
    except ValueError:
        raise InvalidInputError("The reference's data URL is not valid base64; encode it again.") from None
