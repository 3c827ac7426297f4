"""Writing a folder so that it appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megaroll.base.errors import CheckpointError, InvalidInputError


@contextmanager
def staged(dest: Path) -> Iterator[Path]:
    """A hidden folder beside `dest`, which takes its name if the block ends well. `dest` may be an empty folder."""
    dest = dest.resolve()
    staging = dest.with_name(f".partial-{uuid.uuid4().hex[:12]}")
    try:
        if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
            raise InvalidInputError(f"{dest} already exists; remove it or choose another place.")
        staging.mkdir(parents=True)
        yield staging
        for file in staging.rglob("*"):
            _flush(file)
        staging.rename(dest)
    except OSError as error:
        raise CheckpointError(f"Cannot write {dest}: {error.strerror or error}; check the space and rights.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
