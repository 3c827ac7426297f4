"""Checks finished samples against their JSON schema away from the stepping thread, since a check may take seconds."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.structures import Structure
from megaroll.engines.frontend.outputs import Delta


class SchemaChecks:
    """For one request. It has a thread of its own, so that its checks wait for no other request's."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._thread = ThreadPoolExecutor(1, "megaroll-schema")
        self._failure: Failure | None = None

    def submit(self, text: str, last_delta: Delta, on_done: Callable[[], None]) -> None:
        """Turn the delta's finish into an error if `text` breaks the schema, and then call `on_done`."""
        self._thread.submit(self._check, text, last_delta, on_done)

    def _check(self, text: str, last_delta: Delta, on_done: Callable[[], None]) -> None:
        # One failed sample fails the whole request, so the rest need no check.
        if self._failure is None and (fault := self._structure.fault(text)):
            self._failure = Failure(FailureKind.STRUCTURE, fault)
        if self._failure is not None:
            assert last_delta.finish is not None
            last_delta.finish = last_delta.finish._replace(reason="error", failure=self._failure)
        on_done()
