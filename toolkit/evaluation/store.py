"""A sweep's output folder.

`figures/ITERATION/TASK.json` is written after that task's samples, and marks it as finished. `results.jsonl` and the
report are made from those records. `settings.json` says what they were computed with.
"""

import fcntl
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin
from urllib.parse import quote

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.base.writing import replace_file, writing
from megaroll.evaluation import grading
from megaroll.evaluation.iterations import Iteration, label, order
from megaroll.evaluation.tasks import Figure, Outcome, Sample, Task
from megaroll.results_file import DAMAGE, json_line

VERSION = 1
RECORD_VERSION = 2  # in version 1, the answers of --answers had another grader

_FOLDERS = ("figures", "samples")
_FILES = ("results.jsonl", "failures.jsonl", "report.html")
_START_OVER = "pass --overwrite to start over, or choose another --output."


@dataclass(frozen=True)
class Record:
    """A task's figures at one checkpoint. `stamp` tells whether that has been replaced since."""

    iteration: Iteration
    name: str
    stamp: str
    figures: list[Figure]
    version: int = RECORD_VERSION


class Results:
    """A sweep's folder, for reading. Answers of the first grader are graded again, in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = ""  # where runs are compared
        self.records: dict[tuple[Iteration, str], Record] = {}
        self.failures: dict[Iteration, str] = {}
        self.settings: dict[str, Any] = {}
        self._regraded: dict[tuple[Iteration, str], list[Sample]] = {}

    @classmethod
    def read(cls, folder: Path) -> "Results":
        if not (folder / "settings.json").is_file():
            raise InvalidInputError(f"{folder} has no settings.json; name the --output of `megaroll eval`.")
        results = cls(folder)
        results.settings = results._read_records()
        results._grade_again()
        return results

    def ordered(self) -> list[Record]:
        names = list(self.settings["tasks"])
        return sorted(self.records.values(), key=lambda record: (order(record.iteration), names.index(record.name)))

    def samples(self, record: Record) -> Iterator[dict[str, Any]]:
        """The record's samples. Yields nothing if the user has deleted them to save space."""
        if (record.iteration, record.name) in self._regraded:
            yield from map(vars, self._regraded[record.iteration, record.name])
        elif (path := self._path("samples", record.iteration, record.name)).exists():
            with path.open("rb") as lines, _reading(path):
                yield from (_fields(Sample, _parse(path, line)) for line in lines)

    def _path(self, kind: str, iteration: Iteration, name: str) -> Path:
        return self.folder / kind / label(iteration) / f"{quote(name, safe='')}.json{'l' * (kind == 'samples')}"

    def _read_records(self) -> dict[str, Any]:
        """Returns the stored settings, with only the tasks that have a record."""
        with _reading(settings := self.folder / "settings.json", _START_OVER):
            before = _parse(settings, settings.read_bytes())
        for path in sorted(self.folder.glob("figures/*/*.json")):
            with _reading(path):
                stored = _fields(Record, _parse(path, path.read_bytes(), RECORD_VERSION))
                figures = [Figure(**_fields(Figure, each)) for each in stored.pop("figures")]
                record = Record(**stored, figures=figures)
                if path != self._path("figures", record.iteration, record.name):
                    raise ValueError("it belongs elsewhere")
            self.records[record.iteration, record.name] = record
        finished = {name for _, name in self.records}
        with _reading(settings, _START_OVER):
            model = dict(before["model"])
            tasks = {name: dict(before["tasks"][name]) for name in finished}
            tasks = {name: tasks[name] | {"parts": list(map(str, tasks[name]["parts"]))} for name in finished}
            tasks = {name: tasks[name] for name in before["tasks"] if name in tasks}
        return {"version": VERSION, "model": model, "tasks": tasks}

    def _grade_again(self) -> None:
        for key, record in self.records.items():
            if record.version == 1 and (settings := self.settings["tasks"][record.name]).get("kind") == "answers":
                stored = list(self.samples(record))
                with _reading(self._path("samples", *key)):
                    outcome = grading.graded_again(record.figures, stored, settings)
                self.records[key] = Record(*key, record.stamp, outcome.figures)
                self._regraded[key] = outcome.samples


class Store(Results):
    def __init__(self, folder: Path, model: Mapping[str, Any], tasks: Sequence[Task], overwrite: bool = False) -> None:
        """Lock the folder, and refuse it if it holds results of other settings. Nothing is deleted before `save`."""
        super().__init__(folder)
        mine = {task.name: {**task.settings, "parts": task.parts} for task in tasks}
        self.settings = json.loads(json.dumps({"version": VERSION, "model": model, "tasks": mine}))
        self._started = False
        self._overwrite = overwrite
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / ".lock").open("w")
        try:
            self._take_lock()
            if not (folder / "settings.json").exists():
                self._refuse_foreign_files()
            elif not overwrite:
                self._resume()
            _refuse_repeats([*((task.name, task.parts) for task in tasks), *self._other_tasks(mine)])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def is_done(self, iteration: Iteration, name: str, stamp: str) -> bool:
        record = self.records.get((iteration, name))
        return record is not None and record.stamp == stamp

    def save(self, iteration: Iteration, name: str, stamp: str, outcome: Outcome) -> None:
        self._start()
        earlier = [(iteration, task) for task in self.settings["tasks"] if (iteration, task) in self.records]
        for key in [key for key in earlier if self.records[key].stamp != stamp]:
            self._path("figures", *key).unlink()  # its checkpoint has been replaced
            self._path("samples", *key).unlink(missing_ok=True)
            del self.records[key]
        record = Record(iteration, name, stamp, outcome.figures)
        self._write(record, outcome.samples)
        self.records[iteration, name] = record

    def publish(self, report: str) -> None:
        self._start()
        rows = ({"iteration": each.iteration, **vars(figure)} for each in self.ordered() for figure in each.figures)
        _write_lines(self.folder / "results.jsonl", rows)
        failures = ({"iteration": each, "error": self.failures[each]} for each in sorted(self.failures, key=order))
        _write_lines(self.folder / "failures.jsonl", failures)
        replace_file(self.folder / "report.html", [report.encode(errors="replace")])

    def _start(self) -> None:
        if self._started:
            return
        if self._overwrite:  # first, so that old results never lie beside new settings
            for name in _FILES:
                (self.folder / name).unlink(missing_ok=True)
            for name in _FOLDERS:
                if (self.folder / name).exists():
                    shutil.rmtree(self.folder / name)
        replace_file(self.folder / "settings.json", [json.dumps(self.settings, indent=2).encode(), b"\n"])
        self._started = True
        while self._regraded:
            key, samples = self._regraded.popitem()
            self._write(self.records[key], samples)

    def _write(self, record: Record, samples: Sequence[Sample]) -> None:
        key = record.iteration, record.name
        _write_lines(self._path("samples", *key), ({"iteration": record.iteration, **vars(each)} for each in samples))
        _write_lines(self._path("figures", *key), [asdict(record)])

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInputError(f"Another sweep is writing {self.folder}; wait for it, or stop it.") from None
        except OSError:
            pass  # a file system without locks

    def _refuse_foreign_files(self) -> None:
        for name in (*_FOLDERS, *_FILES):
            if (self.folder / name).exists():
                raise InvalidInputError(f"{self.folder} has {name}, but no settings.json; choose another --output.")

    def _resume(self) -> None:
        before = self._read_records()
        if self.records:
            self._refuse_change("", before["model"], self.settings["model"])
        for name in before["tasks"].keys() & self.settings["tasks"].keys():
            now = self.settings["tasks"][name]
            # The first release had no such choice, and its answers are about to be graded again.
            self._refuse_change(f" of {name}", {"math": now.get("math")} | before["tasks"][name], now)
        self.settings["tasks"] = before["tasks"] | self.settings["tasks"]
        self._grade_again()

    def _other_tasks(self, mine: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
        return [(name, task["parts"]) for name, task in self.settings["tasks"].items() if name not in mine]

    def _refuse_change(self, whose: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        for name in now:
            if before.get(name) != now[name]:
                hashed = name in ("data", "definition", "parts")
                change = f"other {name}" if hashed else f"{name} {before.get(name)!r}, not {now[name]!r}"
                raise InvalidInputError(f"{self.folder} has results{whose} with {change}; repeat that, {_START_OVER}")


def _refuse_repeats(tasks: Iterable[tuple[str, list[str]]]) -> None:
    owners: dict[str, str] = {}
    for name, parts in tasks:
        for part in dict.fromkeys([name, *parts]):
            if part in owners:
                raise InvalidInputError(
                    f"{part} would be reported twice, by {owners[part]} and by {name}; leave one out, or rename a file."
                )
            owners[part] = name


@contextmanager
def _reading(path: Path, remedy: str = "delete it, and repeat the command.") -> Iterator[None]:
    try:
        yield
    except DAMAGE:
        raise InvalidInputError(f"{path} is damaged; {remedy}") from None


def _parse(path: Path, data: bytes, newest: int = VERSION) -> dict[str, Any]:
    content = json.loads(data)
    checks.format_version(path, content["version"], newest)
    return content


def _fields(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a dataclass, if each has its field's type."""
    values = {field.name: stored[field.name] for field in fields(kind)}
    for field in fields(kind):
        value = values[field.name]
        origin = get_origin(field.type)
        expected: Any = origin if origin in (dict, list) else field.type
        if type(value) is int and isinstance(0.0, expected):  # JSON has one kind of number
            value = float(value)
        if not isinstance(value, expected) or (isinstance(value, float) and not math.isfinite(value)):
            raise TypeError(field.name)
    return values


def _write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, (json_line({"version": VERSION} | _plain(row)).encode(errors="replace") for row in rows))


def _plain(value: Any) -> Any:
    """Convert a value to what strict JSON can hold. A task's own metrics may be of any type."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
