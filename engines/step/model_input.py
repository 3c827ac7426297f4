"""A scheduled step as the model input that every rank gets, and the leader's notes for reading its output."""

import itertools
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megaroll.controllers import sampling
from megaroll.controllers.details import Wanted
from megaroll.engines.scheduling.scheduler import Step
from megaroll.engines.scheduling.sequence import NO_DRAFT, ScheduledChunk, Sequence
from megaroll.engines.scheduling.window_blocks import PASSED
from megaroll.engines.step import multimodal
from megaroll.engines.step.mtp import DraftRequest, MtpInput
from megaroll.engines.step.multimodal import MultimodalInput
from megaroll.models.lora.slots import AdapterWeights
from megaroll.models.stages.batch import NO_STATE, Batch, as_numpy
from megaroll.models.stages.stage import Resident
from megaroll.ops.adapters import NO_SLOT
from megaroll.ops.sampler_types import LOGITS_EDIT, NO_EDIT, NONE, LogitsEdits


@dataclass(kw_only=True)
class ModelInput:
    """All that a rank needs to run a step. With no tokens, it only serves the experts of other replicas."""

    batch: Batch
    sampling_metadata: np.ndarray  # an entry for each token to sample or score; the output has the same order
    needs_processing: list[int]  # the entries that the leader samples itself, after processing their logits
    edits: LogitsEdits | None  # the processing that the device does, in a step where it can do all of it
    masks: np.ndarray | None  # of the tokens that a grammar allows
    multimodal: MultimodalInput | None
    adapters: dict[int, AdapterWeights]  # by slot; the leader sends only those yet to be loaded
    wants_routes: bool  # whether any request wants its routed experts
    mtp: MtpInput | None  # if the MTP layer runs in this step
    wanted_details: dict[int, Wanted] = field(default_factory=dict)  # by entry


class Scoring(NamedTuple):
    """The tokens after a sequence's `positions` are scored by the sampler's entries from `first_entry` on."""

    sequence: Sequence
    positions: range
    first_entry: int


class SampleSlot(NamedTuple):
    """A sequence's next token is the sampler's entry `first_entry`. Each later one stands while the draft matches."""

    sequence: Sequence
    first_entry: int
    draft: list[int]


def decode_slots(sequences: Iterable[Sequence]) -> list[SampleSlot]:
    """An entry for each, in order. This way no Python runs for each, as it would in a NamedTuple's constructor."""
    fields = zip(sequences, itertools.count(), itertools.repeat(NO_DRAFT))
    return list(map(tuple.__new__, itertools.repeat(SampleSlot), fields))


@dataclass
class StepPlan:
    step: Step
    resident: Resident = field(default_factory=Resident)
    model_input: ModelInput = field(init=False)
    scorings: list[Scoring] = field(default_factory=list)
    sample_slots: list[SampleSlot] = field(default_factory=list)
    drafted_for: list[Sequence] = field(default_factory=list)  # in the order of the output's drafts

    def __post_init__(self) -> None:
        self._batch = Batch(block_copies=self.step.block_copies, window_block_copies=self.step.window_block_copies)
        if self.step.has_windows:
            self._batch.window_tables = array("i")
        if self.resident.table_width:
            self._batch.table_indexes = array("i")
        self._entries: list[sampling.SamplingMetadata] = []
        self._needs_processing: list[int] = []
        self._multimodal = MultimodalInput()
        self._masks: list[np.ndarray] = []
        self._wanted_details: dict[int, Wanted] = {}
        self._adapters: dict[int, AdapterWeights] = {}
        records = self._add_plain_decodes() if self.resident.table_width and type(self) is StepPlan else []
        others = self.step.chunks[len(records) :]
        for chunk in others:
            offset = self._add_tokens(chunk)
            if chunk.sequence.to_score:
                self._add_scores(chunk, offset)
            if chunk.sequence.generates and chunk.end == len(chunk.sequence.tokens):
                self._add_sample_slots(chunk, offset)
        self._batch.mrope_positions = self._multimodal.take_mrope_positions(self._batch.position_ids)
        if self.step.states:
            self._add_states()
        edits = self._edits() if self._needs_processing and self._device_can_process() else None
        wants_routes = any(chunk.sequence.request.routed_experts is not None for chunk in others)
        self.model_input = ModelInput(
            batch=self._batch,
            sampling_metadata=self._metadata(records),
            needs_processing=self._needs_processing if edits is None else [],
            edits=edits,
            masks=_stacked(self._masks) if self._masks else None,
            multimodal=self._multimodal or None,
            adapters=self._adapters,
            wants_routes=wants_routes,
            mtp=self._mtp_input(self.step.draft_depths) if self.step.draft_depths else None,
            wanted_details=self._wanted_details,
        )

    def _add_plain_decodes(self) -> list[bytes]:
        """The step's first chunks, for as long as each only decodes one token. Returns their sampling records.

        It does what `_add_tokens` and `_add_sample_slots` would, in a fraction of the time. A GPU waits for it.
        """
        batch = self._batch
        width = self.resident.table_width
        records: list[bytes] = []
        sequences = []
        positions = []
        for sequence, start, end, draft in self.step.chunks:
            if draft or not start + 1 == end == len(sequence.tokens):
                break
            if (
                sequence.forks
                or sequence.to_score
                or not (record := sequence.sampling_record or _keep_record(sequence))
            ):
                break
            if sequence.num_sent_blocks < len(sequence.blocks):
                send_new_blocks(sequence, batch, width)
            request = sequence.request
            if request.decoding.logits_processing is not None and sampling.needs_logits_processing(request):
                self._needs_processing.append(len(records))
            records.append(record)
            sequences.append(sequence)
            positions.append(start)
        self.sample_slots += decode_slots(sequences)
        batch.tokens.fromlist([sequence.tokens[-1] for sequence in sequences])
        batch.positions.fromlist(positions)
        batch.position_ids += batch.positions
        batch.table_starts.fromlist([sequence.slot * width for sequence in sequences])
        batch.outputs.fromlist(list(range(len(records))))
        batch.length = max(positions, default=-1) + 1
        self._entries += [()] * len(records)  # they only count
        return records

    def _metadata(self, records: list[bytes]) -> np.ndarray:
        others = sampling.as_array(self._entries[len(records) :])
        if not records:
            return others
        metadata = np.frombuffer(bytearray().join([*records, others.tobytes()]), others.dtype)
        metadata["row"][: len(records)] = np.arange(len(records))
        metadata["position"][: len(records)] = as_numpy(self._batch.positions)[: len(records)] + 1
        return metadata

    def _add_tokens(self, chunk: ScheduledChunk) -> int:
        """Returns what to add to one of the chunk's positions to get its index in the batch."""
        batch = self._batch
        sequence, start, end, draft = chunk
        decoding = sequence.request.decoding
        num_earlier = len(batch.tokens)
        positions = range(start, end + len(draft))
        batch.tokens.fromlist(sequence.tokens[start:end] + draft)
        batch.positions.extend(positions)
        if width := self.resident.table_width:
            batch.table_starts.fromlist([sequence.slot * width] * len(positions))
            if sequence.num_sent_blocks < len(sequence.blocks):
                send_new_blocks(sequence, batch, width)
        else:
            batch.table_starts.fromlist([len(batch.tables)] * len(positions))
            _add_tables(sequence, batch, 0)
        batch.length = max(batch.length, positions.stop)
        if decoding.placeholders:
            batch.position_ids.fromlist(multimodal.position_ids(decoding.placeholders, positions))
            self._multimodal.add(decoding.placeholders, positions, num_earlier - start)
        else:
            batch.position_ids.extend(positions)
        if (adapter := decoding.adapter) is not None:
            assert adapter.slot is not None and adapter.active is not None
            self._adapters[adapter.slot] = adapter.active
            batch.slots.fromlist([NO_SLOT] * (num_earlier - len(batch.slots)) + [adapter.slot] * len(positions))
        elif batch.slots:
            batch.slots.fromlist([NO_SLOT] * len(positions))
        return num_earlier - start

    def _add_states(self) -> None:
        batch = self._batch
        reads = batch.state_reads = array("i", [NO_STATE]) * len(batch.tokens)
        writes = batch.state_writes = reads[:]
        row = 0
        for (_, start, end, draft), access in zip(self.step.chunks, self.step.states, strict=True):
            reads[row] = access.read
            for num_seen, slot in access.writes.items():
                writes[row + num_seen - 1 - start] = slot
            row += end - start + len(draft)

    def _mtp_input(self, depths: list[int]) -> MtpInput:
        first_entries = {sequence: entry for sequence, entry, _ in self.sample_slots}
        next_tokens: list[int] = []
        rows: list[int] = []
        entries: list[int] = []
        requests = []
        for (sequence, start, end, draft), depth in zip(self.step.chunks, depths, strict=True):
            next_tokens += sequence.tokens[start + 1 : end]
            row = len(next_tokens)
            next_tokens += sequence.tokens[end : end + 1] or [0] * (1 + len(draft))
            if (entry := first_entries.get(sequence)) is not None:
                rows += range(row, len(next_tokens))
                entries += range(entry, entry + 1 + len(draft))
            if depth:
                requests.append(DraftRequest(row, len(draft), depth))
                self.drafted_for.append(sequence)
        return MtpInput(
            np.array(next_tokens, np.int32), np.array(rows, np.int64), np.array(entries, np.int64), requests
        )

    def _device_can_process(self) -> bool:
        if len(self._entries) > self.resident.max_edited_entries or self._wanted_details:
            return False
        for sequence, _, _, draft in self.step.chunks:
            request = sequence.request
            adapter = request.decoding.adapter
            if request.sampling_params.logits_processor or (adapter is not None and adapter.changes_tables):
                return False
            if draft and sampling.needs_logits_processing(request):
                return False
        return True

    def _edits(self) -> LogitsEdits:
        records: list[tuple[int | float, ...]] = [NO_EDIT] * len(self._entries)
        new_slots = []
        new_tokens = []
        for sequence, entry, _ in self.sample_slots:
            owner = sequence.parent or sequence  # a fork has no slot yet, and its parent's has the same state
            request = owner.request
            processing = request.decoding.logits_processing
            if processing is None or not sampling.needs_logits_processing(request):
                continue
            records[entry] = processing.edit(owner.slot, len(request.prompt_tokens))
            if owner.num_counted is None:
                new_slots.append(processing.slot_state(owner.slot, request.prompt_tokens))
            if processing.has_penalty:
                new_tokens += [(owner.slot, token) for token in request.generated_tokens[owner.num_counted :]]
            owner.num_counted = len(request.generated_tokens)
        return LogitsEdits(np.array(records, LOGITS_EDIT), new_slots, new_tokens)

    def _add_scores(self, chunk: ScheduledChunk, offset: int) -> None:
        outputs = self._batch.outputs
        scored = list(chunk.sequence.scored(chunk.start, chunk.end))
        wanted = sorted({position for _, positions in scored for position in positions})
        rows = {position: row for row, position in enumerate(wanted, len(outputs))}
        outputs.fromlist([position + offset for position in wanted])
        for sequence, positions in scored:
            request = sequence.request
            targets = request.prompt_tokens + (request.decoding.continuation or [])
            self.scorings.append(Scoring(sequence, positions, len(self._entries)))
            if (details := request.decoding.details) is not None:
                for entry, position in enumerate(positions, len(self._entries)):
                    if wanted_here := details.options.of_prompt(position + 1):
                        self._wanted_details[entry] = wanted_here
            self._entries += [
                sampling.metadata_to_score(request, rows[position], targets[position + 1]) for position in positions
            ]

    def _add_sample_slots(self, chunk: ScheduledChunk, offset: int) -> None:
        outputs = self._batch.outputs
        count = 1 + len(chunk.draft)
        for sequence in (chunk.sequence, *chunk.sequence.forks):  # the samples of a prompt share one row of logits
            request = sequence.request
            first_entry = len(self._entries)
            first_mask = len(self._masks)
            self.sample_slots.append(SampleSlot(sequence, first_entry, chunk.draft))
            if (guide := request.decoding.guide) is not None:
                self._masks += guide.masks(request.generated_tokens, chunk.draft)
            for index in range(count):
                mask_row = NONE if guide is None else first_mask + index
                self._entries.append(
                    sampling.metadata_to_sample(request, len(outputs) + index, chunk.end + index, mask_row)
                )
            if sampling.needs_logits_processing(request):
                self._needs_processing += range(first_entry, first_entry + count)
            if (details := request.decoding.details) is not None and (wanted := details.options.of_generated()):
                self._wanted_details |= dict.fromkeys(range(first_entry, first_entry + count), wanted)
        outputs.extend(range(chunk.end - 1 + offset, chunk.end - 1 + offset + count))


def _keep_record(sequence: Sequence) -> bytes:
    """Its sampling metadata for any row and position, or nothing if a step has to send more than that for it."""
    request = sequence.request
    decoding = request.decoding
    if decoding.details is not None and decoding.details.options.of_generated():
        return b""
    extras = decoding.adapter, decoding.guide, request.sampling_params.logits_processor, request.routed_experts
    if sequence.generates and not decoding.placeholders and all(each is None for each in extras):
        sequence.sampling_record = sampling.as_array([sampling.metadata_to_sample(request, 0, 0)]).tobytes()
    return sequence.sampling_record


def send_new_blocks(sequence: Sequence, batch: Batch, table_width: int) -> None:
    """Add to `batch` what the stage's copy of the sequence's block table lacks."""
    assert batch.table_indexes is not None and len(sequence.blocks) <= table_width
    start = sequence.slot * table_width
    batch.table_indexes.extend(range(start + sequence.num_sent_blocks, start + len(sequence.blocks)))
    _add_tables(sequence, batch, sequence.num_sent_blocks)
    sequence.num_sent_blocks = len(sequence.blocks)


def _add_tables(sequence: Sequence, batch: Batch, first: int) -> None:
    batch.tables.fromlist(sequence.blocks[first:])
    if batch.window_tables is not None:
        batch.window_tables.fromlist(sequence.window_blocks[first:])
        batch.window_tables.fromlist([PASSED] * (len(batch.tables) - len(batch.window_tables)))


def _stacked(masks: list[np.ndarray]) -> np.ndarray:
    """An adapter's added tokens make some masks longer."""
    table = np.zeros((len(masks), max(map(len, masks))), np.uint32)
    for row, mask in zip(table, masks, strict=True):
        row[: len(mask)] = mask
    return table
