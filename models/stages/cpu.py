"""A stage on a CPU: a step copies its integers into fixed buffers, and runs a recorded program."""

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from megaroll.models.executors.cpu import CpuExecutor, OutputRows
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.stages.batch import Batch
from megaroll.models.stages.stage import Stage, StageOptions
from megaroll.ops import memory
from megaroll.ops.head import RecordedHead
from megaroll.ops.interface import AttentionMetadata, CosSin
from megaroll.ops.program import Program, Rows
from megaroll.ops.sampler_types import SamplerFuture


class CpuStage(Stage):
    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        super().__init__(model, options)
        self._recordings: dict[bool, _Recording] = {}  # by whether the step has adapters
        self._had_adapters = False  # the last step
        self._shards_vocabulary = collectives.size_of(model.pg_collection.tp) > 1
        self._logits = torch.empty(0)

    def logits(self, hidden: Tensor) -> Tensor:
        if self._shards_vocabulary:
            return super().logits(hidden)
        matrix = self.model.output_layer.matrix
        if len(self._logits) < len(hidden):  # kept between steps: fresh memory costs a page fault every 1,024 logits
            self._logits = memory.zeros(2 * len(hidden) * matrix.outputs, torch.float32).view(-1, matrix.outputs)
        program = Program(matrix.instruction_set)
        program.linear(Rows(len(hidden)), hidden, matrix, self._logits)
        program.run()
        return self._logits[: len(hidden)]

    def sample(self, hidden: Tensor, metadata: np.ndarray, masks: np.ndarray | None = None) -> SamplerFuture:
        if self._shards_vocabulary or self.banned_tokens or masks is not None or not RecordedHead.takes(metadata):
            return super().sample(hidden, metadata, masks)
        return self._recordings[self._had_adapters].head.sample(metadata)

    def sleep(self) -> None:
        super().sleep()
        self._logits = torch.empty(0)

    def _forget_recordings(self) -> None:
        self._recordings.clear()

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        self._had_adapters = bool(active.in_use().layers)
        recording = self._recordings.get(self._had_adapters)
        if recording is None or not recording.fits(batch):
            recording = _Recording(self, 1 << len(batch.tokens).bit_length(), 4096 + 4 * len(batch.tables))
            self._recordings[self._had_adapters] = recording
        return recording.run(batch, hidden)


class _Recording:
    """A stage's whole forward pass over fixed buffers, of which a step touches only the rows that it uses."""

    def __init__(self, stage: Stage, max_tokens: int, max_tables: int) -> None:
        model = stage.model
        self._model = model
        self._sampler_sizes = stage.vocab_size, stage.softmax_size
        self._max_tokens = max_tokens
        self._max_tables = max_tables
        self._num_adapted_layers = len(active.in_use().layers)
        self._num_outputs = Rows()
        self._num_to_embed = Rows()

        tokens, position_ids, outputs, positions, table_starts = torch.zeros(
            5, max_tokens, dtype=torch.int32, device="cpu"
        )
        metadata = AttentionMetadata(positions, table_starts, torch.zeros(max_tables, dtype=torch.int32, device="cpu"))
        self._integers = tokens, position_ids, outputs, *metadata
        self._addresses = [tensor.data_ptr() for tensor in self._integers]
        cos_sin = {
            rope: CosSin(table.new_empty(max_tokens, *table.shape[1:]), rope.rope.interleaved)
            for rope, table in stage.cos_sin.tables.items()
        }
        last_state = model.states[-1] if model.states else None
        output_rows = OutputRows(self._num_outputs, outputs, last_state) if model.post_process else None
        ex = CpuExecutor(max_tokens, PagedBatch(stage.cache, metadata, cos_sin), output_rows, active.in_use().layers)
        self._executor = ex

        hidden = ex.new_input(model.config.hidden_size)
        self._input = hidden.tensor
        if model.pre_process:
            self._record_embedding(tokens, position_ids)
        for rope, table in stage.cos_sin.tables.items():
            ex.program.gather(ex.num_tokens, table.flatten(1), position_ids, cos_sin[rope].rows.flatten(1))
        self._result = ex.record_layers(hidden, model.decoder.layers, model.final_norm)

    def fits(self, batch: Batch) -> bool:
        has_room = len(batch.tokens) <= self._max_tokens and len(batch.tables) <= self._max_tables
        return has_room and self._num_adapted_layers == len(active.in_use().layers)

    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        fields = batch.tokens, batch.position_ids, batch.outputs, batch.positions, batch.table_starts, batch.tables
        for address, values in zip(self._addresses, fields, strict=True):
            ctypes.memmove(address, values.buffer_info()[0], len(values) * values.itemsize)
        self._executor.num_tokens.value = len(batch.tokens)
        self._num_outputs.value = len(batch.outputs)
        self._num_to_embed.value = len(batch.tokens) if hidden is None else 0
        if hidden is not None:
            self._input[: len(hidden)] = hidden
        self._executor.run()
        return self._result[: len(batch.outputs if self._model.post_process else batch.tokens)]

    @functools.cached_property
    def head(self) -> RecordedHead:
        return RecordedHead(self._num_outputs, self._result, self._model.output_layer.matrix, *self._sampler_sizes)

    def _record_embedding(self, tokens: Tensor, position_ids: Tensor) -> None:
        model = self._model
        table = model.embedding.word_embeddings
        if not model.architecture.learned_positions and collectives.size_of(table.tp_group) == 1:
            self._executor.program.embed(self._num_to_embed, table.matrix, tokens, 0, self._input)
            return

        def embed(out: Tensor, tokens: Tensor, position_ids: Tensor) -> None:
            if len(out):
                out.copy_(model.embed(tokens, position_ids))

        self._executor.record_python(self._num_to_embed, embed, self._input, tokens, position_ids)
