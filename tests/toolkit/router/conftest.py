from contextlib import ExitStack

import pytest
from support.foreign_worker import ForeignWorker
from support.router import routing


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_worker(stack):
    def start(port=0):
        worker = ForeignWorker(port)
        stack.callback(worker.stop)
        return worker

    return start


@pytest.fixture
def pair(new_worker):
    """The first gets a router's first request."""
    return new_worker(), new_worker()


@pytest.fixture
def route(stack):
    return lambda workers, **settings: stack.enter_context(routing([worker.url for worker in workers], **settings))
