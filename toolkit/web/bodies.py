"""Strict JSON in and out, and errors in OpenAI's shape."""

import asyncio
import codecs
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Response

from megaroll.base.errors import MegarollError
from megaroll.web import large_json

T = TypeVar("T")

_MAX_BYTES_ON_EVENT_LOOP = 1 << 16
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(MegarollError):
    """Raise it in a route to answer with `status`. Any other MegarollError is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def parse_object(body: bytes) -> dict[str, Any]:
    """No body reads as {}. The parser refuses NaN, halves of surrogate pairs, and nesting past 200 levels."""
    try:
        value = large_json.parse(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON ({error}); correct it.") from None
    if not isinstance(value, dict):
        raise HttpError(400, f"The body must be a JSON object, not {reprlib.repr(value):.60}.")
    return value


async def read_body(body: bytes, read: Callable[[bytes], T]) -> T:
    """`read(body)`, in a thread if the body is large."""
    return read(body) if len(body) < _MAX_BYTES_ON_EVENT_LOOP else await asyncio.to_thread(read, body)


def to_json(value: Any) -> bytes:
    return large_json.encode(value)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    message = message[:2000].encode(errors="replace").decode()  # it may quote a client's text, or a file's name
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(status: int, message: str, **more: Any) -> Response:
    """SGLang's and Megatron's clients read the message at the top level."""
    body = error_body(status, message)
    response = json_response({**body, "message": body["error"]["message"], **more}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status == 429:
        response.headers["Retry-After"] = "1"
    return response


def status_of(error: MegarollError) -> int:
    return error.status if isinstance(error, HttpError) else 400
