"""The steps that `generate` and `speak` share: check the input, skip finished rows, load the model, write results."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import typer

from megaroll.base.errors import InvalidInputError
from megaroll.cli import console, launch
from megaroll.cli.flags import ModelFlags
from megaroll.cli.output import Printer
from megaroll.cli.progress import Finished, Meter
from megaroll.cli.spool import ROWS_PER_CHUNK, Spool
from megaroll.results_file import ResultsFile
from megaroll.rows import InputRow

if TYPE_CHECKING:
    from megaroll.engines.text import TextEngine

logger = logging.getLogger(__name__)

_MAX_ROW_WARNINGS = 10


Row = TypeVar("Row", bound=InputRow)


@dataclass(frozen=True)
class Plan:
    """Rank 0 makes this and broadcasts it, so only its machine needs the input and output files."""

    num_rows: int
    num_done: int  # rows that an earlier run completed
    num_malformed: int
    chosen: dict[str, Any]  # the seed and the iteration, which a resumed run must repeat

    @property
    def num_todo(self) -> int:
        return self.num_rows - self.num_done


def check_resume_flags(resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise InvalidInputError("Choose one of --resume and --overwrite.")


class BatchJob(ExitStack, Generic[Row]):
    """Use it in a `with` statement, which closes the results file and the engine.

    `read` checks the flags, and returns the rows of the input. Given them, `open_results` returns the results file, if
    there is one. Both run only on rank 0 and in the launcher.
    """

    _rows: Spool[Row]  # only on rank 0

    def __init__(
        self,
        model: ModelFlags,
        read: Callable[[], Iterable[Row]],
        open_results: Callable[[Spool[Row]], ResultsFile | None],
    ) -> None:
        super().__init__()
        self._model = model
        self._read = read
        self._open_results = open_results
        self.file: ResultsFile | None = None  # always None on ranks other than 0
        self.in_flight: dict[int, Row] = {}  # on rank 0, by index; whoever writes a row's result removes the row

    def run_ranks(self) -> None:
        """In the launcher: report mistakes before any rank starts, then run the command on all ranks."""
        self._prepare()
        self.close()  # rank 0 needs the results file's lock
        self._model.run_ranks()

    def plan(self) -> Plan:
        """Every rank must call this."""
        self._ranks = self.enter_context(launch.joined(self._model.timeout_seconds))
        return launch.on_first_rank(self._make_plan, self._ranks)

    def load(self, plan: Plan) -> "TextEngine | None":
        """Every rank must call this. The model is not loaded if no row is left for it."""
        if plan.num_malformed == plan.num_todo:
            return None
        return self.enter_context(self._model.load(**plan.chosen))

    def malformed(self, plan: Plan) -> Iterator[tuple[int, Row]]:
        """On rank 0: the rows that cannot run, with their indexes."""
        return itertools.islice(((index, row) for index, row in self._todo() if row.error), plan.num_malformed)

    def runnable(self) -> Iterator[tuple[int, Row]]:
        """The rows to run, with their indexes. Every rank must iterate in step, as rank 0 sends them in chunks."""
        remaining = ((index, row) for index, row in self._todo() if not row.error)
        while chunk := launch.on_first_rank(lambda: list(itertools.islice(remaining, ROWS_PER_CHUNK)), self._ranks):
            if launch.rank() == 0:
                self.in_flight.update(chunk)
            yield from chunk

    def _todo(self) -> Iterator[tuple[int, Row]]:
        for index, row in enumerate(self._rows):
            if self.file is None or index not in self.file.done:
                yield index, row

    def _prepare(self) -> None:
        self._rows = Spool(self._read())
        self.callback(self._rows.close)
        self.file = self._open_results(self._rows)
        if self.file is not None:
            self.callback(self.file.close)

    def _make_plan(self) -> Plan:
        self._prepare()
        num_malformed = 0
        for _, row in self._todo():
            num_malformed += bool(row.error)
            if row.error and num_malformed <= _MAX_ROW_WARNINGS:
                logger.warning("%s: %s", row.place, row.error)
        if num_malformed > _MAX_ROW_WARNINGS:
            logger.warning("%d more rows are malformed; the output names each.", num_malformed - _MAX_ROW_WARNINGS)
        if self.file is None:
            return Plan(len(self._rows), 0, num_malformed, self._model.choose())
        return Plan(len(self._rows), len(self.file.done), num_malformed, self.file.chosen or self._model.choose())


def drain(results: Iterable[object]) -> None:
    """On ranks other than 0: take part in every step of the engine, and write nothing."""
    for _ in results:
        pass


def write_results(results: Iterable[Finished], sink: ResultsFile | Printer, meter: Meter, plan: Plan) -> None:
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
