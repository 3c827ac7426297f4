"""`megaroll compare`."""

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megaroll.base.errors import InvalidInputError
from megaroll.base.writing import replace_file
from megaroll.cli import console

if TYPE_CHECKING:
    from megaroll.evaluation.store import Results

_NOT_COMPARED = ("parts", "data", "definition")


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="BASELINE RUN...", help="Output folders of `megaroll eval`.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a report.")] = None,
) -> None:
    """Compare evaluated runs with a baseline, sample by sample."""
    if len({folder.resolve() for folder in folders}) < max(2, len(folders)):
        raise InvalidInputError("Name two or more different folders, the baseline first.")
    if output is not None and output.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError("The report is a web page; end --output in .html.")
    from megaroll.cli import eval_output
    from megaroll.evaluation.report import Report
    from megaroll.evaluation.store import Results

    runs = list(map(Results.read, folders))
    paths = [folder.resolve() for folder in folders]
    are_distinct = len({path.name for path in paths}) == len(paths)
    for run, path in zip(runs, paths, strict=True):
        run.name = path.name if are_distinct else os.path.relpath(path, os.path.commonpath(paths))
    notes = _matched(runs) + _without_losses_of_other_tokens(runs)
    for run in runs:
        if not run.records:
            raise InvalidInputError(" ".join([f"{run.folder} has no results to compare; evaluate it again.", *notes]))
    report = Report(*runs, notes=notes)
    if output is not None:
        replace_file(output, [report.html().encode(errors="replace")])
    for note in notes:
        console.stderr.print(console.printable(note))
    with console.results_stream() as stream:
        eval_output.print_tables(report.curves, stream)


def _matched(runs: list["Results"]) -> list[str]:
    """Drop the tasks whose questions are not those of the first run that has the task. Returns what differs."""
    notes = []
    first: dict[str, Results] = {}
    for run in runs:
        for task, ours in run.settings["tasks"].items():
            reference = first.setdefault(task, run)
            theirs = reference.settings["tasks"][task]
            if any(ours.get(name) != theirs.get(name) for name in ("kind", "data", "limit")):
                notes.append(f"{task} of {run.name} is left out, since it had other data than in {reference.name}.")
                run.records = {key: record for key, record in run.records.items() if record.name != task}
                continue
            if ours.get("definition") != theirs.get("definition"):
                notes.append(f"{task} had another definition in {run.name} than in {reference.name}.")
            ours = ours | {"max_length": run.settings["model"].get("max_length")}
            theirs = theirs | {"max_length": reference.settings["model"].get("max_length")}
            for name in sorted({*ours, *theirs} - {*_NOT_COMPARED}):
                if (ours.get(name) or None) != (theirs.get(name) or None):
                    values = f"{ours.get(name)!r} in {run.name}, and {theirs.get(name)!r} in {reference.name}"
                    notes.append(f"{task} had {name} {values}.")
    return notes


def _without_losses_of_other_tokens(runs: list["Results"]) -> list[str]:
    """A loss per token means nothing beside that of another tokenizer. Leaves those tasks their bits per byte."""
    densities: dict[str, list[float]] = {}  # tokens per byte, times a constant
    for record in (record for run in runs for record in run.records.values()):
        values = {figure.metric: figure.value for figure in record.figures}
        if (loss := values.get("loss")) and (bits := values.get("bits_per_byte")):
            densities.setdefault(record.name, []).append(bits / loss)
    tasks = [task for task, found in densities.items() if not math.isclose(min(found), max(found), rel_tol=1e-12)]
    for run in runs:
        for key, record in run.records.items():
            if record.name in tasks:
                kept = [figure for figure in record.figures if figure.metric == "bits_per_byte"]
                run.records[key] = dataclasses.replace(record, figures=kept)
    return [f"The runs' tokenizers split {task} differently, so only its bits per byte are compared." for task in tasks]
