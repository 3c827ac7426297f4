"""The hosts that a client may make this process connect to."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable

from megaroll.base.errors import InvalidInputError
from megaroll.web.bodies import HttpError

_NAME = re.compile(r"[a-z0-9_.-]+", re.ASCII)


class AllowedHosts:
    """Names, addresses and CIDR networks. No name is resolved, since its owner could change the answer afterwards."""

    def __init__(self, flag: str, entries: Iterable[str]) -> None:
        self._flag = flag
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in entries:
            try:
                self._networks.append(ipaddress.ip_network(_bare(entry)))
            except ValueError:
                if not _NAME.fullmatch(entry.lower()):
                    raise InvalidInputError(
                        f"{flag} takes a host's name or address, or a network such as 10.0.0.0/24, not {entry!r:.80}."
                    ) from None
                self._names.add(entry.lower())

    def __bool__(self) -> bool:
        return bool(self._names or self._networks)

    def check(self, host: str) -> str:
        """Returns the host as it should be dialled."""
        if (bare := _bare(host)) in self._names:
            return bare
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address(bare)
            if "%" not in bare and any(address in network for network in self._networks):
                return str(address)
        raise HttpError(403, f"Connections to {host!r:.200} are not allowed; start with {self._flag} and that host.")


def _bare(host: str) -> str:
    """URLs write an IPv6 address in brackets."""
    return host.lower().removeprefix("[").removesuffix("]")
