"""A stage on a GPU. A small step is padded to one of a few sizes, and replays that size's CUDA graph."""

import functools
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.rounding import power_of_two, round_up
from megaroll.models.executors.cuda import FusedLayers
from megaroll.models.executors.vendor import VendorLayers
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.attention import AttentionContext
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.stages.stage import Batch, Stage
from megaroll.ops.cuda import attention, runtime
from megaroll.ops.cuda.cache import PagedCache
from megaroll.ops.cuda.sampling import PendingSamplerOutput
from megaroll.ops.interface import AttentionMetadata

GRAPH_TOKENS = 512  # a larger step keeps the GPU busy for longer than its launches take
# A step's integers are a row for each of these fields of its Batch, and then its tables.
_FIELDS = 5
_TOKENS, _OUTPUTS, _POSITIONS, _TABLE_STARTS, _FEED = range(_FIELDS)


class CudaStage(Stage):
    cache: PagedCache
    first_positions = 8192  # growing the RoPE table costs us the graphs

    def __init__(self, model: LanguageModel, num_blocks: int, block_size: int, deterministic: bool = True) -> None:
        super().__init__(model, num_blocks + 1, block_size)
        self._padding_block, self._make_layers = num_blocks, FusedLayers if deterministic else VendorLayers
        self._layers, self._addresses = self._make_layers(model), _addresses(model)
        self._may_have_moved = False
        self._graphs: _Graphs | None = None
        self._drawn: Tensor | None = None
        self._spread_experts = collectives.size_of(model.pg_collection.ep) > 1  # their row counts come to the host

    @staticmethod
    def supports(model: LanguageModel) -> bool:
        return len(model.decoder.layers) > 0 and not model.relays

    def logits(self, hidden: Tensor) -> Tensor:
        return self._layers.logits(hidden)

    def start_draws(
        self,
        logits: Tensor,
        draws: np.ndarray,
        vocab_size: int,
        softmax_size: int,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
    ) -> PendingSamplerOutput:
        """Sample without waiting. The next batch may name the tokens in its `feed`."""
        drawing = PendingSamplerOutput(logits, draws, vocab_size, softmax_size, edited, masks)
        self._drawn = drawing.tokens
        return drawing

    def sleep(self) -> None:
        self.cache.release()
        self._layers.release()

    def refresh(self) -> None:
        """Wake up, or take up new weights. Graphs read the weights in place, and go only if those have moved."""
        self.cache.allocate()
        self._may_have_moved = True  # looked into at the next step, since the weights may come after the waking

    def forget_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.close()
        self._graphs = None

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        count, model = len(batch.tokens), self.model
        if self._may_have_moved:
            self._find_weights()
        embedded = model.pre_process and hidden is not None  # the graphs start from the tokens
        if count > GRAPH_TOKENS or self._spread_experts or batch.needs_python or embedded:
            return self._run_eagerly(batch, hidden)
        if self._graphs is None or not self._graphs.fits(self, batch):
            self.forget_graphs()
            self._graphs = _Graphs(self, max(1 << 16, 4 * len(batch.tables)))
        graphs, size = self._graphs, padded_size(count)

        # Each padding token is a sequence of its own, at position 0 of a block that nobody reads.
        packed = _pack(batch, GRAPH_TOKENS, self._padding_block)
        runtime.upload(packed, model.device, graphs.integers[: len(packed)])
        self._feed(batch, graphs.integers, GRAPH_TOKENS)
        if hidden is not None:
            graphs.hidden[:count] = hidden
        length = None
        if attention.worth_splitting(size * self.cache.groups, model.device):
            length = max(2 * attention.SPLIT, power_of_two(batch.length))
        key = size, length, len(active.in_use().layers)
        if key not in graphs.replays:
            hints = attention.Hints(graphs.every_token[:size], length)
            inputs = None if model.pre_process else graphs.hidden[:size]
            step = functools.partial(self._step, graphs.integers, GRAPH_TOKENS, size, size, inputs, hints)
            graphs.replays[key] = graphs.recorder.record(step)
        return graphs.replays[key]()[: len(batch.outputs) if model.post_process else count]

    def _find_weights(self) -> None:
        model, addresses = self.model, _addresses(self.model)
        moved = addresses != self._addresses
        # A capture first runs the step for real. A rank that did so alone would be a step ahead in every collective.
        if collectives.size_of(shards := model.pg_collection.tp) > 1:
            moved = any(model.ranks.exchange(dist.get_process_group_ranks(shards), moved))
        if moved:
            self.forget_graphs()
            self._layers, self._addresses = self._make_layers(model), addresses
        self._may_have_moved = False

    def _run_eagerly(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        count, model = len(batch.tokens), self.model
        heads = model.decoder.layers[0].self_attention.core_attention.heads // self.cache.groups
        starts = attention.first_tokens(_view(batch.positions), _view(batch.table_starts), heads, self.cache.dtype)
        integers = runtime.upload(_pack(batch, count, self._padding_block), model.device)
        self._feed(batch, integers, count)
        hints = attention.Hints(runtime.upload(starts, model.device), batch.length)
        return self._step(integers, count, count, len(batch.outputs), hidden, hints)

    def _feed(self, batch: Batch, integers: Tensor, stride: int) -> None:
        if count := len(batch.feed):
            assert self._drawn is not None
            torch.index_select(self._drawn, 0, integers[_FEED * stride :][:count], out=integers[:count])

    def _step(
        self, integers: Tensor, stride: int, count: int, num_outputs: int, hidden: Any, hints: attention.Hints
    ) -> Tensor:
        model = self.model
        tokens, outputs, positions, table_starts, _ = integers[: _FIELDS * stride].view(_FIELDS, stride)[:, :count]
        places = AttentionMetadata(positions, table_starts, integers[_FIELDS * stride :])
        if hidden is None:
            hidden = model.embed(tokens, positions)
        context = AttentionContext(self.cache, model.first_layer, places, self.rotations)
        hidden = self._layers.run(hidden, context, hints)
        return hidden.index_select(0, outputs[:num_outputs]) if model.post_process else hidden


class _Graphs:
    """The graphs of a stage, by size, longest length and number of adapted layers, and the buffers that they read."""

    def __init__(self, stage: Stage, max_tables: int) -> None:
        model, self._rotations, self._max_tables = stage.model, stage.rotations, max_tables
        self.integers = torch.zeros(_FIELDS * GRAPH_TOKENS + max_tables + 1, dtype=torch.int32, device=model.device)
        self.every_token = torch.arange(GRAPH_TOKENS, dtype=torch.int32, device=model.device)
        shape = (0 if model.pre_process else GRAPH_TOKENS, model.config.hidden_size)
        self.hidden = torch.zeros(shape, dtype=model.activation_dtype, device=model.device)
        self.recorder = runtime.Recorder(model.device)
        self.replays: dict[tuple[int, int | None, int], Callable[[], Tensor]] = {}

    def fits(self, stage: Stage, batch: Batch) -> bool:
        return stage.rotations is self._rotations and len(batch.tables) <= self._max_tables

    def close(self) -> None:
        if self.integers.is_cuda:
            torch.cuda.synchronize(self.integers.device)  # one may be running
        self.replays.clear()


def padded_size(count: int) -> int:
    """The products work on tiles of these sizes anyway."""
    return power_of_two(count) if count <= 64 else round_up(count, 64)


def _view(values: "array[int]") -> np.ndarray:
    return np.frombuffer(values, np.int32)


def _pack(batch: Batch, stride: int, padding_block: int) -> np.ndarray:
    packed = np.zeros(_FIELDS * stride + len(batch.tables) + 1, np.int32)
    rows = packed[: _FIELDS * stride].reshape(_FIELDS, stride)
    rows[_TABLE_STARTS] = len(batch.tables)  # padding tokens have the last table, which holds only `padding_block`
    for field, values in (
        (_TOKENS, batch.tokens),
        (_OUTPUTS, batch.outputs),
        (_POSITIONS, batch.positions),
        (_TABLE_STARTS, batch.table_starts),
        (_FEED, batch.feed),
    ):
        rows[field, : len(values)] = _view(values)
    packed[_FIELDS * stride : -1], packed[-1] = _view(batch.tables), padding_block
    return packed


def _addresses(model: LanguageModel) -> list[tuple[int, torch.dtype]]:
    matrices = [module.matrix.weight for module in model.modules() if getattr(module, "matrix", None) is not None]
    return [(tensor.data_ptr(), tensor.dtype) for tensor in (*matrices, *model.parameters(), *model.buffers())]
