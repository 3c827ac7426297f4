"""Telling that a file changed while a checkpoint was read, so that no load mixes two versions of it.

A tensor's place in a file is found when the checkpoint is opened, and its bytes are read much later. No file is held
open in between: a large checkpoint has thousands, and a descriptor would not protect against a write in place.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from megaroll.base.errors import CheckpointError


class PinnedFile(NamedTuple):
    """One version of a file."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # a copy can preserve the time of modification, but not this

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file, unbuffered. Raises CheckpointError at the end unless all that was read is of this version."""
        with open(self.path, "rb", buffering=0) as file:
            try:
                yield file
            finally:  # another version also explains whatever a parser raised
                if _pinned(self.path, os.fstat(file.fileno())) != self:
                    raise _changed(self.path)


def pin(path: Path) -> PinnedFile:
    """The version that `path` has now."""
    with open(path, "rb", buffering=0) as file:  # NFS refreshes what it has cached of a file only when it is opened
        return _pinned(path, os.fstat(file.fileno()))


@contextmanager
def unchanged(folder: Path, patterns: Iterable[str]) -> Iterator[None]:
    """Raise CheckpointError if a file that matches a pattern is replaced, rewritten or removed during the block.

    Around the opening of a checkpoint, this keeps the settings of one version from the weights of the next.
    """
    before = []
    for pattern in patterns:
        with suppress(OSError):  # the block reports a file that it cannot read
            before += [pin(path) for path in folder.glob(pattern)]
    yield
    for file in before:
        try:
            is_same = pin(file.path) == file
        except OSError:
            is_same = False
        if not is_same:
            raise _changed(file.path)


def _pinned(path: Path, status: os.stat_result) -> PinnedFile:
    return PinnedFile(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _changed(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} changed while it was read. It may be still being written; wait, and try again.")
