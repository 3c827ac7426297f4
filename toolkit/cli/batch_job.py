"""The steps that `generate` and `speak` share: check the input, skip finished rows, load the model, write results."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import typer

from megaroll.base.errors import InvalidInputError
from megaroll.cli import console, launch
from megaroll.cli.flags import ModelFlags
from megaroll.cli.output import Printer
from megaroll.cli.progress import Finished, Meter
from megaroll.results_file import ResultsFile

if TYPE_CHECKING:
    from megaroll.engines.text import TextEngine


class InputRow(Protocol):
    @property
    def error(self) -> str | None:
        """Why the row is malformed, if it is."""


Row = TypeVar("Row", bound=InputRow)


@dataclass(frozen=True)
class Plan(Generic[Row]):
    """Rank 0 makes this and broadcasts it, so only its machine needs the input and output files."""

    todo: dict[int, Row]  # by index in the input
    num_done: int  # rows that an earlier run completed
    chosen: dict[str, Any]  # the seed and the iteration, which a resumed run must repeat

    @property
    def num_rows(self) -> int:
        return self.num_done + len(self.todo)


def check_resume_flags(resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise InvalidInputError("Choose one of --resume and --overwrite.")


class BatchJob(ExitStack, Generic[Row]):
    """Use it in a `with` statement, which closes the results file and the engine.

    `prepare` checks the flags, and returns all rows of the input and the results file, if there is one. It runs only
    on rank 0 and in the launcher.
    """

    def __init__(self, model: ModelFlags, prepare: Callable[[], tuple[Sequence[Row], ResultsFile | None]]) -> None:
        super().__init__()
        self._model = model
        self._prepare = prepare
        self.file: ResultsFile | None = None  # always None on ranks other than 0

    def run_ranks(self) -> None:
        """In the launcher: report mistakes before any rank starts, then run the command on all ranks."""
        _, file = self._prepare()
        if file is not None:
            file.close()  # rank 0 needs the file's lock
        self._model.run_ranks()

    def plan(self) -> Plan[Row]:
        """Every rank must call this."""
        return launch.on_first_rank(self._make_plan)

    def load(self, plan: Plan[Row]) -> "TextEngine | None":
        """Every rank must call this. The model is not loaded if no row is left for it."""
        if all(row.error is not None for row in plan.todo.values()):
            return None
        return self.enter_context(self._model.load(**plan.chosen))

    def _make_plan(self) -> Plan[Row]:
        rows, self.file = self._prepare()
        if self.file is None:
            return Plan(dict(enumerate(rows)), 0, self._model.choose())
        self.callback(self.file.close)
        todo = {index: row for index, row in enumerate(rows) if index not in self.file.done}
        return Plan(todo, len(self.file.done), self.file.chosen or self._model.choose())


def drain(results: Iterable[object]) -> None:
    """On ranks other than 0: take part in every step of the engine, and write nothing."""
    for _ in results:
        pass


def write_results(results: Iterable[Finished], sink: ResultsFile | Printer, meter: Meter, plan: Plan[Row]) -> None:
    """Write each result as it finishes, then print a summary. The exit status is 1 if every row failed."""
    with meter:
        try:
            for finished in results:
                sink.write(finished.rows)
                meter.add(finished)
        except KeyboardInterrupt:
            if isinstance(sink, Printer):
                sink.finish()
            else:
                console.stderr.print("Interrupted. To complete the output, repeat the command with --resume.")
            raise
        sink.finish()
    console.stderr.print(meter.summary())
    if meter.num_failed == plan.num_rows:
        raise typer.Exit(1)
