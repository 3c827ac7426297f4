"""From the last stage's hidden states to a step's tokens and log-probabilities."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.controllers.details import Detail, Wanted
from megaroll.engines.scheduling.sequence import Draft
from megaroll.engines.step.details import SampledLogits
from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.routed_experts import PendingRoutes, Routes
from megaroll.models.lora.slots import AdapterSlots, output_slots
from megaroll.models.stages.stage import Stage
from megaroll.ops import native
from megaroll.ops.sampler_types import SamplerFuture, SamplerOutput


class ModelOutput(NamedTuple):
    sampler_output: SamplerOutput
    raw_logits: dict[int, np.ndarray]  # by row, for the leader to process and sample
    routes: Routes | None = None  # of all stages
    drafts: Sequence[Draft] = ()
    details: dict[int, Detail] | None = None  # by entry


class PendingOutput(NamedTuple):
    """A `ModelOutput` that the device may still be computing."""

    sampler_output: SamplerFuture
    raw_logits: dict[int, np.ndarray]
    routes: PendingRoutes | Routes | None = None
    drafts: Sequence[Draft] = ()
    details: dict[int, Detail] | None = None

    def wait(self) -> ModelOutput:
        routes = self.routes.wait() if isinstance(self.routes, PendingRoutes) else self.routes
        return ModelOutput(self.sampler_output.wait(), self.raw_logits, routes, self.drafts, self.details)


class Sampler:
    def __init__(self, stage: Stage, adapters: AdapterSlots, max_rows: int, num_threads: int) -> None:
        self._stage = stage
        self._adapters = adapters
        self.max_rows = max_rows  # of logits at a time
        self._num_threads = num_threads

    def sample(self, hidden: Tensor, model_input: ModelInput) -> PendingOutput:
        """All ranks of the last stage must call, and all get the same."""
        if (edits := model_input.edits) is not None:
            metadata = model_input.sampling_metadata
            return PendingOutput(self._stage.edit_and_sample(hidden, metadata, edits, model_input.masks), {})
        slots = output_slots(model_input.batch) if model_input.batch.slots else None
        if slots is not None and not self._adapters.changes_logits(slots):
            slots = None
        needs_logits = model_input.needs_processing or model_input.wanted_details
        if 0 < len(hidden) <= self.max_rows and not needs_logits and slots is None:  # nearly always
            return PendingOutput(self._stage.sample(hidden, model_input.sampling_metadata, model_input.masks), {})
        if self._stage.samples_any_rows and not needs_logits and slots is None:
            return self._sample_many_rows(hidden, model_input)
        return self._sample_in_parts(hidden, model_input, slots)

    def sample_processed(
        self, logits: Tensor, metadata: np.ndarray, edited: Tensor, masks: np.ndarray | None, num_added_tokens: int
    ) -> SamplerOutput:
        """On the leader: sample from `raw_logits` that it has processed."""
        with native.using_threads(self._num_threads):
            return self._stage.sample_logits(logits, metadata, edited, masks, num_added_tokens)

    def details_of_processed(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        edited: Tensor,
        masks: np.ndarray | None,
        num_added_tokens: int,
        indexes: list[int],
        wanted: dict[int, Wanted],
    ) -> dict[int, Detail]:
        """After `sample_processed`, for the step's entries at `indexes`."""
        with native.using_threads(self._num_threads):
            return SampledLogits(self._stage, logits, edited, masks, num_added_tokens).details(
                metadata, indexes, wanted
            )

    def _sample_many_rows(self, hidden: Tensor, model_input: ModelInput) -> PendingOutput:
        """As when scoring a long text. The stage need not gather the logits, and is waited for only at the end."""
        parts, rows = np.divmod(model_input.sampling_metadata["row"], self.max_rows)
        pending = []
        for part in np.unique(parts).tolist():
            indexes = np.flatnonzero(parts == part)
            metadata = model_input.sampling_metadata[indexes]
            metadata["row"] = rows[indexes]
            some = hidden[part * self.max_rows : (part + 1) * self.max_rows]
            pending.append((indexes, self._stage.sample(some, metadata, model_input.masks)))
        output = SamplerOutput.empty(model_input.sampling_metadata)
        for indexes, future in pending:
            output.put(indexes, future.wait())
        return PendingOutput(output, {})

    def _sample_in_parts(self, hidden: Tensor, model_input: ModelInput, slots: np.ndarray | None) -> PendingOutput:
        output = SamplerOutput.empty(model_input.sampling_metadata)
        raw_logits = {}
        details: dict[int, Detail] = {}
        rows = model_input.sampling_metadata["row"]
        needs_processing = np.zeros(len(rows), dtype=bool)
        needs_processing[model_input.needs_processing] = True
        for part, logits, num_added_tokens in self._logits_in_parts(hidden, slots):
            in_part = np.isin(rows, part)
            # The MTP layer goes on from the token that the unprocessed logits give, which is mostly the same.
            indexes = np.flatnonzero(in_part if model_input.mtp else in_part & ~needs_processing)
            metadata = model_input.sampling_metadata[indexes]
            metadata["row"] = part.searchsorted(metadata["row"])
            output.put(indexes, self._stage.sample_logits(logits, metadata, None, model_input.masks, num_added_tokens))
            if wanted := model_input.wanted_details:
                sampled = SampledLogits(self._stage, logits, None, model_input.masks, num_added_tokens)
                details |= sampled.details(metadata, indexes.tolist(), wanted)
            for row in np.unique(rows[in_part & needs_processing]).tolist():
                raw_logits[row] = logits[int(part.searchsorted(row))].to("cpu", torch.float32, copy=True).numpy()
        return PendingOutput(output, raw_logits, details=details)

    def _logits_in_parts(self, hidden: Tensor, slots: np.ndarray | None) -> Iterator[tuple[np.ndarray, Tensor, int]]:
        """Rows of `hidden` in ascending order, their logits, and the number of tokens that their adapter adds."""
        for first in range(0, len(hidden), self.max_rows):
            some = hidden[first : first + self.max_rows]
            if slots is None:
                yield np.arange(first, first + len(some)), self._stage.logits(some), 0
                continue
            for rows, logits, num_added_tokens in self._adapters.logits(some, slots[first : first + len(some)]):
                yield first + rows, logits, num_added_tokens
