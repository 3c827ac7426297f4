"""Running a command as several ranks without torchrun, and reporting a failure once.

torch's elastic launcher does not fit: it imports torch in the launcher, leaves the ranks running if the launcher is
killed, and sends SIGTERM to all ranks at once, so a server could not drain its requests.
"""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NoReturn, TypeVar, cast

from megaroll.base.errors import LayoutError, MegarollError, RankError
from megaroll.cli import console

if TYPE_CHECKING:
    from megaroll.models.parallel.ranks import Ranks

T = TypeVar("T")

# Set for ranks that we started: the descriptor of a file to which they append their failures.
_REPORTS = "MEGAROLL_LAUNCHER_REPORTS"
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 20  # for ranks to exit, after a server's drain or after the first of them has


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


@contextmanager
def joined(timeout_seconds: float) -> Iterator["Ranks | None"]:
    """The job's ranks, with their heartbeat, or None for a single process. Every rank calls this."""
    if world_size() == 1:
        yield None
        return
    from megaroll.models.parallel.ranks import Ranks, join_world

    join_world(timeout_seconds)
    with closing(Ranks(timeout_seconds)) as ranks:
        yield ranks


def on_first_rank(work: Callable[[], T], ranks: "Ranks | None") -> T:
    """Run `work` on rank 0 alone. Every rank calls this, and gets its result or its error."""
    if ranks is None:
        return work()
    outcome: T | Exception | None = None
    if ranks.me == 0:
        try:
            outcome = work()
        except (MegarollError, OSError) as error:
            outcome = error
    shared = ranks.exchange(ranks.world, outcome)[0]
    if isinstance(shared, Exception):
        raise shared
    return cast(T, shared)


def run_ranks(count: int, timeout_seconds: float, drain_seconds: float | None = None) -> None:
    """Run this same command line as `count` ranks. When one fails, end the others and raise.

    With `drain_seconds`, SIGTERM and the first Ctrl-C go to rank 0, which ends the others when it is done.
    """
    ranks: list[subprocess.Popen[bytes]] = []
    stops = [signal.SIGTERM] if drain_seconds is None else [signal.SIGTERM, signal.SIGINT]
    with tempfile.TemporaryFile("a+") as reports, _noting(stops) as stop:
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
            _wait_for(ranks, reports, stop, timeout_seconds, drain_seconds)
        finally:
            _end(ranks)
            console.stderr.show_cursor()  # Rank 0 may have died under its progress bar.
    if stop and drain_seconds is None:
        signal.raise_signal(signal.SIGTERM)  # The ranks are gone, so now end as any process would have.
        sys.exit(128 + signal.SIGTERM)  # A container's first process survives that.


def _wait_for(
    ranks: list[subprocess.Popen[bytes]],
    reports: IO[str],
    stop: list[int],
    timeout_seconds: float,
    drain_seconds: float | None,
) -> None:
    """Returns when all ranks have succeeded, or when a signal is to `stop` a command that does not drain."""
    seconds_left = math.inf  # Counted in polls, so that time in which the job is suspended does not count.
    draining = False
    while True:
        statuses = [process.poll() for process in ranks]
        if stop and not draining:
            if drain_seconds is None:
                return
            draining = True
            ranks[0].terminate()
            seconds_left = min(seconds_left, drain_seconds + _EXIT_SECONDS)
        if any(statuses):
            raise _first_failure(ranks, reports)
        if None not in statuses:
            return
        if 0 in statuses:  # A rank that has exited no longer listens to the others' heartbeats.
            seconds_left = min(seconds_left, max(timeout_seconds, _EXIT_SECONDS))
        if seconds_left <= 0:
            message = f"Rank {statuses.index(None)} did not exit at the end of the job, and was killed."
            raise RankFailure(console.error_line(message), 1)
        time.sleep(_POLL_SECONDS)
        seconds_left -= _POLL_SECONDS


@contextmanager
def _noting(signals: list[signal.Signals]) -> Iterator[list[int]]:
    """Yields a list of those of `signals` that have arrived. A Ctrl-C after any of them interrupts as usual."""
    arrived: list[int] = []

    def note(number: int, _: object) -> None:
        if arrived and number == signal.SIGINT:
            raise KeyboardInterrupt
        arrived.append(number)

    before = {number: signal.signal(number, note) for number in signals}
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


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
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        for process in ranks:
            process.terminate()
        for process in ranks:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:  # Another Ctrl-C must not leave a frozen rank behind.
        for process in ranks:
            process.kill()
        for process in ranks:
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


def abort(message: str) -> NoReturn:
    """`fail`, for any thread. It does not wait for the main thread, which may be stuck."""
    try:
        fail(console.error_line(message))
    finally:
        os._exit(1)


def _tell_torchrun(report: str) -> None:
    """Record the error as the root cause, which torchrun prints at the end of its long summary."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        cause = report.removeprefix("Error: ")
        record = {"message": cause, "extraInfo": {"py_callstack": cause, "timestamp": str(int(time.time()))}}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": record}))
