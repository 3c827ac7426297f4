"""Keeps Python's garbage collector out of large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 50_000


@contextmanager
def paused() -> Iterator[None]:
    """For a block that makes many lasting objects, and little garbage. The collector's settings are left as found.

    Importing torch, Megatron and transformers makes about a million, and each full collection walks all so far.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            _make_all_old()
        gc.enable()


def _make_all_old() -> None:
    """Or the new objects would be walked once in each generation."""
    if gc.get_freeze_count():  # they are to stay frozen
        gc.collect()
    else:  # the same move, with no walk
        gc.freeze()
        gc.unfreeze()
