"""A circuit breaker. A worker that fails at once has no load, so without one it would attract every request."""

_MAX_FAILURES = 3  # in a row
_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 30.0


class Breaker:
    """While it is open, one request at a time is let through as a trial, after waits that double."""

    def __init__(self) -> None:
        self._num_failures = 0
        self._last_failure = ""
        self._wait_seconds = _FIRST_WAIT_SECONDS
        self._trial_time = 0.0

    @property
    def is_open(self) -> bool:
        return self._num_failures >= _MAX_FAILURES

    @property
    def reason(self) -> str:
        return f"its last {self._num_failures:,} requests failed ({self._last_failure})"

    def is_due_for_trial(self, now: float) -> bool:
        return self.is_open and now >= self._trial_time

    def start_trial(self, now: float) -> None:
        self._wait_seconds = min(2 * self._wait_seconds, _LONGEST_WAIT_SECONDS)
        self._trial_time = now + self._wait_seconds

    def count_failure(self, cause: str, now: float) -> bool:
        """Returns whether this failure opened it."""
        self._num_failures += 1
        self._last_failure = cause
        if self._num_failures != _MAX_FAILURES:
            return False
        self._trial_time = now + self._wait_seconds
        return True

    def close(self) -> None:
        self._num_failures = 0
        self._wait_seconds = _FIRST_WAIT_SECONDS
