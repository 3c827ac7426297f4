"""Weight updates from a trainer to engines in other jobs, without a disk."""

import functools
import json
import math
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any, Self

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.engines.weights.sender import Sender
from megaroll.models.parallel.job_group import Address, check_timeout
from megaroll.models.parallel.ranks import Ranks


class WeightSender:
    """Sends a live Megatron model's weights to engines of any layout. Every rank of the trainer makes the same calls.

    Rank 0 listens at `address`, which is `HOST:PORT`. Engines come with a `WeightReceiver`, and `servers` are the URLs
    of `megaroll serve` processes. `num_engines` counts the former, and is 1 unless there are servers.
    """

    def __init__(
        self,
        model: Any,
        address: str,
        *,
        num_engines: int | None = None,
        servers: Sequence[str] = (),
        api_key: str | None = None,
        backend: str = "gloo",
        bucket_bytes: int = 64 << 20,
        timeout_seconds: float = 300.0,
    ) -> None:
        ranks = self._ranks = Ranks()
        try:
            with ranks.together(ranks.world):
                if isinstance(servers, str) or not all(str(url).startswith(("http://", "https://")) for url in servers):
                    raise InvalidInputError(
                        f"servers must be a list of URLs like http://HOST:8000, not {servers!r:.60}."
                    )
                num_engines = int(not servers) if num_engines is None else num_engines
                self._num_engines = checks.integer("num_engines", num_engines, 0)
                checks.integer("bucket_bytes", bucket_bytes, 1 << 10)
                ranks.heartbeat.timeout_seconds = check_timeout(timeout_seconds)
                parsed = Address.parse(address)
            if len(set(ranks.exchange(ranks.world, (backend, bucket_bytes)))) > 1:
                raise RankError("The ranks passed different values of backend or bucket_bytes; pass the same on all.")
            self._sender: Sender | None = Sender(model, ranks, parsed, backend, bucket_bytes, timeout_seconds)
        except BaseException:
            ranks.close()
            raise
        self._address = str(self._sender.address)
        self._servers = {url: functools.partial(_call_server, url, self._address, api_key) for url in servers}

    @property
    def address(self) -> str:
        """With the port that was picked, if it was given as 0."""
        return self._address

    def send(self, version: int | None = None) -> None:
        """Returns once all engines use the model's present weights. If one fails, it raises after serving the rest."""
        if self._sender is None:
            raise InvalidInputError("This sender is closed; make a new one.")
        self._sender.send(version, self._num_engines, self._servers)

    def close(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None
            self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WeightReceiver:
    """Updates `engine` from the `WeightSender` at `address`. Every rank of the engine makes the same calls."""

    def __init__(
        self, engine: TextEngine, address: str, *, in_place: bool = False, timeout_seconds: float = 300.0
    ) -> None:
        if not isinstance(engine, TextEngine):
            raise InvalidInputError(f"A WeightReceiver needs an engine from megaroll.load, not {engine!r:.60}.")
        self._engine = engine
        self._address = str(Address.parse(address))
        self._in_place = checks.flag("in_place", in_place)
        self._timeout_seconds = check_timeout(timeout_seconds)

    def receive(self, wait: bool = True) -> bool:
        """Take the sender's next update. Without `wait`, return False at once if it is not sending one."""
        transfers = EngineCore.of(self._engine).weights.transfers
        return transfers.receive(self._address, self._in_place, self._timeout_seconds, math.inf if wait else 0)

    def close(self) -> None:
        """Closing the engine does this too."""
        if self._engine._open_core is not None:
            EngineCore.of(self._engine).weights.transfers.hang_up(self._address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _call_server(url: str, address: str, api_key: str | None) -> None:
    """It answers once it has committed, or failed."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    body = json.dumps({"address": address, "name": url}).encode()
    request = urllib.request.Request(f"{url.rstrip('/')}/update_weights_from_sender", body, headers)
    try:
        # The jobs talk directly anyway, so the environment's proxy has no part in it.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            response.read()
    except urllib.error.HTTPError as error:
        with error:
            raise RankError(f"HTTP {error.code}, {error.read(1000).decode(errors='replace')}") from None
