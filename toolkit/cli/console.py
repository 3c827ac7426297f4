"""The standard streams: results on one, progress and logs on the other."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from rich.console import Console

# Messages quote users' text, so nothing in them is markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def error_line(message: str) -> str:
    return "Error: " + printable(" ".join(line.strip() for line in message.splitlines()))


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            if (num_written := super().write(data)) is not None:  # None is a full pipe that must not block
                return num_written
        return len(data)


def _lossy_stream(descriptor: int, encoding: str | None) -> TextIO:
    file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, encoding, errors="backslashreplace", line_buffering=True)


def tolerate_lost_logs() -> None:
    """From now on, what standard error cannot take is dropped, whoever writes it, and changes no exit status.

    It may be a full disk, a closed pipe, or closed altogether. A stream that our caller put in its place is left alone.
    """
    if sys.stderr is not sys.__stderr__:
        return
    if sys.stderr is None:  # the next file that we open would become descriptor 2, and get the logs of C++ libraries
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
    # Python puts `__stderr__` back as it exits, and has status 120 if it cannot flush that.
    sys.stderr = sys.__stderr__ = _lossy_stream(2, getattr(sys.stderr, "encoding", None))  # type: ignore[misc, assignment]


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(printable(f"{record.levelname.capitalize()}: {self.format(record)}"))


@contextlib.contextmanager
def logging_to_stderr(quiet: bool) -> Iterator[None]:
    """Show notes and warnings above the progress bar. `quiet` is for ranks that would only repeat the first."""
    logger = logging.getLogger("megaroll")
    handler = _Handler(logging.ERROR if quiet else logging.INFO)
    logger.addHandler(handler)
    propagated = logger.propagate
    logger.propagate = False
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(action="ignore" if quiet else None):
            # Pillow warns of sizes that we refuse, and of metadata that a viewer passes over.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated
        logger.setLevel(level)


@contextlib.contextmanager
def results_stream() -> Iterator[TextIO]:
    """Yield standard output, and send what libraries print there, C++ ones too, to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as stream:
        os.dup2(2, 1)
        chatter = _lossy_stream(1, sys.stdout.encoding)
        try:
            with contextlib.redirect_stdout(chatter):
                yield stream
        finally:
            chatter.flush()
            with contextlib.suppress(OSError):  # a library may have kept the original stream
                sys.stdout.flush()
            os.dup2(stream.fileno(), 1)
