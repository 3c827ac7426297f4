"""Reads the rows of a text, JSON, CSV or Parquet file, as people really save them."""

import csv
import itertools
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from megaroll import parquet
from megaroll.base.errors import InvalidInputError
from megaroll.lines import MAX_FILE_BYTES, MAX_ROWS, Line, joined, read_lines

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
MAX_TITLE_LINES = 20
MAX_QUOTING_ERRORS = 100  # Each may have scanned the rest of the file.

_NO_DELIMITER = "\x1f"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# Python writes NaN for a missing value. Rows are echoed into strict JSON, which has only null.
_JSON = json.JSONDecoder(
    strict=False,
    parse_constant=lambda _: None,
    parse_float=lambda digits: value if math.isfinite(value := float(digits)) else None,
)


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # Such as "line 7".
    value: Any  # A line of text, a JSON value, or a dict of CSV cells. With an error, an excerpt.
    error: str | None = None


class InputRow(Protocol):
    """What a command makes of a `Row`."""

    @property
    def place(self) -> str: ...

    @property
    def error(self) -> str | None:
        """Why the row is malformed, if it is."""


AnyRow = TypeVar("AnyRow", bound=InputRow)


def field_key(name: str) -> str:
    """The form in which field names are compared: `Prompt Tokens` is `prompt_tokens`."""
    return re.sub(r"[\W_]", "", name).casefold()


def cell(row: Any, *fields: str) -> Any:
    """The value of the first of `fields` that the row has, or None. `a.b` may name field b within field a."""
    cells = {field_key(name): value for name, value in row.items()} if isinstance(row, dict) else {}
    for field in fields:
        outer, dot, inner = field.partition(".")
        if field_key(field) in cells:
            return cells[field_key(field)]
        if dot and (within := cells.get(field_key(outer))) is not None:
            within = parse_json(outer, within).value if isinstance(within, str) else within  # a CSV cell
            if (value := cell(within, inner)) is not None:
                return value
    return None


def read_rows(path: Path, fields: Collection[str], encoding: str | None = None) -> list[Row]:
    return list(iter_rows(path, fields, encoding))


def iter_rows(path: Path, fields: Collection[str], encoding: str | None = None) -> Iterator[Row]:
    """Yield the rows that are not blank. A row that cannot be read carries an error; a file that cannot raises.

    Rows are expected to have one of `fields`. That is how a header is told from the titles above it.
    The file is read line by line, unless it is one JSON document.
    """
    suffix = path.suffix.lower()
    fields = [*fields, *(field.partition(".")[0] for field in fields if "." in field)]
    try:
        if suffix not in SUFFIXES:
            raise InvalidInputError(f"its name must end in one of {', '.join(SUFFIXES)}.")
        lines = read_lines(path, encoding)
        if suffix == ".parquet":
            yield from (checked_row(f"row {number}", row) for number, row in enumerate(parquet.read(path), 1))
        elif suffix == ".txt":
            yield from (checked_row(place, text) for place, text in _filled_lines(lines))
        elif suffix in (".csv", ".tsv"):
            yield from _csv_rows(lines, fields)
        else:
            yield from _json_rows(lines, fields, one_a_line=suffix != ".json")
    except InvalidInputError as error:
        raise InvalidInputError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None


def requiring_usable(rows: Iterable[AnyRow], path: Path, what: str) -> Iterator[AnyRow]:
    """Yield the rows, and raise after the last if all were malformed."""
    first = None
    any_usable = False
    for row in rows:
        first = first or row
        any_usable = any_usable or not row.error
        yield row
    if first is None:
        raise InvalidInputError(f"{path} holds no {what}.")
    if not any_usable:
        raise InvalidInputError(f"{path} has no usable row; {first.place}: {first.error}")


def checked_row(place: str, value: Any) -> Row:
    """A row of `value`, or an error row if it is past a limit or is not text."""
    level = [value]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str) else 1
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, str) and _SURROGATE.search(item):
                return _error_row(place, value, "the text is not valid UTF-8; save it so, or name its --encoding.")
        if size > MAX_ROW_CHARS:
            return _error_row(place, value, f"the row is longer than {MAX_ROW_CHARS:,} characters; shorten it.")
        if not below:
            return Row(place, value)
        level = below
    return _error_row(place, value, f"the row is nested more than {MAX_DEPTH} deep; flatten it.")


def parse_json(place: str, text: str) -> Row:
    try:
        return checked_row(place, _JSON.decode(text))
    except json.JSONDecodeError as error:
        return _error_row(place, text, f"not valid JSON ({error.msg}: column {error.colno}).")
    except (ValueError, RecursionError):
        return _error_row(place, text, "the JSON is nested too deep, or holds a number too long to read.")


def _error_row(place: str, value: Any, error: str) -> Row:
    excerpt = value if isinstance(value, str) else reprlib.repr(value)
    return Row(place, _SURROGATE.sub("\ufffd", excerpt[:1000]), error)


def _filled_lines(lines: Iterable[Line]) -> Iterator[tuple[str, str]]:
    return ((f"line {line.number}", line.text) for line in lines if line.text.strip())


def _json_rows(lines: Iterator[Line], fields: Collection[str], one_a_line: bool) -> Iterable[Row]:
    """Read one document or JSON lines. Each is often saved under the other's suffix."""
    lines, ahead = itertools.tee(lines)
    first_two = [text for _, text in itertools.islice(_filled_lines(ahead), 2)]
    del ahead  # or it would keep every line
    if len(first_two) == 2 and _is_json(first_two[0].rstrip().removesuffix(",") if one_a_line else first_two[0]):
        return _json_lines(lines)

    text = joined(lines)
    try:
        document = _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        has_lines = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.lineno > 1
        if text.strip() and not one_a_line and not has_lines:
            raise InvalidInputError(f"it is not valid JSON ({error}).") from None
        return _json_lines(_split(text))

    wanted = set(map(field_key, fields))

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and not wanted.isdisjoint(map(field_key, value))

    if isinstance(document, list) and (not one_a_line or "\n" in text.strip() or any(map(is_row, document))):
        items = document
        places = _item_places(text, len(document))
    elif isinstance(document, dict) and not is_row(document) and len(lists := _lists_in(document)) == 1:
        items = lists[0]  # A wrapper, such as {"data": [...]}.
        places = (f"item {number}" for number in range(1, len(items) + 1))
    else:
        return [checked_row(next(_filled_lines(_split(text)))[0], document)]
    if len(items) > MAX_ROWS:
        raise InvalidInputError(f"it has more than {MAX_ROWS:,} rows; split it.")
    return (checked_row(place, item) for place, item in zip(places, items, strict=True))


def _split(text: str) -> Iterator[Line]:
    # Not splitlines(): it also splits at form feeds and Unicode separators, which belong to the text.
    return (Line(number, line, "\n") for number, line in enumerate(text.split("\n"), 1))


def _is_json(text: str) -> bool:
    try:
        _JSON.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(lines: Iterable[Line]) -> Iterator[Row]:
    return (parse_json(place, text.rstrip().removesuffix(",")) for place, text in _filled_lines(lines))


def _lists_in(document: dict[str, Any]) -> list[list[Any]]:
    return [value for value in document.values() if isinstance(value, list)]


def _item_places(text: str, count: int) -> Iterator[str]:
    """Where each item of a valid JSON array starts."""
    line = 1
    start = 0
    end = text.index("[") + 1
    for number in range(1, count + 1):
        gap = _BETWEEN_ITEMS.match(text, end)
        assert gap is not None
        line += text.count("\n", start, gap.end())
        start = gap.end()
        end = _JSON.raw_decode(text, start)[1]
        yield f"line {line}, item {number}"


def _csv_rows(lines: Iterator[Line], fields: Collection[str]) -> Iterator[Row]:
    top = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    if not any(line.text.strip() for line in itertools.chain(top, lines)):
        return
    with _long_cells():
        start, delimiter, header = _find_header([line.text for line in top], fields)
    names = [name.strip() for name in header]
    for place, cells in _csv_records(itertools.chain(top[start + 1 :], lines), top[start], delimiter):
        if isinstance(cells, str):
            yield _error_row(place, cells, 'a quote is not closed, or not doubled (""); correct it.')
        elif any(cell.strip() for cell in cells[len(names) :]):
            error = f"{len(cells)} cells under {len(names)} columns; put quotes around text with {delimiter!r}."
            yield _error_row(place, delimiter.join(cells), error)
        elif any(cell.strip() for cell in cells) and (len(names) == 1 or cells != header):
            yield checked_row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})


@contextmanager
def _long_cells() -> Iterator[None]:
    """Lift the csv module's limit, which is the whole process's. `checked_row` applies our own."""
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(lines: list[str], fields: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's index among the lines, its delimiter and its cells."""
    wanted = set(map(field_key, fields))
    for index, line in enumerate(lines):
        splits = {
            delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in ",;\t|"
        }
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if wanted.isdisjoint(map(field_key, cells)):
                continue
            names = [cell.strip() for cell in cells if cell.strip()]
            if len(set(names)) < len(names):
                raise InvalidInputError(f"the header on line {index + 1} repeats a name; rename one of the columns.")
            # With one column, the header does not show the delimiter, and a comma in a row is part of its text.
            return index, delimiter if len(cells) > 1 else _NO_DELIMITER, cells
    raise InvalidInputError(f"it needs a header with a column named {' or '.join(fields)}.")


def _csv_records(lines: Iterator[Line], header: Line, delimiter: str) -> Iterator[tuple[str, list[str] | str]]:
    """Yield each record's cells, or its first line if its quoting is broken; reading then goes on from the next."""
    padded = f"{delimiter} " in header.text  # As in "id, prompt".
    record: list[Line] = []  # the lines that the reader has taken for its current record

    def texts(rest: Iterator[Line]) -> Iterator[str]:
        for line in rest:
            record.append(line)
            # In a quoted cell, the file's own line ending is a newline, and any other is part of the text.
            yield line.text + ("\n" if line.ending == header.ending else line.ending)

    for _ in range(MAX_QUOTING_ERRORS + 1):
        reader = csv.reader(texts(lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
        try:
            while True:
                record.clear()
                with _long_cells():
                    cells = next(reader, None)
                if cells is None:
                    return
                yield f"line {record[0].number}", cells
        except csv.Error:
            yield f"line {record[0].number}", record[0].text
            lines = itertools.chain(record[1:], lines)
    raise InvalidInputError(
        f"more than {MAX_QUOTING_ERRORS} rows have broken quotes, line {record[0].number} among them."
    )
