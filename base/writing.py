"""Atomic writes, and one clear error for a write that the system refuses."""

import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megaroll.base.errors import MegarollError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RETRY = "run it again"


class _WriteError(MegarollError):
    errno: int


@contextmanager
def writing(path: Path, retry: str = _RETRY) -> Iterator[None]:
    """Report an OS error in the block as a failure to write `path`. If blocks nest, the outermost path is named."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MegarollError) and not isinstance(error, _WriteError):
            raise
        from_rust = re.search(r"\(os error (\d+)\)", str(error))  # `tokenizers` raises a bare Exception
        if not (number := int(from_rust[1]) if from_rust else getattr(error, "errno", None)):
            raise
        remedy = f"make room, and {retry}" if number in _FULL else "check the path and your rights to it"
        failure = _WriteError(f"Cannot write {path}: {os.strerror(number)}; {remedy}.")
        failure.errno = number
        raise failure from error


def replace_file(path: Path, pieces: Iterable[bytes], retry: str = _RETRY) -> None:
    with replacing(path, retry) as file:
        file.writelines(pieces)


@contextmanager
def replacing(path: Path, retry: str = _RETRY) -> Iterator[BinaryIO]:
    """Replace `path` atomically. A killed process leaves a hidden partial file, which the next call overwrites."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path, retry):
        try:
            with partial.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
