"""One line for a package that belongs to an extra which is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from megaroll.base.errors import UnsupportedError


def install_hint(extra: str) -> str:
    return f"run `pip install 'megaroll[{extra}]'`"


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wrap the imports of what `extra` installs, to turn an ImportError into an error that names the extra."""
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"This needs the {extra} extra ({error}); {install_hint(extra)}.") from error
