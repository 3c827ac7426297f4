"""A file of JSON lines that is written as results finish, and that a later run can complete.

The rows of one prompt are appended together. `FILE.run.json` holds the format's version and the run's settings.
"""

import errno
import fcntl
import json
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.base.writing import replace_file, writing

VERSION = 1
DAMAGE = (ValueError, LookupError, TypeError, OverflowError, RecursionError)  # What JSON of the wrong shape raises.
_START_OVER = "pass --overwrite to start over, or choose another --output."
_RESUME = "repeat the command with --resume"
# JSON allows these unescaped, but many readers split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False).translate(_LINE_BREAKS) + "\n"


class IndexSet(Set[int]):
    """A set of prompts' indexes, at a byte for each prompt of the input."""

    def __init__(self, flags: bytes = b"") -> None:
        self._flags = flags

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and 0 <= index < len(self._flags) and bool(self._flags[index])

    def __iter__(self) -> Iterator[int]:
        return (index for index, flag in enumerate(self._flags) if flag)

    def __len__(self) -> int:
        return len(self._flags) - self._flags.count(0)


class ResultsFile:
    """Construction only checks and reads. Nothing changes on disk before `start`."""

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any],
        *,
        resume: bool = False,
        overwrite: bool = False,
        counts: Sequence[int] = (),
    ) -> None:
        """`settings` is all that the rows depend on. It includes "num_prompts", and "n", the rows for each prompt.

        `counts` has each prompt's own "n", if they differ.
        """
        self._counts = counts
        self.path = path
        self.done = IndexSet()  # Prompts that an earlier run completed. Failed ones are tried again.
        self.chosen: dict[str, Any] = {}  # What that run chose for itself: its seed and its iteration.
        self._target = Path(os.path.realpath(path))
        self._record = self._target.with_name(self._target.name + ".run.json")
        self._settings = json.loads(json.dumps(settings))
        # Where each prompt's rows lie in the file. The size is 0 until it has some.
        self._offsets = array("q", [0]) * settings["num_prompts"]
        self._sizes = array("q", [0]) * settings["num_prompts"]
        self._file: BinaryIO | None = None

        if path.exists() and not path.is_file():
            raise InvalidInputError(f"{path} is not a regular file; name one, or leave out --output to print the rows.")
        if not self._target.parent.is_dir() or not os.access(self._target.parent, os.W_OK):
            raise InvalidInputError(f"Cannot write {path}: its folder is missing or read-only.")
        if not path.exists():
            return
        self._file = self._open()
        try:
            if resume and path.stat().st_size:
                self._read_record()
                self._scan(self._file)
            elif not overwrite and path.stat().st_size:
                raise InvalidInputError(f"{path} exists; pass --resume to complete it, or --overwrite to replace it.")
        except BaseException:
            self.close()
            raise

    def start(self, chosen: Mapping[str, Any]) -> None:
        self._file = self._file or self._create()
        # Truncate before writing the settings, so that old rows never lie beside new settings.
        self._file.truncate(max((offset + size for offset, size in self._spans()), default=0))
        record = {"version": VERSION, "settings": self._settings, "chosen": dict(chosen)}
        replace_file(self._record, [json.dumps(record, indent=2).encode(), b"\n"])

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Append all the samples of one prompt."""
        assert self._file is not None
        data = "".join(map(json_line, rows)).encode()
        descriptor = self._file.fileno()  # Unbuffered, so that closing has nothing left to fail at.
        offset = os.fstat(descriptor).st_size
        count = 0
        with writing(self.path, _RESUME):
            try:
                while count < len(data):
                    count += os.pwrite(descriptor, data[count:], offset + count)
            except OSError:
                with suppress(OSError):
                    os.ftruncate(descriptor, offset)
                raise
        self._offsets[rows[0]["index"]] = offset
        self._sizes[rows[0]["index"]] = len(data)

    def finish(self) -> None:
        """Put the rows in the order of the input."""
        assert self._file is not None
        descriptor = self._file.fileno()
        replace_file(self._target, (os.pread(descriptor, size, offset) for offset, size in self._spans()), _RESUME)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The offset and size of each finished prompt's rows, in the order of the input."""
        return ((offset, size) for offset, size in zip(self._offsets, self._sizes, strict=True) if size)

    def _create(self) -> BinaryIO:
        """Another run may have created the file since our checks, while the model was loading."""
        with writing(self.path):
            os.close(os.open(self._target, os.O_CREAT | os.O_WRONLY, 0o666))
        file = self._open()
        if os.fstat(file.fileno()).st_size:
            file.close()
            raise InvalidInputError(
                f"Another run wrote {self.path} while this one was starting; {_RESUME}, or choose another --output."
            )
        return file

    def _open(self) -> BinaryIO:
        with writing(self.path):
            file = self._target.open("r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # Anything else is a file system without locks.
                file.close()
                raise InvalidInputError(f"Another run is writing {self.path}; wait for it, or stop it.") from None
        return file

    def _read_record(self) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            checks.format_version(self._record, record["version"], VERSION)
            settings = dict(record["settings"])
            seed = record["chosen"]["random_seed"]
            iteration = record["chosen"]["iteration"]
            if iteration not in (None, "release"):
                checks.integer("iteration", iteration, 0)
            self.chosen = {"random_seed": checks.integer("random_seed", seed), "iteration": iteration}
        except (OSError, *DAMAGE):
            raise self._refusal(f"{self._record.name} is missing or damaged; {_START_OVER}") from None
        for name, now in self._settings.items():
            if (before := settings.get(name)) != now:
                change = "another input" if name in ("input", "num_prompts") else f"{name} {before!r}, not {now!r}"
                raise self._refusal(f"it was started with {change}; repeat that command, {_START_OVER}")

    def _scan(self, file: BinaryIO) -> None:
        """Find the prompts that have all their rows."""
        start = end = 0
        expected = None
        failed = False
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break  # A partial line, from a run that was killed.
            try:
                row = json.loads(line)
                index = checks.integer("index", row["index"], 0, self._settings["num_prompts"] - 1)
                sample = checks.integer("sample", row["sample"])
                reason = row["finish_reason"]
            except DAMAGE:
                raise self._refusal(f"line {number} is not a result; delete that line, {_START_OVER}") from None
            if sample == 0:
                start = end
                expected = (index, 0)
                failed = False
            end += len(line)
            failed = failed or reason in ("error", "abort")
            expected = (index, sample + 1) if expected == (index, sample) else None
            if expected == (index, self._counts[index] if self._counts else self._settings["n"]) and not failed:
                self._offsets[index] = start
                self._sizes[index] = end - start
        self.done = IndexSet(bytes(map(bool, self._sizes)))

    def _refusal(self, reason: str) -> InvalidInputError:
        return InvalidInputError(f"Cannot resume {self.path}: {reason}")
