"""Reads a text file line by line, whatever its byte order mark and its line endings."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from megaroll.base.errors import InvalidInputError

MAX_FILE_BYTES = 2**30
MAX_ROWS = 5_000_000

_OPENING_FENCE = re.compile(r"```\w*")


class Line(NamedTuple):
    number: int
    text: str
    ending: str  # as in the file; the last line may have none


def read_text(path: Path, encoding: str | None) -> str:
    return joined(read_lines(path, encoding))


def joined(lines: Iterable[Line]) -> str:
    """The lines' text, with a newline for each line ending."""
    text = io.StringIO()
    text.writelines(line.text + "\n" if line.ending else line.text for line in lines)
    return text.getvalue()


def read_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    """A file past a limit raises before its first line. Bytes that are not UTF-8 become surrogates."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(f"it is larger than {MAX_FILE_BYTES:,} bytes; split it.")
    if not path.is_file():
        raise InvalidInputError("it is not a regular file.")
    with path.open("rb") as data:
        if (detected := json.detect_encoding(data.peek(4)[:4])) in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = detected  # from a byte order mark
        elif encoding is not None and _codec(encoding) in ("utf-16", "utf-32"):
            encoding = f"{_codec(encoding)}-le"  # the streaming decoders insist on a mark
        encoding = encoding or "utf-8"
        # Stray bytes in UTF-8 fail their row alone.
        errors = "surrogateescape" if _codec(encoding) in ("utf-8", "utf-8-sig") else "strict"
        try:
            with io.TextIOWrapper(data, encoding, errors, newline="") as file:
                _check(file)
                file.seek(0)
                yield from _without_fence(_lines(file))
        except UnicodeError:
            raise InvalidInputError(f"it is not valid {encoding}; save it as UTF-8.") from None


def _codec(encoding: str) -> str:
    """The one name of all its spellings."""
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # `lookup` also knows codecs that make no text, such as hex
        return codecs.lookup(encoding).name
    except LookupError:
        raise InvalidInputError(f"{encoding!r} is not an encoding; try cp1252 or utf-16.") from None


def _check(file: TextIO) -> None:
    if "\0" in file.read(4):
        raise InvalidInputError("it is not UTF-8 text; save it so, or name its --encoding, such as utf-16-le.")
    file.seek(0)
    num_lines = 0
    while block := file.read(1 << 20) + file.readline():
        num_lines += block.count("\n") + block.count("\r") - block.count("\r\n") - block.count("\r\r\n")
        if num_lines > MAX_ROWS:
            raise InvalidInputError(f"it has more than {MAX_ROWS:,} lines; split it.")


def _lines(file: TextIO) -> Iterator[Line]:
    number = 0
    current = file.readline().lstrip("\ufeff")
    while current:
        following = file.readline()
        if current.endswith("\r") and following == "\r\n":  # CRLF, written through a layer that adds the CR again
            current += following
            following = file.readline()
        number += 1
        text = current.rstrip("\r\n")
        ending = current[len(text) :]
        # Files joined end to end keep their marks at the starts of lines. DOS tools end a file with Ctrl-Z.
        text = text.removeprefix("\ufeff")
        yield Line(number, text if ending else text.removesuffix("\x1a"), ending)
        current = following


def _without_fence(lines: Iterator[Line]) -> Iterator[Line]:
    """Text that was pasted from Markdown may have brought its code fence along."""
    if (first := next(lines, None)) is None:
        return
    if _OPENING_FENCE.fullmatch(first.text):
        rest = list(lines)
        last = max((index for index, line in enumerate(rest) if line.text.strip()), default=None)
        if last is not None and rest[last].text.rstrip() == "```":
            first = first._replace(text="")
            del rest[last:]
        lines = iter(rest)
    yield first
    yield from lines
