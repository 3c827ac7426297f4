"""What `megaroll eval` shows: its progress, and the tables of figures."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from megaroll.cli.console import printable, stderr
from megaroll.cli.progress import SECONDS_BETWEEN_LINES, progress_bar
from megaroll.evaluation import curves
from megaroll.evaluation.curves import Checkpoint, Curve, Curves
from megaroll.evaluation.iterations import Iteration

if TYPE_CHECKING:
    from megaroll.evaluation.sweep_model import SweepModel

_WIDTH_IN_A_FILE = 1000


@contextmanager
def progress(model: "SweepModel", iteration: Iteration, task: str) -> Iterator[None]:
    """A bar on a terminal, a line now and then in a log, and a line at the end."""
    title = printable(task if iteration is None else f"Iteration {iteration}, {task}")
    bar = progress_bar("requests")
    start = time.monotonic()
    row = bar.add_task(title, total=None)
    last_line = start

    def show(num_done: int, count: int) -> None:
        nonlocal last_line
        bar.update(row, completed=num_done, total=count)
        if not stderr.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            stderr.print(f"{title}: {num_done:,} of {count:,} requests")

    model.on_progress = show
    bar.start()
    try:
        yield
    finally:
        bar.live.stop()
    stderr.print(f"{title}: done in {time.monotonic() - start:.1f} s")


def print_tables(figures: Curves, stream: TextIO) -> None:
    """Print a table for each task. Subtasks that a group aggregates appear only in the files."""
    width = None if stream.isatty() else _WIDTH_IN_A_FILE
    console = Console(file=stream, width=width, markup=False, emoji=False, highlight=False)
    tasks = figures.by_task()
    baselines = figures.baselines() if len(figures.runs) > 1 else {}
    has_mark = False
    for task, every in tasks.items():
        if not (shown := [curve for curve in every if curve.group is None]):
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for title in ("checkpoint" if baselines else "iteration", *(f"{printable(each.metric)}  " for each in shown)):
            table.add_column(title, justify="right", overflow="fold")
        for each in curves.checkpoints_of(shown):
            table.add_row(printable(str(each)), *(_cell(curve, each, baselines.get(each)) for curve in shown))
            has_mark |= any(curve.is_best(each) for curve in shown)
        console.print(printable(task), style="bold")
        console.print(table, "", sep="")
    if (verdict := curves.verdict(tasks)) is not None:
        legend = " A * marks a value that is clearly better than all others." if has_mark else ""
        console.print(printable(f"{verdict}{legend}"))


def _cell(curve: Curve, checkpoint: Checkpoint, baseline: Checkpoint | None) -> str:
    text = curve.text(checkpoint) + (" *" if curve.is_best(checkpoint) else "  ")
    return (
        text if (gap := curve.difference(checkpoint, baseline)) is None else f"{text}\n{curves.difference_text(gap)}  "
    )
