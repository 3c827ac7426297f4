"""The benchmark's one error. It cannot be a MegarollError, as the peers' environments lack megaroll."""


class BenchmarkError(Exception):
    """A failure that is shown as a message, with no traceback."""
