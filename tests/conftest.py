import functools
import gc
import signal

import pytest


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the processes to which tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
