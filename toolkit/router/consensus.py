"""The model, weights and adapters that the workers should serve, judged from what they report."""

from collections.abc import Collection

from megaroll.router import inventory
from megaroll.router.inventory import Model, Version
from megaroll.router.journal import WEIGHTS, Applied, Slot
from megaroll.router.worker import Worker


class Consensus:
    """A worker that is down counts with its last report, so that its absence lets no stale or foreign worker in."""

    def __init__(self, workers: Collection[Worker], journal: Applied) -> None:
        self._workers = workers
        self._journal = journal
        self._model = Model()
        self._newest: dict[Slot, str] = {}

    def update(self) -> None:
        """Call it after any worker's inventory has changed. It takes the workers that now disagree out of service."""
        self._model = inventory.commonest_model((worker.inventory.model for worker in self._workers), self._model)
        versions: dict[Slot, list[Version]] = {}
        for worker in self._workers:
            if not worker.inventory.model.differs_from(self._model):
                for slot, version in worker.inventory.versions.items():
                    # A worker that missed a control call has no say, since the call may have been a rollback.
                    if worker.applied.get(slot) is self._journal.get(slot):
                        versions.setdefault(slot, []).append(version)
        self._newest = {slot: inventory.newest(slot, reported) for slot, reported in versions.items()}
        for worker in self._workers:
            if worker.state != "down" and (reason := self.why_foreign(worker)):
                worker.become("foreign", reason)
            elif worker.state == "ready" and (reason := self.why_stale(worker)):
                worker.become("stale", reason)

    def why_foreign(self, worker: Worker) -> str | None:
        if worker.inventory.model.differs_from(self._model):
            return f"it serves {worker.inventory.model}, but this router's model is {self._model}"
        return None

    def why_stale(self, worker: Worker) -> str | None:
        for slot, version in worker.inventory.versions.items():
            newest = self._newest.get(slot, version.label)
            if newest == version.label:
                continue
            if slot == WEIGHTS:
                return (
                    f"it has weight version {version.label!r:.80}, but another worker has {newest!r:.80}; "
                    "send the update through the router"
                )
            return f"another worker has a newer adapter {slot[1]!r:.80}; load it through the router, with load_inplace"
        return None
