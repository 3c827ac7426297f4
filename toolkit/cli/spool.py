"""The checked rows of a job's input, kept in a temporary file until their turn."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from megaroll.base.writing import writing

Row = TypeVar("Row")

ROWS_PER_CHUNK = 256
_BYTES_IN_MEMORY = 4 << 20  # a smaller input needs no file


class Spool(Generic[Row]):
    """Reads `rows` once, and can then be iterated many times. Changing the input file meanwhile harms no run."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (`close` closes it)
        self._offsets: list[int] = []  # of the chunks
        self._length = 0
        remaining = iter(rows)
        while chunk := list(itertools.islice(remaining, ROWS_PER_CHUNK)):
            self._offsets.append(self._file.tell())
            self._length += len(chunk)
            pickled = pickle.dumps(chunk)
            with writing(Path(tempfile.gettempdir()), "run it again, or set TMPDIR to another folder"):
                self._file.write(pickled)
                self._file.flush()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield from pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
