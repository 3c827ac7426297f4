"""The CPU's fast path: a stage's layers recorded once as native programs, with the general path's bits.

Megatron's modules cost more Python time in a decode step than reading the weights takes. The recording is
read off those modules, and returns to Python only for collectives and for experts.
"""

import ctypes
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import RowLinear
from megaroll.models.layers.norm import activation_of
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.stages.stage import Batch, Stage
from megaroll.ops import memory
from megaroll.ops.head import RecordedHead
from megaroll.ops.interface import AttentionMetadata, CosSin
from megaroll.ops.program import Program, Rows
from megaroll.ops.sampler_types import SamplerOutput


class FusedStage(Stage):
    def __init__(self, model: LanguageModel, num_blocks: int, block_size: int) -> None:
        super().__init__(model, num_blocks, block_size)
        self._recording: _Recording | None = None  # of the last step
        self._other: _Recording | None = None  # steps with and without adapters each have their own
        self._logits = torch.empty(0)

    @staticmethod
    def supports(model: LanguageModel) -> bool:
        layers = model.decoder.layers
        plain = len(layers) > 0 and not model.relays and not layers[0].self_attention.shares_groups
        return model.device.type == "cpu" and plain

    def forget_recordings(self) -> None:
        """They hold the weights' addresses, and copies of some."""
        self._recording = self._other = None

    def logits(self, hidden: Tensor) -> Tensor:
        if collectives.size_of(self.model.pg_collection.tp) > 1:
            return super().logits(hidden)
        matrix: Any = self.model.output_layer.matrix
        if len(self._logits) < len(hidden):  # kept between steps: fresh memory costs a page fault every 1,024 logits
            self._logits = memory.zeros(2 * len(hidden) * matrix.outputs, torch.float32).view(-1, matrix.outputs)
        program = Program(matrix.instruction_set)
        program.linear(Rows(len(hidden)), hidden, matrix, self._logits)
        program.run()
        return self._logits[: len(hidden)]

    def draw(self, draws: np.ndarray, vocab_size: int, softmax_size: int) -> SamplerOutput | None:
        """Sample from the step that has just run, if it is small and plain enough for the recorded head."""
        if self._recording is None or not RecordedHead.takes(draws) or self.model.config.tensor_model_parallel_size > 1:
            return None
        return self._recording.head(vocab_size, softmax_size).draw(draws)

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        if self._recording is not None and bool(self._recording.adapted) != bool(active.in_use().layers):
            self._recording, self._other = self._other, self._recording
        if self._recording is None or not self._recording.fits(batch, self.rotations):
            self._recording = _Recording(self, 1 << len(batch.tokens).bit_length(), 4096 + 4 * len(batch.tables))
        return self._recording.run(batch, hidden)


class _Recording:
    """Programs over fixed buffers, of which a step touches only the rows that it uses."""

    def __init__(self, stage: Stage, max_tokens: int, max_tables: int) -> None:
        model = self._model = stage.model
        self._cache, self._rotations = stage.cache, stage.rotations
        self._max_tokens, self._buffers = max_tokens, dict[tuple[str, int], Tensor]()
        self._tokens, self._outputs, positions, starts = torch.zeros(4, max_tokens, dtype=torch.int32, device="cpu")
        self._places = AttentionMetadata(positions, starts, torch.zeros(max_tables, dtype=torch.int32, device="cpu"))
        self._addresses = [tensor.data_ptr() for tensor in (self._tokens, self._outputs, *self._places)]
        self._num_tokens, self._num_outputs, self._num_to_embed = Rows(), Rows(), Rows()
        self.adapted = dict(active.in_use().layers)
        self._steps: list[Callable[[], None]] = []
        self._open: Program | None = None
        self._head: RecordedHead | None = None

        self._input = self._result = self._buffer("hidden", model.config.hidden_size)
        if model.pre_process:
            self._record_embedding()
        for layer in model.decoder.layers:
            self._record_layer(layer, outputs_only=model.post_process and layer is model.decoder.layers[-1])
        if model.post_process:
            self._program.normalize(
                self._num_outputs, self._result, model.decoder.final_layernorm.settings, self._result
            )

    def fits(self, batch: Batch, rotations: CosSin | None) -> bool:
        roomy = len(batch.tokens) <= self._max_tokens and len(batch.tables) <= len(self._places.tables)
        return roomy and rotations is self._rotations and len(self.adapted) == len(active.in_use().layers)

    def run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        inputs: tuple[array[int], ...] = (
            batch.tokens,
            batch.outputs,
            batch.positions,
            batch.table_starts,
            batch.tables,
        )
        for address, values in zip(self._addresses, inputs, strict=True):
            ctypes.memmove(address, values.buffer_info()[0], len(values) * values.itemsize)
        self._num_tokens.value, self._num_outputs.value = len(batch.tokens), len(batch.outputs)
        self._num_to_embed.value = len(batch.tokens) if hidden is None else 0
        if hidden is not None:
            self._input[: len(hidden)] = hidden
        for step in self._steps:
            step()
        return self._result[: len(batch.outputs if self._model.post_process else batch.tokens)]

    def head(self, vocab_size: int, softmax_size: int) -> RecordedHead:
        if self._head is None:
            matrix: Any = self._model.output_layer.matrix
            self._head = RecordedHead(self._num_outputs, self._result, matrix, vocab_size, softmax_size)
        return self._head

    @property
    def _program(self) -> Program:
        if self._open is None:
            self._open = Program()
            self._steps.append(self._open.run)
        return self._open

    def _call(self, rows: Rows, function: Callable[..., object], *buffers: Tensor) -> None:
        """Record a return to Python, for `function` of the buffers' rows in use."""

        def step() -> None:
            function(*(buffer[: rows.value] for buffer in buffers))

        self._open = None
        self._steps.append(step)

    def _buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = memory.zeros(self._max_tokens * width, torch.float32).view(-1, width)
        return self._buffers[name, width]

    def _record_embedding(self) -> None:
        model, table = self._model, self._model.embedding.word_embeddings
        if model.architecture.learned_positions or collectives.size_of(table.tp_group) > 1:
            buffers = self._input, self._tokens, self._places.positions
            self._call(self._num_to_embed, lambda out, *ids: len(out) and out.copy_(model.embed(*ids)), *buffers)
        else:
            self._program.embed(self._num_to_embed, table.matrix, self._tokens, 0, self._input)

    def _record_layer(self, layer: Any, outputs_only: bool) -> None:
        rows, hidden, attention = self._num_tokens, self._result, layer.self_attention
        core, index = attention.core_attention, layer.layer_number - 1 - self._model.first_layer
        _, groups, size = self._model.kv_shape
        normed = self._buffer("normed", hidden.shape[1])
        fused = self._buffer("qkv", attention.linear_qkv.matrix.outputs)
        qkv, attended = fused.unflatten(1, (groups, -1, size)), self._buffer("attended", core.heads * size)
        head_norms = attention.head_norms
        cache: Any = self._cache

        program = self._program
        program.normalize(rows, hidden, layer.input_layernorm.settings, normed)
        program.linear(rows, normed, attention.linear_qkv.matrix, fused, bias=attention.linear_qkv.bias)
        self._record_adapters(rows, normed, attention.linear_qkv, fused)
        program.store(rows, qkv, self._rotations if core.rotated else None, cache, index, self._places, *head_norms)
        select = None
        if outputs_only:  # with the last keys and values stored, only tokens whose logits are wanted go on
            rows, select, self._result = self._num_outputs, self._outputs, self._buffer("outputs", hidden.shape[1])
            program.gather(rows, hidden, select, self._result)
        program.attend(rows, qkv, cache, index, self._places, core.softmax(qkv.device), attended, select=select)
        self._record_residual(rows, attended, attention.linear_proj)

        self._program.normalize(rows, self._result, layer.pre_mlp_layernorm.settings, normed)
        if layer.is_moe_layer:
            self._call(rows, lambda out, x: out.add_(layer.mlp(x)[0]), self._result, normed)
            return
        fc1, activation = layer.mlp.linear_fc1, activation_of(layer.mlp)
        activated = self._buffer("activated", layer.mlp.linear_fc2.matrix.inputs)
        if fc1 in self.adapted:
            widened = self._buffer("widened", fc1.matrix.outputs)
            self._program.linear(rows, normed, fc1.matrix, widened)
            self._record_adapters(rows, normed, fc1, widened)
            if fc1.bias is not None:
                self._program.add(rows, widened, fc1.bias, None, widened)
            self._program.activate(rows, widened, activation, activated)
        else:
            self._program.linear(rows, normed, fc1.matrix, activated, bias=fc1.bias, activation=activation)
        self._record_residual(rows, activated, layer.mlp.linear_fc2)

    def _record_residual(self, rows: Rows, x: Tensor, linear: RowLinear) -> None:
        matrix: Any = linear.matrix
        hidden = self._result
        if linear not in self.adapted and collectives.size_of(linear.tp_group) == 1:
            self._program.linear(rows, x, matrix, hidden, bias=linear.bias, leaves=linear.leaves, residual=hidden)
            return
        partial = self._buffer("partial", hidden.shape[1])
        self._program.linear(rows, x, matrix, partial, leaves=linear.leaves)
        self._record_sum(rows, partial, linear.tp_group)
        self._record_adapters(rows, x, linear, partial)
        self._program.add(rows, partial, linear.bias, hidden, hidden)

    def _record_adapters(self, rows: Rows, x: Tensor, linear: Any, out: Tensor) -> None:
        if (layer := self.adapted.get(linear)) is None:
            return
        groups = layer.tokens if rows is self._num_tokens else layer.outputs
        shrunk = self._buffer("shrunk", layer.bank.width)
        self._program.shrink(x, layer.bank, groups, shrunk, layer.leaves)
        self._record_sum(rows, shrunk, layer.group)
        self._program.expand(shrunk, layer.bank, groups, out)

    def _record_sum(self, rows: Rows, partial: Tensor, group: collectives.Group) -> None:
        if collectives.size_of(group) > 1:
            self._call(rows, lambda part: len(part) and part.copy_(collectives.add_across(part, group)), partial)
