"""Keeps a GPU busy while the host commits and schedules: the next decode step is launched before this one is read.

That step takes its tokens on the device. The scheduler hears of it only when its turn comes, and then only for the
sequences that still stand where it assumed. For the others it wrote a slot that nobody reads, and is ignored.
"""

from array import array

from megaroll.engines.scheduling.scheduler import Scheduler, Step
from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.step.model_input import StepPlan


class Lookahead:
    """Callers hold the scheduler's lock."""

    def __init__(self, scheduler: Scheduler, most: int) -> None:
        self._scheduler, self._most = scheduler, most  # sequences whose tokens can be drawn without waiting
        self._settled: tuple[int, int | None] | None = None

    def scheduled(self, step: Step) -> None:
        """The scheduler has just admitted all that it could."""
        self._settled = None if step.preempted else self._queue()

    def plan_after(self, plan: StepPlan) -> StepPlan | None:
        """The step after `plan`, if both only decode and the scheduler would add nothing."""
        scheduler, chunks = self._scheduler, plan.step.chunks
        if (
            plan.model_input.needs_processing
            or plan.model_input.multimodal
            or plan.scorings
            or plan.model_input.routes is not None
        ):
            return None
        if plan.model_input.masks is not None or (plan.model_input.batch.slots and any(map(_needs_its_token, chunks))):
            return None
        if not len(chunks) == len(plan.sample_slots) == len(scheduler.active_request_pool) or len(chunks) > self._most:
            return None
        if scheduler.waiting_request_pool and self._queue() != self._settled:
            return None
        if any(chunk.draft or chunk.end != len(chunk.sequence.tokens) for chunk in chunks):
            return None
        sample_slots = [slot for slot in plan.sample_slots if _goes_on(slot.sequence)]
        if not sample_slots or not all(self._reserve(slot.sequence) for slot in sample_slots):
            return None
        sequences = [slot.sequence for slot in sample_slots]
        step = Step([ScheduledChunk(each, len(each.tokens), len(each.tokens) + 1, []) for each in sequences])
        for sequence in sequences:
            sequence.tokens.append(0)  # stands in for the token that is being drawn
        try:
            ahead = StepPlan(step)
        finally:
            for sequence in sequences:
                sequence.tokens.pop()
        ahead.model_input.batch.feed = array("i", [slot.first_entry for slot in sample_slots])
        return ahead

    def adopt(self, ahead: StepPlan) -> bool:
        """Make `ahead` the scheduler's next step. Returns whether any of it is still wanted."""
        step = Step()
        for sequence, start, end, _ in ahead.step.chunks:
            if not sequence.finished and sequence.num_computed == start and len(sequence.tokens) == end:
                self._scheduler.take(sequence, step)
        ahead.step, ahead.sample_slots = step, [slot for slot in ahead.sample_slots if slot.sequence.in_flight]
        return bool(step.chunks)

    def _queue(self) -> tuple[int, int | None]:
        """While this stays the same, no seat has come free and no request has arrived."""
        return len(self._scheduler.active_request_pool), next(reversed(self._scheduler.waiting_request_pool), None)

    def _reserve(self, sequence: Sequence) -> bool:
        pool, index = self._scheduler.pool, len(sequence.tokens) // self._scheduler.limits.block_size
        if index == len(sequence.blocks):
            if not pool.num_available:
                return False
            sequence.blocks.append(pool.allocate())
        return pool.holders[sequence.blocks[index]] == 1


def _needs_its_token(chunk: ScheduledChunk) -> bool:
    """An adapter's embeddings and logits are made from the host."""
    adapter = chunk.sequence.request.decoding.adapter
    return adapter is not None and adapter.changes_tables


def _goes_on(sequence: Sequence) -> bool:
    request = sequence.request
    return len(request.generated_tokens) + 1 < request.decoding.max_tokens
