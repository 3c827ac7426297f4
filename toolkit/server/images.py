"""Images from clients. The engine would also read paths, so it gets nothing but data URLs and bytes from here."""

import asyncio
import re
import time
from typing import Any

import aiohttp
from yarl import URL

from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.native_processors import LIMITS
from megaroll.controllers.frames import FrameReader
from megaroll.engines.vlm import VLMEngine
from megaroll.server.service import Service

FETCH_SECONDS = 20
MAX_IMAGES = 4096
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]+=*\s*")


def in_messages(messages: list[dict[str, Any]]) -> list[str | bytes]:
    """Those that `conversations.read` has loaded."""
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    pictures = [part for part in parts if part["type"] != "text"]
    if any(part.keys() != {"type", "image"} for part in pictures):
        raise InvalidInputError("Token ids go only with plain images; leave out videos and the images' settings.")
    return [part["image"] for part in pictures]


class Loader:
    """For one request, whose downloads share one deadline, and may be as large as a body."""

    def __init__(self, service: Service, bare_base64: bool = False) -> None:
        self._service = service
        self._bare_base64 = bare_base64
        self._bytes_left = service.settings.max_body_bytes
        self._deadline = time.monotonic() + FETCH_SECONDS
        self._images_left = MAX_IMAGES

    async def load(self, source: Any) -> str | bytes:
        if not isinstance(self._service.engine, VLMEngine):
            raise InvalidInputError("This model takes no images; leave them out.")
        self._images_left -= 1
        if self._images_left < 0:
            raise InvalidInputError(f"A request takes at most {MAX_IMAGES:,} images; split it.")
        if isinstance(source, dict):
            source = source.get("url")
        if isinstance(source, str):
            if source[:5].lower() == "data:":
                return source
            if source[:8].lower().startswith(("http://", "https://")):
                return await self._fetch(source)
            if self._bare_base64 and _BASE64.fullmatch(source[:4096]):
                return "data:;base64," + source
        raise InvalidInputError(f"An image must be a data URL (data:image/png;base64,...), not {source!r:.60}.")

    def check_pixels(self, settings: dict[str, Any], is_video: bool) -> None:
        """The tower takes a whole frame in one step, for which all requests wait, so the operator bounds its size."""
        reader = getattr(self._service.base.controller, "tiles", None)
        if not isinstance(reader, FrameReader):
            return
        most = reader.max_pixels(is_video)
        for name in LIMITS:
            if isinstance(value := settings.get(name), int) and value > most:  # the reader refuses other types
                raise InvalidInputError(
                    f"A part's {name} may be at most the server's max_pixels, {most:,}; "
                    "lower it, or raise the server's with --processor-option."
                )

    async def _fetch(self, source: str) -> bytes:
        try:
            url = URL(source)
            allowed = url.host in self._service.settings.image_hosts
        except ValueError:
            allowed = False
        if not allowed:
            raise InvalidInputError(
                f"The server does not fetch {source!r:.200}; send a data URL, or start it with --image-host."
            )
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await self._download(url)
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            cause = f"more than {FETCH_SECONDS} seconds" if isinstance(error, TimeoutError) else error
            raise InvalidInputError(f"Fetching {source!r:.200} failed ({cause}); send a data URL.") from None

    async def _download(self, url: URL) -> bytes:
        content = bytearray()
        # A redirect could lead to a host that the operator did not name.
        async with aiohttp.request("GET", url, allow_redirects=False) as response:
            if response.status != 200:
                raise OSError(f"status {response.status}")
            async for piece in response.content.iter_any():
                self._bytes_left -= len(piece)
                if self._bytes_left < 0:
                    raise OSError(f"more than {self._service.settings.max_body_bytes:,} bytes of images")
                content += piece
        return bytes(content)
