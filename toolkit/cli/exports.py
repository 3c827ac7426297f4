"""`generate`'s results in the format that the output's suffix names.

Only JSON lines can be appended to and resumed. So the rows go to `FILE.jsonl` first, and FILE is written at the end.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from megaroll import parquet
from megaroll.base.errors import InvalidInputError
from megaroll.base.writing import replacing
from megaroll.results_file import VERSION, ResultsFile, json_line

_CONVERTED = (".parquet", ".json", ".csv", ".tsv")
_NOT_WRITTEN = (
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".pq", ".orc"),
    *(".pkl", ".pickle", ".pt", ".npy", ".npz", ".h5", ".db", ".sqlite", ".html", ".xml", ".yaml", ".yml"),
)
# Any other column holds JSON text, since its shape differs from row to row.
_TYPES = {
    **dict.fromkeys(("index", "sample"), "int64"),
    **dict.fromkeys(("text", "finish_reason", "error", "reasoning", "content", "custom_id"), "string"),
    **dict.fromkeys(("tokens", "prompt_tokens"), "int64[]"),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), "double[]"),
}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() in _NOT_WRITTEN:
        raise InvalidInputError(f"Cannot write {path.suffix} files; end --output in .jsonl, {', '.join(_CONVERTED)}.")
    if path.suffix.lower() == ".parquet":
        parquet.require()


def open_results(path: Path, settings: Mapping[str, Any], **keywords: Any) -> ResultsFile:
    return (_Converted if path.suffix.lower() in _CONVERTED else ResultsFile)(path, settings, **keywords)


class _Converted(ResultsFile):
    def __init__(self, path: Path, settings: Mapping[str, Any], **keywords: Any) -> None:
        self._final = path.resolve()
        self._suffix = path.suffix.lower()
        lines = path.with_name(path.name + ".jsonl")
        old_record = path.with_name(path.name + ".run.json")
        if keywords["resume"] and old_record.exists() and not lines.exists() and path.is_file():
            # The first release wrote JSON lines under any name. They are copied, so a refusal loses nothing.
            for old, new in ((old_record, lines.with_name(lines.name + ".run.json")), (path, lines)):
                with replacing(new) as file, old.open("rb") as source:
                    file.writelines(source)
        if path.exists() and not path.is_file():
            raise InvalidInputError(f"{path} is not a regular file; name one, or leave out --output to print the rows.")
        is_resumed = keywords["resume"] and lines.exists()
        if path.exists() and path.stat().st_size and not (keywords["overwrite"] or is_resumed):
            raise InvalidInputError(
                f"{path} exists; pass --overwrite to replace it, or keep {lines.name} beside it to --resume."
            )
        super().__init__(lines, settings, **keywords)

    def start(self, chosen: Mapping[str, Any]) -> None:
        if not self.done:  # or a killed run would leave another run's results under our name
            self._final.unlink(missing_ok=True)
        super().start(chosen)

    def finish(self) -> None:
        super().finish()
        columns = list({name: None for row in self._rows() for name in row})
        with replacing(self._final, "repeat the command with --resume") as file:
            if self._suffix == ".parquet":
                rows = (_flat(row, _TYPES) for row in self._rows())
                parquet.write(file, rows, {name: _TYPES.get(name, "string") for name in columns}, VERSION)
            elif self._suffix == ".json":
                for number, row in enumerate(self._rows()):
                    file.write(((",\n" if number else "[\n") + json_line(row).rstrip()).encode())
                file.write(b"\n]\n")
            else:
                _write_table(file, self._rows(), columns, "," if self._suffix == ".csv" else "\t")

    def _rows(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as lines:
            yield from map(json.loads, lines)


def _flat(row: Mapping[str, Any], native: Iterable[str]) -> dict[str, Any]:
    return {
        name: value if name in native or value is None else json.dumps(value, ensure_ascii=False)
        for name, value in row.items()
    }


def _write_table(file: BinaryIO, rows: Iterable[Mapping[str, Any]], columns: Sequence[str], delimiter: str) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writeheader()
    scalars = [name for name, kind in _TYPES.items() if not kind.endswith("[]")]
    writer.writerows({name: _inert(cell) for name, cell in _flat(row, scalars).items()} for row in rows)
    text.detach()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run such a text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" \t\r\n").startswith(("=", "+", "-", "@")) else cell
