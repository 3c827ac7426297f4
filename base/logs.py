"""Silencing a logger for a while."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def silenced(name: str, below: int) -> Iterator[None]:
    """Drop the records of logger `name` whose level is lower than `below`."""
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(below)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
