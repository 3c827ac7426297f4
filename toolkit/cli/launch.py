"""Running a command as several ranks without torchrun, and reporting a failure once.

torch's elastic launcher does not fit: it imports torch in the launcher, leaves the ranks running if the launcher is
killed, and sends SIGTERM to all ranks at once, so a server could not drain its requests.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn, TypeVar, cast

from megaroll.base.errors import LayoutError, MegarollError, RankError
from megaroll.cli import console

T = TypeVar("T")

# Set for ranks that we started: the descriptor of a file to which they append their failures.
_REPORTS = "MEGAROLL_LAUNCHER_REPORTS"
_GRACE_SECONDS = 5


class RankFailure(RankError):
    """A rank that we started failed. `report` is ready to print."""

    def __init__(self, report: str, status: int) -> None:
        super().__init__(report)
        self.report = report
        self.status = status


def is_rank() -> bool:
    """Whether torchrun, or `run_ranks`, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    return _variable("RANK") if is_rank() else 0


def world_size() -> int:
    return _variable("WORLD_SIZE") if is_rank() else 1


def _variable(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise LayoutError(f"The environment variable {name} is {os.environ[name]!r}; unset it, or make it a number.")
    return int(os.environ[name])


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone. Every rank calls this, and gets its result or its error."""
    if world_size() == 1:
        return work()
    from megaroll.models.parallel.ranks import join_world, share_from_first

    join_world()
    outcome: T | Exception | None = None
    if rank() == 0:
        try:
            outcome = work()
        except (MegarollError, OSError) as error:
            outcome = error
    shared = share_from_first(outcome)
    if isinstance(shared, Exception):
        raise shared
    return cast(T, shared)


def run_ranks(count: int, drains: bool = False) -> None:
    """Run this same command line as `count` ranks. When one fails, end the others and raise.

    If the command `drains`, SIGTERM and the first Ctrl-C go to rank 0, which ends the others when it is done.
    """
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryFile("a+") as reports:
        shared = {
            **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
            **os.environ,
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
            _REPORTS: str(reports.fileno()),
        }
        try:
            with _interrupts_blocked():
                for number in range(count):
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", "megaroll", *sys.argv[1:]],
                        env=shared | {"RANK": str(number), "LOCAL_RANK": str(number)},
                        stdin=subprocess.PIPE,  # See follow_launcher.
                        pass_fds=[reports.fileno()],
                    )
                    ranks.append(process)
            if drains:
                _pass_signals_to(ranks[0])
            while not any(statuses := [process.poll() for process in ranks]):
                if None not in statuses:
                    return
                time.sleep(0.05)
            raise _first_failure(ranks, reports)
        finally:
            _end(ranks)
            console.stderr.show_cursor()  # Rank 0 may have died under its progress bar.


def _pass_signals_to(first: subprocess.Popen[bytes]) -> None:
    def pass_on(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        first.terminate()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Ctrl-C reaches the whole process group, and only the launcher should answer it. Children keep the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _first_failure(ranks: list[subprocess.Popen[bytes]], reports: IO[str]) -> RankFailure:
    """The failure that came first, rather than the broken connections that it caused on other ranks."""
    time.sleep(0.2)  # A killed rank's connections close a moment before it can be waited for.
    statuses = [process.poll() or 0 for process in ranks]
    if (status := min(statuses)) < 0:
        hint = "; the machine may be out of memory" if -status == signal.SIGKILL else ""
        message = f"Rank {statuses.index(status)} was ended by signal {-status} ({signal.strsignal(-status)}){hint}."
        return RankFailure(console.error_line(message), 1)
    if first := os.pread(reports.fileno(), 2**20, 0).partition(b"\n")[0]:
        return RankFailure(*json.loads(first))
    status = max(statuses)
    return RankFailure(console.error_line(f"Rank {statuses.index(status)} exited with status {status}."), status)


def _end(ranks: list[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
        process.communicate()


def follow_launcher() -> None:
    """In a rank that we started: exit when the launcher does, even if it is killed. Its end of our stdin closes."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if _REPORTS in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def fail(report: str, status: int = 1) -> NoReturn:
    """Exit, so that the user reads `report` once however many ranks have it."""
    if _REPORTS in os.environ:
        os.write(int(os.environ[_REPORTS]), json.dumps([report, status]).encode() + b"\n")
    elif not is_rank():
        print(report, file=sys.stderr)
        sys.exit(status)
    elif os.environ.get("LOCAL_RANK", os.environ["RANK"]) == "0":
        print(report, file=sys.stderr, flush=True)
        _tell_torchrun(report)
    else:
        # If this node's first rank has the same error, torchrun ends us meanwhile. Leaving at once would
        # have it end that rank instead, perhaps before it has printed.
        time.sleep(_GRACE_SECONDS)
        print(f"[rank {os.environ['RANK']}] {report}", file=sys.stderr, flush=True)
        _tell_torchrun(report)
    os._exit(status)  # An orderly exit can wait for ranks that are gone.


def _tell_torchrun(report: str) -> None:
    """Record the error as the root cause, which torchrun prints at the end of its long summary."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        cause = report.removeprefix("Error: ")
        record = {"message": cause, "extraInfo": {"py_callstack": cause, "timestamp": str(int(time.time()))}}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": record}))
