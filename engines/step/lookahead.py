"""Async scheduling: the next decode step is launched before this one is read, so a GPU stays busy while the host works.

That step takes its input tokens on the device. The scheduler is told of it one step later, and only for the sequences
that went on as assumed. For any other sequence the step wrote a KV slot that nobody reads, and its output is ignored.
"""

from array import array

from megaroll.engines.scheduling.scheduler import Scheduler, Step
from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.step.model_input import StepPlan


class Lookahead:
    """Callers hold the scheduler's lock."""

    def __init__(self, scheduler: Scheduler, max_sequences: int) -> None:
        self._scheduler = scheduler
        self._max_sequences = max_sequences  # for more, sampling has to wait for the host
        self._state_when_full: tuple[int, int | None] | None = None  # `_queue_state` when no more could be admitted

    def scheduled(self, step: Step) -> None:
        """The scheduler has just admitted all that it could."""
        self._state_when_full = None if step.preempted else self._queue_state()

    def plan_after(self, plan: StepPlan) -> StepPlan | None:
        """The step after `plan`, if both only decode and the scheduler would add nothing."""
        scheduler = self._scheduler
        chunks = plan.step.chunks
        model_input = plan.model_input
        if model_input.needs_processing or model_input.multimodal or plan.scorings:
            return None
        if model_input.wants_routes or model_input.masks is not None:
            return None
        if model_input.batch.slots and any(map(_needs_token_on_host, chunks)):
            return None
        all_sample = len(chunks) == len(plan.sample_slots) == len(scheduler.active_request_pool)
        if not all_sample or len(chunks) > self._max_sequences:
            return None
        if scheduler.waiting_request_pool and self._queue_state() != self._state_when_full:
            return None
        if any(chunk.draft or chunk.end != len(chunk.sequence.tokens) for chunk in chunks):
            return None
        sample_slots = [slot for slot in plan.sample_slots if _has_room_for_more(slot.sequence)]
        if not sample_slots or not all(self._reserve(slot.sequence) for slot in sample_slots):
            return None
        sequences = [slot.sequence for slot in sample_slots]
        step = Step([ScheduledChunk(each, len(each.tokens), len(each.tokens) + 1, []) for each in sequences])
        for sequence in sequences:
            sequence.tokens.append(0)  # stands in for the token that is being sampled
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
        ahead.step = step
        ahead.sample_slots = [slot for slot in ahead.sample_slots if slot.sequence.in_flight]
        return bool(step.chunks)

    def _queue_state(self) -> tuple[int, int | None]:
        """While this stays the same, no sequence slot has come free and no request has arrived."""
        return len(self._scheduler.active_request_pool), next(reversed(self._scheduler.waiting_request_pool), None)

    def _reserve(self, sequence: Sequence) -> bool:
        """Make sure that the sequence owns a block for its next position, without preempting another."""
        pool = self._scheduler.pool
        index = len(sequence.tokens) // self._scheduler.limits.block_size
        if index == len(sequence.blocks):
            if not pool.num_available:
                return False
            sequence.blocks.append(pool.allocate())
        return pool.holders[sequence.blocks[index]] == 1


def _needs_token_on_host(chunk: ScheduledChunk) -> bool:
    """An adapter that changes the embeddings or the logits is applied by the host, which needs the token."""
    adapter = chunk.sequence.request.decoding.adapter
    return adapter is not None and adapter.changes_tables


def _has_room_for_more(sequence: Sequence) -> bool:
    request = sequence.request
    return len(request.generated_tokens) + 1 < request.decoding.max_tokens
