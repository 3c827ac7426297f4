"""A stage on a CPU: a step copies its integers into fixed buffers, and runs a recorded program."""

import ctypes
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.models.executors.cpu import CpuExecutor, OutputRows
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.stages.batch import Batch
from megaroll.models.stages.stage import Stage, StageOptions
from megaroll.ops.exchange import Link
from megaroll.ops.head import MAX_ENTRIES, Logits, RecordedHead
from megaroll.ops.interface import AttentionMetadata, CosSin
from megaroll.ops.program import Program, Rows
from megaroll.ops.recurrence import StateMetadata
from megaroll.ops.sampler_types import SamplerFuture


class CpuStage(Stage):
    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        super().__init__(model, options)
        self._recordings: dict[_Form, _Recording] = {}
        self._form = _Form(False, 0)  # of the last step
        link_for = model.ranks.shared_memory.link_for
        groups = model.pg_collection
        self._tp_link = link_for(groups.tp)
        self._has_native_head = self._tp_link is not None or collectives.size_of(groups.tp) == 1
        self._logits: Logits | None = None  # kept between steps: fresh memory costs a page fault every 1,024 logits
        has_experts = any(layer.is_moe_layer for layer in model.decoder.layers)
        ep_link = link_for(groups.ep) if has_experts else None
        self._token_counts = None if ep_link is None else _TokenCounts(ep_link)

    def serve_experts(self) -> None:
        if self._token_counts is None:
            return super().serve_experts()
        self.cos_sin.reserve(0)  # this may be our first step, and a recording needs the tables
        self._run(Batch(), None)

    def logits(self, hidden: Tensor) -> Tensor:
        if not self._has_native_head:
            return super().logits(hidden)
        if self._logits is None or len(self._logits.tensor) < len(hidden):
            head = self.model.output_layer
            self._logits = Logits(head.matrix, self._tp_link, max(2 * len(hidden), MAX_ENTRIES), head.softcap)
        self._logits.record(Rows(len(hidden)), hidden).run()
        return self._logits.tensor[: len(hidden)]

    def sample(self, hidden: Tensor, metadata: np.ndarray, masks: np.ndarray | None = None) -> SamplerFuture:
        if not self._has_native_head or self.banned_tokens or masks is not None or not RecordedHead.takes(metadata):
            return super().sample(hidden, metadata, masks)
        recording = self._recordings[self._form]
        return (
            recording.head.sample(metadata)
            if len(hidden) == recording.num_outputs
            else super().sample(hidden, metadata)
        )

    def forget_recordings(self) -> None:
        self._recordings.clear()
        self._logits = None

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        num_inputs = 1 if hidden is None else hidden.shape[1] // self.model.config.hidden_size
        self._form = _Form(bool(active.in_use().layers), num_inputs)
        recording = self._recordings.get(self._form)
        # Our experts need room for the tokens of the other replicas too.
        num_tokens = len(batch.tokens) if self._token_counts is None else self._token_counts.most(len(batch.tokens))
        if recording is None or not recording.fits(num_tokens, len(batch.tables)):
            recording = _Recording(self, 1 << num_tokens.bit_length(), 4096 + 4 * len(batch.tables), num_inputs)
            self._recordings[self._form] = recording
        return recording.run(batch, hidden, self.mrope_cos_sin(batch))


class _Form(NamedTuple):
    """What steps must have in common to share a recording."""

    has_adapters: bool
    num_inputs: int  # the hidden states, and any deepstack features


class _TokenCounts:
    def __init__(self, link: Link) -> None:
        # The link moves their bits, whatever their type.
        self._ours = np.zeros((1, 1), np.int32)
        self._all = np.zeros((1, link.size), np.int32)
        self._program = Program()
        link.all_gather(
            self._program, Rows(1), *(torch.from_numpy(x.view(np.float32)) for x in (self._ours, self._all))
        )

    def most(self, num_tokens: int) -> int:
        """Of any rank's step. All ranks of the link must call."""
        self._ours[0, 0] = num_tokens
        self._program.run()
        return max(self._all[0].tolist())


class _Recording:
    """A stage's whole forward pass over fixed buffers, of which a step touches only the rows that it uses."""

    def __init__(self, stage: Stage, max_tokens: int, max_tables: int, num_inputs: int) -> None:
        model = stage.model
        self._model = model
        self._sampler_sizes = stage.vocab_size, stage.softmax_size
        self._max_tokens = max_tokens
        self._max_tables = max_tables
        self._num_adapted_layers = len(active.in_use().layers)
        self._num_outputs = Rows()
        self._num_to_embed = Rows()
        self._num_to_rotate = Rows()

        tokens, position_ids, outputs, positions, table_starts = torch.zeros(
            5, max_tokens, dtype=torch.int32, device="cpu"
        )
        metadata = AttentionMetadata(positions, table_starts, torch.zeros(max_tables, dtype=torch.int32, device="cpu"))
        self._integers = tokens, position_ids, outputs, *metadata
        self._addresses = [tensor.data_ptr() for tensor in self._integers]
        states = StateMetadata(*torch.zeros(2, max_tokens, dtype=torch.int32, device="cpu"))
        self._states = [states.reads, states.writes] if stage.cache.recurrent.pools else []
        cos_sin = {
            rope: CosSin(table.new_empty(max_tokens, *table.shape[1:]), rope.rope.interleaved)
            for rope, table in stage.cos_sin.tables.items()
        }
        self._cos_sin = cos_sin
        last_state = model.states[-1] if model.states else None
        output_rows = OutputRows(self._num_outputs, outputs, last_state) if model.post_process else None
        self._window_tables = torch.zeros_like(metadata.tables)
        paged = PagedBatch(stage.cache, metadata, cos_sin, self._window_tables, states)
        ex = CpuExecutor(max_tokens, paged, output_rows, active.in_use().layers, model.ranks.shared_memory)
        self._executor = ex

        hidden, *deepstack = (ex.new_input(model.config.hidden_size) for _ in range(num_inputs))
        self._input = hidden.tensor
        self._inputs = [each.tensor for each in (hidden, *deepstack)]
        if model.pre_process:
            self._record_embedding(tokens, position_ids)
        for rope, table in stage.cos_sin.tables.items():
            ex.program.gather(self._num_to_rotate, table.flatten(1), position_ids, cos_sin[rope].rows.flatten(1))
        self._result = ex.record_layers(hidden, model.decoder.layers, model.final_norm, deepstack)

    @property
    def num_outputs(self) -> int:
        """Of its last run."""
        return self._num_outputs.value

    def fits(self, num_tokens: int, num_tables: int) -> bool:
        has_room = num_tokens <= self._max_tokens and num_tables <= self._max_tables
        return has_room and self._num_adapted_layers == len(active.in_use().layers)

    def run(self, batch: Batch, hidden: Tensor | None, cos_sin: Mapping[RotaryEmbedding, CosSin] | None) -> Tensor:
        fields = batch.tokens, batch.position_ids, batch.outputs, batch.positions, batch.table_starts, batch.tables
        for address, values in zip(self._addresses, fields, strict=True):
            ctypes.memmove(address, values.buffer_info()[0], len(values) * values.itemsize)
        if tables := batch.window_tables:
            ctypes.memmove(self._window_tables.data_ptr(), tables.buffer_info()[0], len(tables) * tables.itemsize)
        for tensor, values in zip(self._states, (batch.state_reads, batch.state_writes), strict=False):
            ctypes.memmove(tensor.data_ptr(), values.buffer_info()[0], len(values) * values.itemsize)
        self._executor.num_tokens.value = len(batch.tokens)
        self._num_outputs.value = len(batch.outputs)
        self._num_to_embed.value = len(batch.tokens) if hidden is None else 0
        if hidden is not None:
            for buffer, part in zip(self._inputs, hidden.chunk(len(self._inputs), dim=1), strict=True):
                buffer[: len(hidden)] = part
        self._num_to_rotate.value = 0 if cos_sin else len(batch.tokens)
        for rope, given in cos_sin.items() if cos_sin else ():
            self._cos_sin[rope].rows[: len(batch.tokens)] = given.rows
        self._executor.run()
        return self._result[: len(batch.outputs if self._model.post_process else batch.tokens)]

    @functools.cached_property
    def head(self) -> RecordedHead:
        model = self._model
        link = model.ranks.shared_memory.link_for(model.pg_collection.tp)
        logits = Logits(model.output_layer.matrix, link, MAX_ENTRIES, model.output_layer.softcap)
        return RecordedHead(self._num_outputs, self._result, logits, *self._sampler_sizes)

    def _record_embedding(self, tokens: Tensor, position_ids: Tensor) -> None:
        model = self._model
        table = model.embedding.word_embeddings
        if not model.architecture.learned_positions:
            self._executor.program.embed(self._num_to_embed, table.matrix, tokens, table.vocab_start_index, self._input)
            self._executor.record_all_reduce(self._num_to_embed, self._input, table.tp_group)
            return

        def embed(out: Tensor, tokens: Tensor, position_ids: Tensor) -> None:
            if len(out):
                out.copy_(model.embed(tokens, position_ids))

        self._executor.record_python(self._num_to_embed, embed, self._input, tokens, position_ids)
