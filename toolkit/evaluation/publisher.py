"""When to rewrite the files that sum up a sweep: the report, results.jsonl and TensorBoard's scalars."""

from collections.abc import Callable
from time import monotonic

_GROWTH = 8  # write whenever one change in this many is unwritten
_TIME_FACTOR = 50  # and whenever the work since has taken this many times as long as the last writing


class Publisher:
    """Writing takes longer the more checkpoints there are, so doing it after each quick task would be quadratic."""

    def __init__(self, write: Callable[[], None], num_records: int) -> None:
        """`num_records` is the number of results from earlier runs."""
        self._write = write
        self._num_changes = num_records
        self._num_unwritten = 0
        self._due_time = 0.0

    def changed(self) -> None:
        self._num_changes += 1
        self._num_unwritten += 1
        if self._num_unwritten * _GROWTH >= self._num_changes or monotonic() >= self._due_time:
            self.write()

    def flush(self) -> None:
        """Write if anything has changed: before the sweep waits, or when it is interrupted."""
        if self._num_unwritten:
            self.write()

    def write(self) -> None:
        self._num_unwritten = 0
        start = monotonic()
        self._write()
        end = monotonic()
        self._due_time = end + (end - start) * _TIME_FACTOR
