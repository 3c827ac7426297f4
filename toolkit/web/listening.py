"""From a port to a running application, which SIGTERM drains."""

import contextlib
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError

_STALLED_MILLISECONDS = 120_000  # a client that reads nothing for this long is disconnected
_FLUSH_SECONDS = 2  # after the drain, to send the errors of the requests that were aborted


def bind(host: str, port: int) -> socket.socket:
    """Claim the port, so that a mistake shows before a long load. It refuses connections until a Listener runs."""
    checks.integer("--port", port, 0, 65535)
    with contextlib.suppress(ValueError, OSError):  # each open request holds a socket, and a shell often allows 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MILLISECONDS)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidInputError(f"Cannot listen on {host}:{port} ({cause}); change --host or --port.") from None
    return bound


class Listener(uvicorn.Server):
    """`run()` works in any thread. It returns once a signal, or setting `should_exit`, has drained the requests."""

    def __init__(
        self, app: ASGIApp, bound: socket.socket, drain_seconds: float, on_drain: Callable[[], None] = lambda: None
    ) -> None:
        config = uvicorn.Config(
            app,
            log_level="error",
            access_log=False,
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that none reuses a connection as it closes
            timeout_graceful_shutdown=round(drain_seconds) + _FLUSH_SECONDS,
        )
        super().__init__(config)
        self._bound = bound
        self._on_drain = on_drain

    @contextlib.contextmanager
    def draining_on_signals(self) -> Iterator[None]:
        """Enter it in the main thread. A second Ctrl-C stops the wait."""
        before = {number: signal.signal(number, self.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own raises the signal again at the end, and a drained server would not exit with 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._bound])
        host, port = self._bound.getsockname()[:2]
        print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_drain()
        await super().shutdown(sockets)
