"""Who may call an engine when: which threads at once, and a forked child at all."""

import contextlib
import os
import threading
from collections.abc import Iterator

from megaroll.base.errors import InvalidInputError


class Callers:
    """Turns the calls that would hang, or mix up the ranks' messages, into errors."""

    def __init__(self, has_other_ranks: bool) -> None:
        self._has_other_ranks = has_other_ranks
        self._pid = os.getpid()
        self._inside: list[int] = []  # a thread's id for each `entered` that it has open
        self._stepping_thread: int | None = None
        self._only_caller = threading.RLock()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Around a call that steps, waits for a step, or talks to other ranks."""
        thread = threading.get_ident()
        if os.getpid() != self._pid:
            self._check_forked_copy(thread)
        if thread == self._stepping_thread:
            raise InvalidInputError(
                "A callback, such as a logits processor or an environment, called the engine that is running it; "
                "use a second engine."
            )
        with self._alone() if self._has_other_ranks else contextlib.nullcontext():
            self._inside.append(thread)
            try:
                yield
            finally:
                self._inside.remove(thread)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step, in which users' callbacks run."""
        self._stepping_thread = threading.get_ident()
        try:
            yield
        finally:
            self._stepping_thread = None

    def on_one_rank(self) -> contextlib.AbstractContextManager[None]:
        """Around a callback between steps. It may call the engine, unless other ranks would have to call too."""
        return self.stepping() if self._has_other_ranks else contextlib.nullcontext()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._only_caller.acquire(blocking=False):
            raise InvalidInputError(
                "Another thread is in a call of this engine. With several ranks, make one call at a time, "
                "in the same order on every rank."
            )
        try:
            yield
        finally:
            self._only_caller.release()

    def _check_forked_copy(self, thread: int) -> None:
        """A child has neither the other threads, which may hold our locks, nor connections of its own."""
        if self._has_other_ranks or any(other != thread for other in self._inside):
            raise InvalidInputError(
                "This process was forked from one in which the engine had several ranks or was in use; "
                "load an engine in this process."
            )
        self._pid = os.getpid()
