"""Reads the rows of a text, JSON or CSV file, as people really save them."""

import csv
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_FILE_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64
MAX_TITLE_LINES = 20
MAX_QUOTING_ERRORS = 100  # Each may have scanned the rest of the file.

_NO_DELIMITER = "\x1f"
_SURROGATE = re.compile("[\ud800-\udfff]")
_OPENING_FENCE = re.compile(r"```\w*(?=\n)")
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


def field_key(name: str) -> str:
    """The form in which field names are compared: `Prompt Tokens` is `prompt_tokens`."""
    return re.sub(r"[\W_]", "", name).casefold()


def read_rows(path: Path, fields: Collection[str], encoding: str | None = None) -> list[Row]:
    """Return the rows that are not blank. A row that cannot be read carries an error; a file that cannot raises.

    Rows are expected to have one of `fields`. That is how a header is told from the titles above it.
    """
    suffix = path.suffix.lower()
    try:
        if suffix not in SUFFIXES:
            raise InvalidInputError(f"its name must end in one of {', '.join(SUFFIXES)}.")
        text = read_text(path, encoding)
        if suffix == ".txt":
            return [checked_row(place, line) for place, line in _filled_lines(text)]
        if suffix in (".csv", ".tsv"):
            return _csv_rows(text, fields)
        return _json_rows(text, fields, one_a_line=suffix != ".json")
    except InvalidInputError as error:
        raise InvalidInputError(f"Cannot read {path}: {error}") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None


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


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with its line ends normalized. Bytes that are not UTF-8 become surrogates."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(f"it is larger than {MAX_FILE_BYTES:,} bytes; split it.")
    if not path.is_file():
        raise InvalidInputError("it is not a regular file.")
    data = path.read_bytes()
    if (detected := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32"):  # from a byte order mark
        encoding = detected.removesuffix("-sig")
    try:
        # Stray bytes in UTF-8 become surrogates, which fail their row alone.
        text = data.decode(encoding or "utf-8", "surrogateescape" if encoding in (None, "utf-8") else "strict")
    except LookupError:
        raise InvalidInputError(f"{encoding!r} is not an encoding; try cp1252 or utf-16.") from None
    except UnicodeError:
        raise InvalidInputError(f"it is not valid {encoding}; save it as UTF-8.") from None
    if "\0" in text[:4]:
        raise InvalidInputError("it is not UTF-8 text; save it so, or name its --encoding, such as utf-16-le.")
    # Files joined end to end keep their marks at the starts of lines. DOS tools end a file with Ctrl-Z.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if (fence := _OPENING_FENCE.match(text)) and text.rstrip().endswith("\n```"):  # Pasted from Markdown.
        text = text[fence.end() :].rstrip().removesuffix("```")
    if text.count("\n") > MAX_ROWS:
        raise InvalidInputError(f"it has more than {MAX_ROWS:,} lines; split it.")
    return text


def _filled_lines(text: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(): it also splits at form feeds and Unicode separators, which belong to the text.
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, fields: Collection[str], one_a_line: bool) -> list[Row]:
    """Read one document or JSON lines. Each is often saved under the other's suffix."""
    try:
        document = _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        has_lines = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.lineno > 1
        if text.strip() and not one_a_line and not has_lines:
            raise InvalidInputError(f"it is not valid JSON ({error}).") from None
        return [parse_json(place, line.rstrip().removesuffix(",")) for place, line in _filled_lines(text)]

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
        return [checked_row(next(_filled_lines(text))[0], document)]
    if len(items) > MAX_ROWS:
        raise InvalidInputError(f"it has more than {MAX_ROWS:,} rows; split it.")
    return [checked_row(place, item) for place, item in zip(places, items, strict=True)]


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


def _csv_rows(text: str, fields: Collection[str]) -> list[Row]:
    if not text.strip():
        return []
    lines = text.split("\n")
    previous_limit = csv.field_size_limit(MAX_FILE_BYTES)  # checked_row applies our own.
    try:
        start, delimiter, header = _find_header(lines, fields)
        names = [name.strip() for name in header]
        rows = []
        for place, cells in _csv_records(lines, start + 1, delimiter):
            if isinstance(cells, str):
                rows.append(_error_row(place, cells, 'a quote is not closed, or not doubled (""); correct it.'))
            elif any(cell.strip() for cell in cells[len(names) :]):
                error = f"{len(cells)} cells under {len(names)} columns; put quotes around text with {delimiter!r}."
                rows.append(_error_row(place, delimiter.join(cells), error))
            elif any(cell.strip() for cell in cells) and (len(names) == 1 or cells != header):
                rows.append(checked_row(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
        return rows
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(lines: list[str], fields: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's index among the lines, its delimiter and its cells."""
    wanted = set(map(field_key, fields))
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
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


def _csv_records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str] | str]]:
    """Yield each record's cells, or its first line if its quoting is broken; reading then goes on from the next."""
    padded = f"{delimiter} " in lines[start - 1]  # As in "id, prompt".
    for _ in range(MAX_QUOTING_ERRORS + 1):
        rest = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=padded)
        first = start
        try:
            for cells in reader:
                yield f"line {first + 1}", cells
                first = start + reader.line_num
            return
        except csv.Error:
            yield f"line {first + 1}", lines[first]
            start = first + 1
    raise InvalidInputError(f"more than {MAX_QUOTING_ERRORS} rows have broken quotes, line {start} among them.")
