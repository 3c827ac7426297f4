"""Pausing the garbage collector leaves its settings as they were."""

import gc
import weakref

import pytest

from megaroll.base import collector


class Cycle:
    def __init__(self):
        self.itself = self


def test_it_is_on_again_after_an_error_and_stays_off_if_it_was():
    with pytest.raises(KeyError), collector.paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    gc.disable()
    try:
        with collector.paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_garbage_from_a_pause_is_still_collected():
    with collector.paused():
        garbage = [Cycle() for _ in range(60_000)]
        last = weakref.ref(garbage.pop())
    gc.collect()
    assert last() is None


def test_what_the_program_froze_stays_frozen():
    cycle = Cycle()
    frozen = weakref.ref(cycle)
    gc.freeze()
    del cycle
    try:
        with collector.paused():
            lasting = [Cycle() for _ in range(60_000)]
        gc.collect()
        assert lasting and frozen() is not None
    finally:
        gc.unfreeze()
