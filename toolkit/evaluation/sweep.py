"""Tasks over a run's checkpoints: what is left to do, and doing it."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from megaroll.base.errors import CheckpointError, InvalidInputError, MegarollError, UnsupportedError
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.megatron import runs, trainers
from megaroll.evaluation.iterations import Iteration, Selection, label, order
from megaroll.evaluation.publisher import Publisher
from megaroll.evaluation.store import Store
from megaroll.evaluation.sweep_model import SweepModel
from megaroll.evaluation.tasks import Task, digest

logger = logging.getLogger(__name__)

_CHECKPOINT_FILES = (".distcp", ".metadata", ".pt", ".bin", ".safetensors", "config.json", "metadata.json", ".yaml")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    source: str
    tokenizer: str | None
    tasks: Sequence[Task]
    store: Store
    model: SweepModel
    open_checkpoint: Callable[[Iteration], Checkpoint]
    announce: Callable[[Iteration, str], AbstractContextManager[object]]  # around a task at a checkpoint
    publisher: Publisher

    def run_one(self, iteration: Iteration) -> None:
        """A single checkpoint, whose damage is an error."""
        checkpoint = self.open_checkpoint(iteration)
        stamp = files_stamp(checkpoint.iteration_folder or checkpoint.path)
        self._evaluate(checkpoint.iteration, stamp, lambda: checkpoint)

    def run(self, selection: Selection) -> None:
        folders = self._folders()
        known = {*folders, *(iteration for iteration, _ in self.store.records)}  # training may have deleted some
        missing = [str(iteration) for iteration in selection.named if iteration not in known]
        if missing or not any(iteration in selection for iteration in known):
            present = ", ".join(map(str, list(folders)[-20:])) or "none"
            what = f"iteration {missing[0]}" if missing else "iteration that --iterations selects"
            raise InvalidInputError(f"{self.source} has no {what}; choose among those it has: {present}.")
        for iteration, folder in folders.items():
            if iteration in selection:
                self._attempt(iteration, files_stamp(folder))

    def watch(self, selection: Selection, poll_seconds: float, patience_seconds: float) -> None:
        """Until training has passed the selection, or has saved nothing for `patience_seconds`."""
        tried: dict[Iteration, object] = {}
        last_news, newest = time.monotonic(), None
        while True:
            folders = self._folders()
            finished = _newest_finished(folders)
            for iteration, folder in folders.items():
                # One that is incomplete although a later one is finished will stay so, and is reported.
                ready = finished is not None and order(iteration) <= order(finished)
                if ready and iteration in selection and tried.get(iteration) != self._glance(iteration, folder):
                    modified, stamp = _modified(folder), files_stamp(folder)
                    self._attempt(iteration, stamp)
                    tried[iteration] = stamp if iteration in self.store.failures else modified
                    last_news = time.monotonic()
            if finished != newest:
                last_news, newest = time.monotonic(), finished
            if finished is not None and order(finished) >= selection.last:
                return
            if time.monotonic() - last_news >= patience_seconds:
                return
            self.publisher.flush()
            time.sleep(min(poll_seconds, patience_seconds))

    def _glance(self, iteration: Iteration, folder: Path) -> object:
        """Any repair of a failed checkpoint counts. To look at all files of the others would load the file system."""
        return files_stamp(folder) if iteration in self.store.failures else _modified(folder)

    def _attempt(self, iteration: Iteration, stamp: str) -> None:
        def opened() -> Checkpoint:
            try:
                return self.open_checkpoint(iteration)
            except MegarollError as error:  # damaged settings look like a user's mistake
                raise CheckpointError(str(error)) from error

        self.store.failures.pop(iteration, None)
        try:
            self._evaluate(iteration, stamp, opened)
        except (CheckpointError, UnsupportedError) as error:
            logger.warning("Iteration %s is left out: %s", label(iteration), error)
            self.store.failures[iteration] = str(error)
            if self.store.records:
                self.publisher.changed()

    def _evaluate(self, iteration: Iteration, stamp: str, opened: Callable[[], Checkpoint]) -> None:
        if not (todo := [task for task in self.tasks if not self.store.is_done(iteration, task.name, stamp)]):
            return
        checkpoint = opened()
        checkpoint.architecture.require_text("evaluation")
        self.model.use(checkpoint, lambda: self._prepare(checkpoint))
        for task in todo:
            with self.announce(iteration, task.name):
                self.store.save(iteration, task.name, stamp, task.run(self.model))
            self.publisher.changed()

    def _prepare(self, checkpoint: Checkpoint) -> None:
        tokenizer = None
        if self.tokenizer is not None:
            try:
                tokenizer = checkpoint.load_tokenizer(self.tokenizer)
            except CheckpointError as error:  # no other iteration would fare better
                raise InvalidInputError(str(error)) from error
        elif any(task.needs_tokenizer for task in self.tasks):
            tokenizer = checkpoint.tokenizer_source.load()
        vocab_size = (checkpoint if tokenizer is None else checkpoint.with_tokenizer(tokenizer)).architecture.vocab_size
        for task in self.tasks:
            task.prepare(tokenizer, vocab_size)

    def _folders(self) -> dict[int | str, Path]:
        run = Path(self.source).expanduser()
        folders = runs.iteration_folders(run) or runs.iteration_folders(run / "checkpoints")
        if not folders and trainers.find_model(run) is not None:
            raise InvalidInputError(f"{self.source} is one model, not a run; leave out --iterations and --watch.")
        return folders


def _newest_finished(folders: dict[int | str, Path]) -> Iteration:
    return next((each for each in reversed(folders) if runs.is_complete(folders[each].parent, each)), None)


def _modified(folder: Path) -> int:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return 0


def files_stamp(folder: Path) -> str:
    """Changes when a checkpoint's files do."""
    states = []
    with suppress(OSError):  # training may be deleting it; opening it will tell
        for file in sorted(folder.rglob("*")):
            if file.name.endswith(_CHECKPOINT_FILES):
                states.append((file.relative_to(folder), file.stat().st_size, file.stat().st_mtime_ns))
    return digest(states)
