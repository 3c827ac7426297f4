"""report.html: one page that needs no other file and no network."""

import base64
import hashlib
from importlib import resources

import jinja2

from megaroll import __version__
from megaroll.evaluation import chart, curves
from megaroll.evaluation.changes import Changes
from megaroll.evaluation.iterations import label, order
from megaroll.evaluation.store import VERSION, Store


class Report:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._changes = Changes(store)
        files = resources.files("megaroll.evaluation")
        self._script = files.joinpath("report.js").read_text(encoding="utf-8")
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        self._template = environment.from_string(files.joinpath("report.html").read_text(encoding="utf-8"))

    def html(self) -> str:
        store = self._store
        tasks = curves.by_task(store.ordered())
        return self._template.render(
            version=VERSION,
            megaroll_version=__version__,
            settings=store.settings,
            tasks=tasks,
            iterations=curves.iterations_of(curve for each in tasks.values() for curve in each),
            best=curves.best_iteration(tasks),
            failures=sorted(store.failures.items(), key=lambda failure: order(failure[0])),
            changes=self._changes.tasks(),
            script=self._script,
            script_hash=base64.b64encode(hashlib.sha256(self._script.encode()).digest()).decode(),
            chart=chart,
            label=label,
        )
