"""Two network namespaces joined by one virtual cable, and to nothing else. They need Linux, but not root."""

import contextlib
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.errors import BenchmarkError

INTERFACE = "wire"


class Host(NamedTuple):
    address: str
    prefix: list[str]  # the first words of a command that runs there

    def run(self, command: str) -> None:
        done = subprocess.run([*self.prefix, "sh", "-ec", command], capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"`{command}` failed in a network namespace: {done.stderr.strip()}")


def limit_command(rate: str) -> str:
    """Holds what a host sends to a rate in tc's units, such as 1gbit."""
    return f"tc qdisc replace dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms"


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    with contextlib.ExitStack() as stack:
        first_pid = stack.enter_context(_holder(["unshare", "--user", "--map-root-user", "--net"]))
        first = Host("10.77.0.1", _entering(first_pid))
        second_pid = stack.enter_context(_holder([*first.prefix, "unshare", "--net"]))
        second = Host("10.77.0.2", _entering(second_pid))
        first.run(f"ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {second_pid}")
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev {INTERFACE}; ip link set {INTERFACE} up; ip link set lo up")
        yield first, second


def _entering(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


@contextlib.contextmanager
def _holder(command: list[str]) -> Iterator[int]:
    """A namespace lasts while a process is in it. This one ends with its input, so also if we are killed."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise BenchmarkError(f"No network namespace can be made here: {error}") from error
    with process:
        assert process.stdout is not None and process.stderr is not None
        if not process.stdout.readline():
            raise BenchmarkError(f"No network namespace can be made here: {process.stderr.read().decode().strip()}")
        yield process.pid
