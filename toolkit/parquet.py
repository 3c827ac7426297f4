"""Parquet files, through pyarrow: rows as the JSON values that the other formats give."""

import base64
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from megaroll.base.errors import InvalidInputError, one_line
from megaroll.base.extras import needing
from megaroll.lines import MAX_ROWS

_ROWS_PER_BATCH = 256
_ROWS_PER_GROUP = 4096


def require() -> Any:
    with needing("parquet"):
        import pyarrow.parquet

    return pyarrow


def read(path: Path) -> Iterator[dict[str, Any]]:
    pyarrow = require()
    if path.exists() and not path.is_file():
        raise InvalidInputError("it is not a regular file.")
    with path.open("rb") as data:
        try:
            file = pyarrow.parquet.ParquetFile(data)
            if file.metadata.num_rows > MAX_ROWS:
                raise InvalidInputError(f"it has more than {MAX_ROWS:,} rows; split it.")
            for batch in file.iter_batches(_ROWS_PER_BATCH, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    yield {name: _plain(value) for name, value in row.items()}
        except InvalidInputError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"it is not valid Parquet ({one_line(error)}); write it again.") from None


def write(file: BinaryIO, rows: Iterable[Mapping[str, Any]], types: Mapping[str, str], version: int) -> None:
    """`types` has each column's: one of Arrow's names, which ends in [] for a list."""
    pyarrow = require()

    def arrow_type(name: str) -> Any:
        return pyarrow.list_(arrow_type(name[:-2])) if name.endswith("[]") else pyarrow.type_for_alias(name)

    schema = pyarrow.schema({name: arrow_type(kind) for name, kind in types.items()}, {"megaroll": str(version)})
    rows = iter(rows)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes):  # how `datasets` stores a file
            return _plain(value["bytes"])
        # A struct has the keys of all rows, so one tool would get the others' parameters as nulls.
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
