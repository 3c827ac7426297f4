"""Async scheduling: the next decode step is launched before this one is read, so a GPU stays busy while the host works.

That step takes its input tokens on the device. The scheduler is told of it one step later, and only for the sequences
that went on as assumed. Any other sequence has ended or been preempted: the step wrote a KV slot or a state that nobody
reads, and its output is ignored.
"""

import copy
import itertools
from array import array
from operator import itemgetter

import numpy as np

from megaroll.engines.scheduling.scheduler import Scheduler, Step
from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.step.model_input import ModelInput, StepPlan, decode_slots, send_new_blocks
from megaroll.engines.step.mtp import MtpInput
from megaroll.models.stages.batch import Batch, as_numpy
from megaroll.ops.sampler_types import NONE, LogitsEdits

_sequence_of = itemgetter(0)  # a `SampleSlot`


class Lookahead:
    """Callers hold the scheduler's lock."""

    def __init__(self, scheduler: Scheduler, max_sequences: int) -> None:
        self._scheduler = scheduler
        self._max_sequences = max_sequences  # for more, sampling has to wait for the host
        self._tokens_left = np.empty(0)  # that each entry of the newest step may sample after that one

    def plan_after(self, plan: StepPlan) -> StepPlan | None:
        """The step after `plan`, if it only decodes, and is the one that the scheduler would choose."""
        if not (plan.step.decodes or self._samples_all_on_device(plan)):
            return None
        scheduler = self._scheduler
        slots = plan.sample_slots
        metadata = plan.model_input.sampling_metadata
        feed = np.arange(len(slots), dtype=np.int32)
        if len(slots) < len(metadata):  # some ended while it ran ahead
            feed = np.array([slot.first_entry for slot in slots], np.int32)
        if not plan.step.decodes:
            self._tokens_left = np.array([_tokens_left(sequence) for sequence, _, _ in slots])
        tokens_left = self._tokens_left.take(feed)
        if np.count_nonzero(tokens_left) < len(slots):
            if scheduler.waiting_request_pool:
                return None  # another sequence may take the place of one that is about to end
            slots = list(itertools.compress(slots, tokens_left.tolist()))
            feed = feed[tokens_left > 0]
            tokens_left = tokens_left[tokens_left > 0]
        if not slots or scheduler.would_draft(len(slots)):
            return None
        metadata = metadata.take(feed)
        growing_rows = (metadata["position"] % scheduler.limits.block_size == 0).nonzero()[0].tolist()
        growing = [slots[row].sequence for row in growing_rows]
        if not scheduler.reserve_next_blocks(growing) or scheduler.would_admit():
            return None

        ahead = copy.copy(plan)
        ahead.step = Step()
        ahead.drafted_for = []
        ahead.sample_slots = slots if feed[-1] < len(feed) else decode_slots(map(_sequence_of, slots))
        self._tokens_left = tokens_left - 1
        _advance(plan, ahead, feed, metadata)
        batch = ahead.model_input.batch
        for sequence in growing:
            send_new_blocks(sequence, batch, plan.resident.table_width)
        if batch.state_writes and growing:
            as_numpy(batch.state_writes)[growing_rows] = scheduler.next_state_slots(growing)
        return ahead

    def adopt(self, ahead: StepPlan) -> bool:
        """Make `ahead` the scheduler's next step. Returns whether any of it is still wanted."""
        ahead.step = self._scheduler.take_decodes(map(_sequence_of, ahead.sample_slots))
        if len(ahead.step.decodes) < len(ahead.sample_slots):
            ahead.sample_slots = [slot for slot in ahead.sample_slots if slot.sequence.in_flight]
        return bool(ahead.step.decodes)

    def _samples_all_on_device(self, plan: StepPlan) -> bool:
        """Whether `plan` has one entry for each running sequence, and no next step needs its token on the host."""
        chunks = plan.step.chunks
        model_input = plan.model_input
        if model_input.needs_processing or model_input.multimodal or plan.scorings:
            return False
        if model_input.wanted_details or model_input.masks is not None:
            return False
        if model_input.batch.slots and any(map(_needs_token_on_host, chunks)):
            return False
        # Forks have entries but no row of their own, and draft tokens have rows but no slot.
        counts = len(plan.sample_slots), len(model_input.batch.outputs), len(model_input.sampling_metadata)
        return {len(chunks), *counts} == {len(self._scheduler.active_request_pool)} and len(
            chunks
        ) <= self._max_sequences


def _tokens_left(sequence: Sequence) -> int:
    """After the one that is being sampled."""
    request = sequence.request
    return request.decoding.max_tokens - len(request.generated_tokens) - 1


def _advance(plan: StepPlan, ahead: StepPlan, feed: np.ndarray, metadata: np.ndarray) -> None:
    """Fill in `ahead` as the entries `feed` of `plan`, one position on. `metadata` is a copy of those entries."""
    before = plan.model_input.batch
    last_tokens = as_numpy(before.outputs).take(metadata["row"])
    positions = _as_array(metadata["position"])
    position_ids = positions
    if before.position_ids != before.positions:
        position_ids = _as_array(as_numpy(before.position_ids)[last_tokens] + 1)
    rows = np.arange(len(feed), dtype=np.int32)
    batch = Batch(
        tokens=array("i", [0]) * len(feed),
        position_ids=position_ids,
        positions=positions,
        table_starts=_as_array(as_numpy(before.table_starts).take(last_tokens)),
        table_indexes=array("i"),
        outputs=_as_array(rows),
        length=int(metadata["position"].max()) + 1,
        feed=_as_array(feed),
    )
    if before.slots and (slots := as_numpy(before.slots)[last_tokens]).max() >= 0:
        batch.slots = _as_array(slots)
    if before.window_tables is not None:
        batch.window_tables = array("i")
    if before.state_writes:
        batch.state_reads = _as_array(as_numpy(before.state_writes)[last_tokens])
        batch.state_writes = batch.state_reads[:]
    metadata["row"] = rows
    metadata["position"] += 1
    ahead.model_input = ModelInput(
        batch=batch,
        sampling_metadata=metadata,
        needs_processing=[],
        edits=None,
        masks=None,
        multimodal=None,
        adapters={},
        wants_routes=plan.model_input.wants_routes,
        mtp=None,
    )
    if plan.model_input.mtp is not None:
        ahead.model_input.mtp = MtpInput(np.zeros_like(rows), rows.astype(np.int64), rows.astype(np.int64), [])
    if (edits := plan.model_input.edits) is not None:
        ahead.model_input.edits = _next_edits(edits.entries.take(feed), feed, ahead)


def _next_edits(entries: np.ndarray, feed: np.ndarray, ahead: StepPlan) -> LogitsEdits | None:
    """The device counts the token that it is sampling by itself."""
    has_penalty = entries["has_penalty"] != 0
    entries["feed"] = np.where(has_penalty, feed, NONE)
    for sequence in map(_sequence_of, itertools.compress(ahead.sample_slots, has_penalty.tolist())):
        sequence.num_counted = len(sequence.request.generated_tokens) + 1
    is_early = ahead.model_input.sampling_metadata["position"] < entries["first_stop"]
    entries["slot"][~(has_penalty | is_early | (entries["has_bias"] != 0))] = NONE
    return LogitsEdits(entries, [], []) if entries["slot"].max() >= 0 else None


def _as_array(values: np.ndarray) -> "array[int]":
    return array("i", values.tobytes())


def _needs_token_on_host(chunk: ScheduledChunk) -> bool:
    """An adapter that changes the embeddings or the logits is applied by the host, which needs the token."""
    adapter = chunk.sequence.request.decoding.adapter
    return adapter is not None and adapter.changes_tables
