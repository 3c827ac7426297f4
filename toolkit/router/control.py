"""Control calls: fanned out to the workers that are up, and replayed to those that missed them."""

import asyncio
import time
from collections.abc import Collection
from typing import Any

from megaroll.router import journal
from megaroll.router.consensus import Consensus
from megaroll.router.journal import Applied, Call, Change
from megaroll.router.prefix_tree import PrefixTree
from megaroll.router.worker import LOST, Reply, Worker, cause_of
from megaroll.web.bodies import HttpError, error_body, parse_object, read_body

_CALL_SECONDS = 1800.0
_SECONDS_BETWEEN_REPLAYS = 10.0
_EMPTYING_ROUTES = (
    "/update_weights_from_disk",
    "/reset_prefix_cache",
    "/flush_cache",
    "/sleep",
    "/release_memory_occupation",
)

Outcome = Reply | str  # a string says why there was no reply


class Control:
    """A worker is ready only while it has every change in the journal, and agrees with the consensus."""

    def __init__(self, workers: Collection[Worker], tree: PrefixTree) -> None:
        self._workers = workers
        self._tree = tree
        self._journal: Applied = {}
        self._changing = asyncio.Lock()  # so that all workers get the changes in one order
        self._num_changes = 0
        self.consensus = Consensus(workers, self._journal)

    @property
    def epoch(self) -> int | None:
        """It differs after each change. It is None during one, when the workers disagree for a good reason."""
        return None if self._changing.locked() else self._num_changes

    async def fan_out(self, call: Call) -> tuple[int, dict[str, Any]]:
        """Send the call to all workers. Returns the status and the body of the combined response."""
        fields = await read_body(call.body, parse_object)
        change = journal.change_of(call, fields)
        if change is None:
            return await self._send_to_all(call, None)
        async with self._changing:
            self._num_changes += 1
            return await self._send_to_all(call, change)

    async def catch_up(self, worker: Worker) -> None:
        """Replay the changes that a worker has missed. It ends up ready, or else stale."""
        while True:
            async with self._changing:
                changes = journal.missing(self._journal, worker.applied)
            if worker.state != "catching-up":
                return
            if not changes:
                reason = self.consensus.why_stale(worker)
                return worker.become("stale" if reason else "ready", reason)
            for change in changes:
                outcome = await _send(worker, change.call, change)
                if worker.state != "catching-up":
                    return
                if change.is_undo and isinstance(outcome, Reply) and _has_nothing_to_undo(change, outcome):
                    _note(worker, change)
                elif not _succeeded(outcome):
                    worker.replay_time = time.monotonic() + _SECONDS_BETWEEN_REPLAYS
                    if change.is_undo:
                        worker.applied[change.slot] = None  # unknown: an earlier 404 may have been for the other API
                    return worker.become("stale", f"replaying {change.call.path} failed ({outcome})")

    async def _send_to_all(self, call: Call, change: Change | None) -> tuple[int, dict[str, Any]]:
        ready = [worker for worker in self._workers if worker.state == "ready"]
        # Stale workers get the call too: if the files of their replay are gone, only a newer call can repair them.
        targets = ready + [worker for worker in self._workers if worker.state == "stale"]
        if not targets:
            raise HttpError(503, "No worker is up to take this call; see GET /workers, and try again.")
        outcomes = dict(zip(targets, await asyncio.gather(*(_send(w, call, change) for w in targets)), strict=True))
        taken = [outcome for outcome in outcomes.values() if isinstance(outcome, Reply) and outcome.succeeded]
        if taken and call.path in _EMPTYING_ROUTES:
            self._tree.clear()
        if change:
            if taken:
                self._remember(change, {w: o for w, o in outcomes.items() if isinstance(o, Reply) and o.succeeded})
            self.consensus.update()
            for worker in self._workers:
                worker.replay_time = 0.0
                if worker.state == "ready" and journal.missing(self._journal, worker.applied):
                    worker.become("stale", f"{call.path} went differently here ({outcomes.get(worker)})")

        rows = [_row(worker, outcomes.get(worker)) for worker in dict.fromkeys([*targets, *self._workers])]
        failed = [worker for worker in (ready if taken else targets) if not _succeeded(outcomes[worker])]
        if not failed:
            return 200, _merged([reply.fields() for reply in taken]) | {"workers": rows}
        statuses = {outcome.status if isinstance(outcome, Reply) else 502 for outcome in outcomes.values()}
        status = statuses.pop() if len(statuses) == 1 and min(statuses) >= 400 else 502
        message = (
            f"{call.path} failed on {len(failed)} of {len(targets)} workers, first on {failed[0].url} "
            f"({outcomes[failed[0]]}); `workers` has each answer."
        )
        return status, error_body(status, message) | {"success": False, "message": message, "workers": rows}

    def _remember(self, change: Change, replies: dict[Worker, Reply]) -> None:
        """Journal the change. A worker whose weight version differs from the first reply's will get it replayed."""
        versions = {worker: reply.fields().get("weight_version") for worker, reply in replies.items()}
        first = next(iter(versions.values()))
        change = journal.with_version(change, parse_object(change.call.body), first)
        journal.note(self._journal, change)
        for worker, version in versions.items():
            if version in (first, None):
                journal.note(worker.applied, change)


async def _send(worker: Worker, call: Call, change: Change | None) -> Outcome:
    try:
        reply = await worker.ask(call, _CALL_SECONDS)
    except LOST as error:
        if change:
            worker.applied[change.slot] = None
        return cause_of(error)
    if change and reply.succeeded:
        _note(worker, change)
        worker.breaker.close()  # the call may have woken it, or repaired its weights
    return reply


def _note(worker: Worker, change: Change) -> None:
    journal.note(worker.applied, change)
    worker.inventory.versions.pop(change.slot, None)  # unknown until its next check


def _succeeded(outcome: Outcome) -> bool:
    return isinstance(outcome, Reply) and outcome.succeeded


def _has_nothing_to_undo(change: Change, reply: Reply) -> bool:
    return reply.status in (404, 405) or (change.slot[0] == "adapter" and reply.status == 400)


def _merged(answers: list[dict[str, Any]]) -> dict[str, Any]:
    """The first answer, with a flag such as is_paused true if it is in any."""
    return answers[0] | {name: True for answer in answers for name, value in answer.items() if value is True}


def _row(worker: Worker, outcome: Outcome | None) -> dict[str, Any]:
    row = {"url": worker.url, "state": worker.state, "success": outcome is not None and _succeeded(outcome)}
    if isinstance(outcome, Reply):
        return row | {"status": outcome.status, "body": outcome.value()}
    return row | {"status": None, "body": outcome or "not sent, since the worker is out of service"}
