"""report.html: one page that needs no other file and no network."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2

from megaroll import __version__
from megaroll.evaluation import chart, curves
from megaroll.evaluation.changes import Changes
from megaroll.evaluation.iterations import label, order
from megaroll.evaluation.store import VERSION, Results


class Report:
    def __init__(self, *runs: Results, notes: Sequence[str] = ()) -> None:
        """Of several runs, the first is the baseline."""
        self.curves = curves.Curves(*runs)
        self._changes = Changes(*runs)
        self._notes = notes
        files = resources.files("megaroll.evaluation")
        self._script = files.joinpath("report.js").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        self._template = environment.from_string(files.joinpath("report.html").read_text(encoding="utf-8"))

    def html(self) -> str:
        runs = self.curves.runs
        tasks = self.curves.by_task()
        return self._template.render(
            version=VERSION,
            megaroll_version=__version__,
            runs=runs,
            notes=self._notes,
            tasks=tasks,
            checkpoints=curves.checkpoints_of(curve for each in tasks.values() for curve in each),
            baselines=self.curves.baselines(),
            verdict=curves.verdict(tasks),
            failures=sorted(runs[0].failures.items(), key=lambda failure: order(failure[0])),
            changes=self._changes.tasks(),
            script=self._script,
            script_hash=base64.b64encode(hashlib.sha256(self._script.encode()).digest()).decode(),
            chart=chart,
            label=label,
            difference_text=curves.difference_text,
        )
