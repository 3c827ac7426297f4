"""A scheduled step as the work that every rank is told, and the notes by which its answers are read."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megaroll.controllers import sampling
from megaroll.engines.scheduling.scheduler import Step
from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.step.multimodal import MultimodalInput
from megaroll.models.lora.slots import AdapterWeights
from megaroll.models.stages.stage import Batch
from megaroll.ops.adapters import NO_SLOT
from megaroll.ops.sampler_types import NONE


class ModelInput(NamedTuple):
    """All that a rank needs to run a step. With no tokens, it only serves the experts of other replicas."""

    batch: Batch
    draws: np.ndarray
    needs_processing: list[int]  # draws that the leader makes, from logits that it first edits
    routes: dict[int, np.ndarray] | None = None  # by layer; filled in if a request wants its routing
    placeholders: MultimodalInput | None = None
    masks: np.ndarray | None = None  # of the tokens that guided draws allow
    adapters: dict[int, AdapterWeights] | None = None  # by slot; the leader sends only those yet to be loaded
    modality: Any = None  # from a subclass of Plan, for its subclass of Runner


class Scoring(NamedTuple):
    sequence: Sequence
    positions: range
    first_draw: int


class SampleSlot(NamedTuple):
    """A sequence's next token is draw `first_draw`; each later draw stands if the draft was right so far."""

    sequence: Sequence
    first_draw: int
    draft: list[int]


@dataclass
class StepPlan:
    step: Step
    model_input: ModelInput = field(init=False)
    scorings: list[Scoring] = field(default_factory=list)
    sample_slots: list[SampleSlot] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._batch = Batch(block_copies=self.step.block_copies)
        self._draws: list[sampling.SamplingMetadata] = []
        self._needs_processing: list[int] = []
        self._placeholders = MultimodalInput()
        self._masks: list[np.ndarray] = []
        self._adapters: dict[int, AdapterWeights] = {}
        for chunk in self.step.chunks:
            offset = self._add_tokens(chunk)
            if chunk.sequence.to_score:
                self._add_scores(chunk, offset)
            if chunk.sequence.generates and chunk.end == len(chunk.sequence.tokens):
                self._add_sample_slots(chunk, offset)
        routed = any(chunk.sequence.request.routed_experts is not None for chunk in self.step.chunks)
        draws = sampling.as_array(self._draws)
        extras = self._placeholders or None, _stacked(self._masks) if self._masks else None, self._adapters
        self.model_input = ModelInput(self._batch, draws, self._needs_processing, {} if routed else None, *extras)

    def _add_tokens(self, chunk: ScheduledChunk) -> int:
        """Returns what to add to one of the piece's positions to get its place in the batch."""
        batch, (sequence, start, end, draft) = self._batch, chunk
        offset, stop = len(batch.tokens) - start, end + len(draft)
        batch.tokens.fromlist(sequence.tokens[start:end] + draft)
        batch.positions.extend(range(start, stop))
        batch.table_starts.fromlist([len(batch.tables)] * (stop - start))
        batch.tables.fromlist(sequence.blocks)
        batch.length = max(batch.length, stop)
        if placeholders := sequence.request.decoding.placeholders:
            self._placeholders.add(placeholders, range(start, stop), offset)
        if (adapter := sequence.request.decoding.adapter) is not None:
            assert adapter.slot is not None and adapter.active is not None
            self._adapters[adapter.slot] = adapter.active
            batch.slots.fromlist([NO_SLOT] * (start + offset - len(batch.slots)) + [adapter.slot] * (stop - start))
        elif batch.slots:
            batch.slots.fromlist([NO_SLOT] * (stop - start))
        return offset

    def _add_scores(self, chunk: ScheduledChunk, offset: int) -> None:
        scored, outputs = list(chunk.sequence.scored(chunk.start, chunk.end)), self._batch.outputs
        wanted = sorted({position for _, positions in scored for position in positions})
        rows = {position: row for row, position in enumerate(wanted, len(outputs))}
        outputs.fromlist([position + offset for position in wanted])
        for sequence, positions in scored:
            request = sequence.request
            targets = request.prompt_tokens + (request.decoding.continuation or [])
            self.scorings.append(Scoring(sequence, positions, len(self._draws)))
            self._draws += [
                sampling.metadata_to_score(request, rows[position], targets[position + 1]) for position in positions
            ]

    def _add_sample_slots(self, chunk: ScheduledChunk, offset: int) -> None:
        outputs, count = self._batch.outputs, 1 + len(chunk.draft)
        for sequence in (chunk.sequence, *chunk.sequence.forks):  # the samples of a prompt draw from one row
            first = len(self._draws)
            self.sample_slots.append(SampleSlot(sequence, first, chunk.draft))
            request, first_mask = sequence.request, len(self._masks)
            if (guide := request.decoding.guide) is not None:
                self._masks += guide.masks(request.generated_tokens, chunk.draft)
            for index in range(count):
                mask_row = NONE if guide is None else first_mask + index
                self._draws.append(
                    sampling.metadata_to_sample(request, len(outputs) + index, chunk.end + index, mask_row)
                )
            if sampling.needs_logits_processing(sequence.request):
                self._needs_processing += range(first, first + count)
        outputs.extend(range(chunk.end - 1 + offset, chunk.end - 1 + offset + count))


def _stacked(masks: list[np.ndarray]) -> np.ndarray:
    """An adapter's added tokens make some masks longer."""
    table = np.zeros((len(masks), max(map(len, masks))), np.uint32)
    for row, mask in zip(table, masks, strict=True):
        row[: len(mask)] = mask
    return table
