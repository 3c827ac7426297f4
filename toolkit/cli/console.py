"""The standard streams: results on one, progress and logs on the other."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console

# Messages quote users' text, so nothing in them is markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def error_line(message: str) -> str:
    return "Error: " + printable(" ".join(line.strip() for line in message.splitlines()))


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
        try:
            yield stream
        finally:
            sys.stdout.flush()
            os.dup2(stream.fileno(), 1)
