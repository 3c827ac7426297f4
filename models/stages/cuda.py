"""A stage on a GPU. A small step is padded to one of a few sizes, and replays that size's CUDA graph."""

import functools
from array import array

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.models.executors.cuda import CudaExecutor
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.executors.vendor import VendorExecutor
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora import active
from megaroll.models.parallel import collectives, mappings
from megaroll.models.stages.batch import Batch, as_numpy
from megaroll.models.stages.block_tables import BlockTables
from megaroll.models.stages.cuda_graphs import GRAPH_TOKENS, DeviceBatch, GraphKey, Graphs, pack, padded_size
from megaroll.models.stages.stage import Resident, Stage, StageOptions
from megaroll.ops.cuda import attention, runtime
from megaroll.ops.cuda.sampling import PendingSamplerOutput
from megaroll.ops.interface import AttentionMetadata
from megaroll.ops.sampler_types import SAMPLING_METADATA


class CudaStage(Stage):
    runs_ahead = True

    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        super().__init__(model, options._replace(num_blocks=options.num_blocks + 1))
        self._options = options
        # Both tables have their final size from the start, since replacing one would cost us the graphs.
        self.cos_sin.reserve(max(0, options.max_length - 1))
        self.resident = Resident(cdiv(options.max_length, options.block_size))
        num_entries = options.max_sequences * self.resident.table_width or options.num_blocks
        self._tables = BlockTables(num_entries, options.num_blocks, model.device)
        self._executor = (CudaExecutor if options.deterministic else VendorExecutor)(model.decoder.layers)
        self._addresses = _addresses(model)
        self._weights_may_have_moved = False
        self._graphs: Graphs | None = None
        self._sampled_tokens: Tensor | None = None
        self._spreads_experts = collectives.size_of(model.pg_collection.ep) > 1  # their row counts come to the host
        cores = model.attention_cores
        self._fewest_groups = min((core.state.num_groups for core in cores), default=1)
        self._heads_per_group = {core.num_heads // core.state.num_groups for core in cores}

    def warm_up(self) -> None:
        if self.model.device.type == "cuda":
            self.capture_graphs()

    def capture_graphs(self) -> None:
        """Run a step of padding tokens at each size. The largest goes first, so that the others fit in its memory."""
        model = self.model
        counts = range(1, min(GRAPH_TOKENS, self._options.max_tokens) + 1)
        for count in sorted({padded_size(count): count for count in counts}.values(), reverse=True):
            zeros = array("i", [0]) * count
            batch = Batch(
                tokens=zeros,
                position_ids=zeros,
                positions=zeros,
                table_starts=array("i", [self._tables.padding_start]) * count,
                outputs=array("i", range(count)),
                length=1,
            )
            shape = (count, model.config.hidden_size)
            inputs = (
                None if model.pre_process else torch.zeros(shape, dtype=model.activation_dtype, device=model.device)
            )
            hidden = self.forward(batch, inputs)
            if model.post_process:  # outside the graph, but its kernels have yet to be compiled
                self.sample(hidden, np.zeros(1, SAMPLING_METADATA)).wait()

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self._executor.logits(hidden, self.model.output_layer)
        return mappings.gather_from_region(shard, self.model.pg_collection.tp, -1)

    def sample(self, hidden: Tensor, metadata: np.ndarray, masks: np.ndarray | None = None) -> PendingSamplerOutput:
        """Does not wait. Every rank samples the same tokens, and so can `feed` them to its next step."""
        logits = self.logits(hidden)
        metadata, edited = self._without_banned_tokens(logits[:, : self.vocab_size], metadata, None)
        pending = PendingSamplerOutput(logits, metadata, self.vocab_size, self.softmax_size, edited, masks)
        self._sampled_tokens = pending.tokens
        return pending

    def weights_changed(self) -> None:
        """Graphs read the weights in place, and go only if those have moved. The next step looks."""
        self._weights_may_have_moved = True

    def sleep(self) -> None:
        """The graphs stay: they find the cache through a table of addresses."""
        self.cache.release()
        self._executor.release()

    def wake(self) -> None:
        super().wake()
        self.weights_changed()

    def _forget_recordings(self) -> None:
        """Also before a close, since NCCL cannot destroy a group while a graph that uses it exists."""
        if self._graphs is not None:
            self._graphs.close()
        self._graphs = None

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        if self._weights_may_have_moved:
            self._find_weights()
        if self._tables.update(batch):
            self._forget_recordings()
        has_embeddings = self.model.pre_process and hidden is not None  # the graphs start from the tokens
        if len(batch.tokens) > GRAPH_TOKENS or self._spreads_experts or batch.needs_python or has_embeddings:
            return self._run_eagerly(batch, hidden)
        return self._replay(batch, hidden)

    def _find_weights(self) -> None:
        model = self.model
        addresses = _addresses(model)
        moved = addresses != self._addresses
        # A capture first runs the step for real. A rank that did so alone would be a step ahead in every collective.
        if collectives.size_of(model.pg_collection.tp) > 1:
            moved = any(model.ranks.exchange(dist.get_process_group_ranks(model.pg_collection.tp), moved))
        if moved:
            self._forget_recordings()
            self._executor = type(self._executor)(model.decoder.layers)
            self._addresses = addresses
        self._weights_may_have_moved = False

    def _run_eagerly(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        num_tokens = len(batch.tokens)
        device = self.model.device
        packed = runtime.upload(pack(batch, num_tokens, self._tables.padding_start), device)
        on_device = DeviceBatch.of(packed, num_tokens, num_tokens)
        self._feed(batch, on_device)
        hints = attention.Hints(runtime.upload(self._tile_starts(batch), device), batch.length)
        return self._step(on_device, len(batch.outputs), hidden, hints)

    def _tile_starts(self, batch: Batch) -> np.ndarray:
        """The tokens that start a tile of attention in any layer."""
        sequences = as_numpy(batch.positions), as_numpy(batch.table_starts)
        starts = (
            attention.first_tokens(*sequences, heads, self.model.activation_dtype) for heads in self._heads_per_group
        )
        return functools.reduce(np.union1d, starts, np.zeros(1, np.int32))

    def _replay(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        model = self.model
        if self._graphs is None:
            self._graphs = Graphs(model)
        graphs = self._graphs
        num_tokens = len(batch.tokens)
        size = padded_size(num_tokens)

        runtime.upload(pack(batch, GRAPH_TOKENS, self._tables.padding_start), model.device, graphs.packed)
        on_device = graphs.batches[size]
        self._feed(batch, on_device)
        if hidden is not None:
            graphs.hidden[:num_tokens] = hidden
        max_length = None
        if attention.worth_splitting(size * self._fewest_groups, model.device):
            max_length = max(2 * attention.SPLIT, power_of_two(batch.length))
        key = GraphKey(size, max_length, len(active.in_use().layers))
        if key not in graphs.replays:
            hints = attention.Hints(graphs.every_token[:size], max_length)
            inputs = None if model.pre_process else graphs.hidden[:size]
            graphs.replays[key] = graphs.recorder.record(functools.partial(self._step, on_device, size, inputs, hints))
        return graphs.replays[key]()[: len(batch.outputs) if model.post_process else num_tokens]

    def _feed(self, batch: Batch, on_device: DeviceBatch) -> None:
        if count := len(batch.feed):
            assert self._sampled_tokens is not None
            torch.index_select(self._sampled_tokens, 0, on_device.feed[:count], out=on_device.tokens[:count])

    def _step(self, batch: DeviceBatch, num_outputs: int, hidden: Tensor | None, hints: attention.Hints) -> Tensor:
        """All that a graph captures."""
        model = self.model
        if hidden is None:
            hidden = model.embed(batch.tokens, batch.position_ids)
        metadata = AttentionMetadata(batch.positions, batch.table_starts, self._tables.entries)
        paged = PagedBatch(self.cache, metadata, self.cos_sin.gather(batch.position_ids))
        hidden = self._executor.run(hidden, paged, hints, model.final_norm)
        return hidden.index_select(0, batch.outputs[:num_outputs]) if model.post_process else hidden


def _addresses(model: LanguageModel) -> list[tuple[int, torch.dtype]]:
    matrices = [module.matrix.weight for module in model.modules() if getattr(module, "matrix", None) is not None]
    return [(tensor.data_ptr(), tensor.dtype) for tensor in (*matrices, *model.parameters(), *model.buffers())]
