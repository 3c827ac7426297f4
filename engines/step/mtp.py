"""The MTP layer's part of a step, on the last stage: it sees every token, and drafts for the sequences that ask.

Its keys and values lie in the sequence's own blocks, a row at the position of each hidden state. The row at the end of
a shared prefix was made with another sequence's next token. That costs some acceptance, and cannot change an output.
"""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.controllers import sampling
from megaroll.engines.scheduling.sequence import Draft
from megaroll.engines.step.shortlist import Shortlist
from megaroll.models.language_model import LanguageModel
from megaroll.models.mtp import RecordedProjection
from megaroll.models.parallel import collectives, mappings
from megaroll.models.stages.batch import Batch
from megaroll.models.stages.cpu import CpuStage
from megaroll.models.stages.factory import new_stage
from megaroll.models.stages.stage import StageOptions
from megaroll.ops.head import MAX_ENTRIES
from megaroll.ops.sampler_types import SamplerFuture

_MIN_CHANCE_TO_GO_ON = 0.25  # a further pass pays only if the tokens before it are likely to be accepted


class DraftRequest(NamedTuple):
    row: int  # of the sequence's last token, which this step's own draft tokens follow
    num_draft_tokens: int
    depth: int  # the most tokens to draft. The sequence has blocks for them


class MtpInput(NamedTuple):
    next_tokens: np.ndarray  # for each row of the batch, except that...
    sampled_rows: np.ndarray  # ...these rows are followed by the tokens...
    sampled_entries: np.ndarray  # ...of these entries of the sampler
    requests: list[DraftRequest]


def check_model(model: LanguageModel) -> None:
    if not model.architecture.mtp_layers:
        raise UnsupportedError(
            'speculation="mtp" needs multi-token prediction layers, and this model has none. If its checkpoint or '
            'trainer has them, pass the option to megaroll.load or megaroll.attach; otherwise use "ngram".'
        )
    if model.architecture.learned_positions:
        raise UnsupportedError('speculation="mtp" does not support learned position embeddings; use "ngram".')
    if model.mtp is not None and model.mtp.table(model) is None:
        raise UnsupportedError(
            'speculation="mtp" needs the embeddings on the last pipeline stage, where this trainer has none; '
            'load an engine and update its weights, or use "ngram".'
        )


class MtpRunner:
    """The first MTP layer drafts, and for each further token runs again on its own output."""

    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        assert model.mtp is not None
        self._model = model
        self._layer = model.mtp.layers[0]
        self._table = model.mtp.table(model)
        output_layer: Any = model.output_layer
        self._first_id: int = collectives.rank_in(model.pg_collection.tp) * output_layer.output_size_per_partition
        self.stage = new_stage(self._layer.body, options._replace(num_state_slots=0, num_window_blocks=0))
        self.shortlist = Shortlist(model) if Shortlist.pays_for(model) else None
        self._can_record = isinstance(self.stage, CpuStage) and collectives.size_of(model.pg_collection.tp) == 1
        self._projection: RecordedProjection | None = None

    def run(self, batch: Batch, mtp: MtpInput | None, hidden: Tensor, sampled: SamplerFuture) -> list[Draft]:
        """`hidden` has all of the batch's rows. Waits for a GPU only if there are requests."""
        own = Batch(
            tokens=batch.tokens,
            position_ids=batch.position_ids,
            positions=batch.positions,
            table_starts=batch.table_starts,
            tables=batch.tables,
            table_indexes=batch.table_indexes,
            block_copies=batch.block_copies,
            length=batch.length,
        )
        if mtp is None:
            self.stage.skip(own)
            return []
        tokens: Any = sampled.wait().tokens if mtp.requests else sampled.tokens
        if isinstance(tokens, Tensor):
            rows, entries, next_tokens = map(self._on_device, (mtp.sampled_rows, mtp.sampled_entries, mtp.next_tokens))
            self._forward(own, next_tokens.index_put((rows,), tokens[entries]), hidden)
            return []
        known = mtp.next_tokens.copy()
        known[mtp.sampled_rows] = tokens[mtp.sampled_entries]
        following = known.tolist()
        if self.shortlist is not None:
            self.shortlist.add(following)
        own.outputs.fromlist([_last_accepted(request, batch, following) for request in mtp.requests])
        predicted = self._forward_from_host(own, known, hidden)
        drafts = [Draft(batch.positions[row] + 2, following[row], [], []) for row in own.outputs]
        if drafts:
            self._draft(own, predicted, drafts, [request.depth for request in mtp.requests])
        return drafts

    def forget_weights(self) -> None:
        self._projection = None
        if self.shortlist is not None:
            self.shortlist.forget()

    def _draft(self, batch: Batch, predicted: Tensor, drafts: list[Draft], depths: list[int]) -> None:
        """`predicted` has a row for each of `drafts`, from `batch.outputs`."""
        while True:
            going_on = []
            for index, (draft, token, chance) in enumerate(zip(drafts, *self._likeliest(predicted), strict=True)):
                if token < 0:  # the logits are not finite
                    continue
                draft.tokens.append(token)
                draft.chances.append(chance * draft.chances[-1] if draft.chances else chance)
                if len(draft.tokens) < depths[index] and draft.chances[-1] >= _MIN_CHANCE_TO_GO_ON:
                    going_on.append(index)
            if not going_on:
                return
            drafts = [drafts[index] for index in going_on]
            depths = [depths[index] for index in going_on]
            batch = _one_further(batch, [batch.outputs[index] for index in going_on])
            tokens = np.array([draft.tokens[-1] for draft in drafts], np.int32)
            hidden = predicted if len(predicted) == len(drafts) else predicted[going_on]
            predicted = self._forward_from_host(batch, tokens, hidden)

    def _forward_from_host(self, batch: Batch, next_tokens: np.ndarray, hidden: Tensor) -> Tensor:
        if not self._can_record or len(hidden) > MAX_ENTRIES:
            return self._forward(batch, self._on_device(next_tokens), hidden)
        self._projection = self._projection or RecordedProjection(self._layer, self._table)
        return self.stage.forward(batch, self._projection(next_tokens, hidden))

    def _forward(self, batch: Batch, next_tokens: Tensor, hidden: Tensor) -> Tensor:
        model = self._model
        embeddings = model.kernels.embed(self._table.matrix, next_tokens, self._first_id)
        embeddings = mappings.reduce_from_region(embeddings, model.pg_collection.tp)
        return self.stage.forward(batch, self._layer.project(embeddings, hidden))

    def _likeliest(self, predicted: Tensor) -> tuple[list[int], list[float]]:
        """For each row, a token and its probability."""
        if self.shortlist is not None:
            return self.shortlist.likeliest(predicted)
        greedy = sampling.as_array([sampling.new_metadata(row=row) for row in range(len(predicted))])
        output = self.stage.sample(predicted, greedy).wait()
        return output.tokens.tolist(), [math.exp(log_prob) for log_prob in output.log_probs.tolist()]

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._model.device, non_blocking=True)


def _last_accepted(request: DraftRequest, batch: Batch, following: list[int]) -> int:
    row = request.row
    while row < request.row + request.num_draft_tokens and following[row] == batch.tokens[row + 1]:
        row += 1
    return row


def _one_further(batch: Batch, rows: list[int]) -> Batch:
    """A token at the position after each of `rows`."""
    keeps_tables = batch.table_indexes is not None
    return Batch(
        tokens=array("i", [0]) * len(rows),
        position_ids=array("i", [batch.position_ids[row] + 1 for row in rows]),
        positions=array("i", [batch.positions[row] + 1 for row in rows]),
        table_starts=array("i", [batch.table_starts[row] for row in rows]),
        tables=array("i") if keeps_tables else batch.tables,
        table_indexes=array("i") if keeps_tables else None,
        outputs=array("i", range(len(rows))),
        length=batch.length + 1,
    )
