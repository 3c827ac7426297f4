"""The flags of the commands that listen."""

import functools
from dataclasses import dataclass
from typing import Annotated

import typer

from megaroll import web
from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.cli.flags import option

_http = functools.partial(option, "HTTP")


@dataclass(frozen=True, kw_only=True)
class HttpFlags:
    host: Annotated[str, _http("The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1"
    port: Annotated[int, _http("The port to listen on; 0 picks a free one.")] = 8000
    api_key: Annotated[
        str | None,
        typer.Option(
            help="Require this key on every route but /health.", envvar="MEGAROLL_API_KEY", rich_help_panel="HTTP"
        ),
    ] = None
    enable_control: Annotated[
        bool, _http("Turn on the routes that pause, abort, sleep and load weights.", "--enable-control")
    ] = False
    max_body_bytes: Annotated[int, _http("Maximum size of a request body.")] = web.MAX_BODY_BYTES
    drain_seconds: Annotated[float, _http("How long in-flight requests may run after SIGTERM.")] = web.DRAIN_SECONDS

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise InvalidInputError("The API key is empty; give it a value, or leave it out.")
        checks.integer("--max-body-bytes", self.max_body_bytes, 1)
        checks.number("--drain-seconds", self.drain_seconds, 0, 86400)
