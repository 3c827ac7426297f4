import functools
import gc
import os
import signal
from contextlib import suppress

import pytest


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes to which tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # With more ranks than cores, gloo's polling thread preempts the thread whose lock it needs, and then spins.
    # Under this policy, which children inherit, a thread that wakes preempts nobody. Only Linux has it.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, Megatron and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a random model that transformers built. Treat it as read-only."""
    from support.tiny_hf import save_tiny

    @functools.cache
    def folder(family="llama", **config):
        return save_tiny(family, tmp_path_factory.mktemp(family), **config)

    return folder
