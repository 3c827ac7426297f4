"""A stage on a GPU. A small step is padded to one of a few sizes, and replays that size's CUDA graph."""

import functools
from array import array
from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.rounding import cdiv
from megaroll.models.executors.cuda import CudaExecutor, attention_shapes
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.executors.vendor import VendorExecutor
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.parallel.cuda_collectives import Share, all_gather, to_owners
from megaroll.models.parallel.groups import GATHERED_TOKENS
from megaroll.models.stages.batch import NO_STATE, ZERO_STATE, Batch, as_numpy
from megaroll.models.stages.block_tables import BlockTables
from megaroll.models.stages.cuda_graphs import GRAPH_TOKENS, DeviceBatch, GraphKey, Graphs, pack, padded_size
from megaroll.models.stages.stage import Resident, Stage, StageOptions
from megaroll.models.state import StageCache
from megaroll.ops.cuda import runtime, sampling, work_lists
from megaroll.ops.cuda.cache import PagedCache
from megaroll.ops.cuda.edits import LogitsEditor
from megaroll.ops.cuda.recurrence import StateSlots
from megaroll.ops.cuda.sampling import OwnEntries, PendingSamplerOutput
from megaroll.ops.interface import AttentionMetadata, CosSin
from megaroll.ops.recurrence import StateMetadata
from megaroll.ops.sampler_types import EDITS_NOT_FINITE, SAMPLING_METADATA, LogitsEdits

MIN_SHARDED_ROWS = 16  # for fewer, one gather of the logits is less work than the sampler's three small ones
_POSITIONS, _TABLE_STARTS = map(DeviceBatch._fields.index, ("positions", "table_starts"))


class CudaStage(Stage):
    runs_ahead = True
    samples_any_rows = True

    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        super().__init__(model, options)
        # Both tables have their final size from the start, since replacing one would cost us the graphs.
        self.cos_sin.reserve(max(0, options.max_length - 1))
        self.resident = Resident(cdiv(options.max_length, options.block_size), options.max_logits_rows)
        self._editor = LogitsEditor(self.vocab_size, options.max_sequences, model.device)
        num_entries = options.max_sequences * self.resident.table_width or options.num_blocks
        self._tables = BlockTables(num_entries, options.num_blocks, model.device)
        self._window_tables = None
        if options.num_window_blocks:
            self._window_tables = BlockTables(num_entries, options.num_window_blocks, model.device)
        self._executor = (CudaExecutor if options.deterministic else VendorExecutor)(model.decoder.layers, GRAPH_TOKENS)
        self._addresses = _addresses(model)
        self._weights_may_have_moved = False
        self._graphs: Graphs | None = None
        self._sampled_tokens: Tensor | None = None
        has_experts = any(layer.is_moe_layer for layer in model.decoder.layers)
        self._spreads_experts = has_experts and collectives.size_of(model.pg_collection.ep) > 1
        self._shapes = attention_shapes(model.attention_cores, model.activation_dtype)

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
                state_reads=array("i", [ZERO_STATE]) * count,
                length=1,
            )
            shape = (count, model.config.hidden_size)
            inputs = (
                None if model.pre_process else torch.zeros(shape, dtype=model.activation_dtype, device=model.device)
            )
            hidden = self.forward(batch, inputs)
            if model.post_process:  # outside the graph, but its kernels have yet to be compiled
                self.sample(hidden, np.zeros(1, SAMPLING_METADATA)).wait()

    def skip(self, batch: Batch) -> None:
        super().skip(batch)
        self._update_tables(batch)

    def serve_experts(self) -> None:
        if self._spreads_experts:
            self._run(Batch(), None)

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self._logits_shard(hidden)
        if collectives.size_of(self.model.pg_collection.tp) == 1:
            return shard
        return self._stacked(shard).transpose(0, 1).flatten(1)

    def _logits_shard(self, hidden: Tensor) -> Tensor:
        head = self.model.output_layer
        return head.capped(self._executor.logits(hidden, head))

    def sample(self, hidden: Tensor, metadata: np.ndarray, masks: np.ndarray | None = None) -> PendingSamplerOutput:
        """Does not wait. Every rank gets the same tokens, and so can `feed` them to its next step."""
        is_plain = masks is None and not self.banned_tokens
        if is_plain and self._keeps_sharded(hidden) and sampling.works_on_shards(metadata):
            shards = sampling.Shards(collectives.rank_in(self.model.pg_collection.tp), self._stacked)
            return self._sample(self._logits_shard(hidden), metadata, shards=shards)
        logits, metadata, ours = self._whole_rows(hidden, metadata)
        return self._sample(logits, metadata, None, masks, ours)

    def edit_and_sample(
        self, hidden: Tensor, metadata: np.ndarray, edits: LogitsEdits, masks: np.ndarray | None
    ) -> PendingSamplerOutput:
        logits, metadata, ours = self._whole_rows(hidden, metadata)
        indexes = None if ours is None else ours.indexes
        copies_all = bool(self.banned_tokens)
        metadata, edited = self._editor.edit(logits, metadata, edits, self._sampled_tokens, copies_all, indexes)
        return self._sample(logits, metadata, edited, masks, ours)

    def _keeps_sharded(self, hidden: Tensor) -> bool:
        return collectives.size_of(self.model.pg_collection.tp) > 1 and len(hidden) >= MIN_SHARDED_ROWS

    def _whole_rows(self, hidden: Tensor, metadata: np.ndarray) -> tuple[Tensor, np.ndarray, OwnEntries | None]:
        """Logits over the whole vocabulary, and their entries. With TP, only those of this rank's share of the rows."""
        if not self._keeps_sharded(hidden):
            return self.logits(hidden), metadata, None
        tp = self.model.pg_collection.tp
        share = Share(len(hidden), tp)
        sizes = [share.size(rank) for rank in range(collectives.size_of(tp))]
        logits = to_owners(self._logits_shard(hidden), sizes, tp).transpose(0, 1).flatten(1)
        owners, rows = np.divmod(metadata["row"], share.most)
        indexes = np.flatnonzero(owners == collectives.rank_in(tp))
        ours = metadata[indexes]
        ours["row"] = rows[indexes]
        return logits, ours, OwnEntries(indexes, metadata, self._stacked)

    def _stacked(self, x: Tensor) -> Tensor:
        """Every TP rank's `x`."""
        return all_gather(x[None], self.model.pg_collection.tp)

    def _sample(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
        shards: sampling.Shards | OwnEntries | None = None,
    ) -> PendingSamplerOutput:
        metadata, edited = self._without_banned_tokens(logits[:, : self.vocab_size], metadata, edited)
        sizes = self.vocab_size, self.softmax_size
        pending = PendingSamplerOutput(logits, metadata, *sizes, edited, masks, shards, EDITS_NOT_FINITE)
        self._sampled_tokens = pending.tokens
        return pending

    def weights_changed(self) -> None:
        """Graphs read the weights in place, and go only if those have moved. The next step looks."""
        self._weights_may_have_moved = True

    def sleep(self) -> None:
        super().sleep()
        self._executor.release()

    def release_cache(self) -> None:
        """The graphs stay: they find the cache through a table of addresses."""
        self.cache.release()
        self._editor.release()

    def wake(self) -> None:
        super().wake()
        self.weights_changed()

    def _new_cache(self, options: StageOptions) -> StageCache:
        """The last block of each pool is for padding tokens."""
        window_blocks = options.num_window_blocks and options.num_window_blocks + 1
        return super()._new_cache(options._replace(num_blocks=options.num_blocks + 1, num_window_blocks=window_blocks))

    def _replace_cache(self, options: StageOptions) -> None:
        """The new cache takes over the table of addresses that the graphs read."""
        cache = self._new_cache(options)
        for new, old in cast(
            Iterable[tuple[PagedCache, PagedCache]], zip(cache.caches, self.cache.caches, strict=True)
        ):
            new.addresses = old.addresses.copy_(new.addresses)
        pools = zip(cache.recurrent.pools, self.cache.recurrent.pools, strict=True)
        for new_pool, old_pool in cast(Iterable[tuple[StateSlots, StateSlots]], pools):
            new_pool.addresses = old_pool.addresses.copy_(new_pool.addresses)
        self.cache = cache
        self._tables.set_padding_block(options.num_blocks)
        if self._window_tables is not None:
            self._window_tables.set_padding_block(options.num_window_blocks)

    def _update_tables(self, batch: Batch) -> None:
        """Both get the same indexes, and so grow together."""
        if self._tables.update(batch.tables, batch.table_indexes):
            self.forget_recordings()
        if self._window_tables is not None:
            self._window_tables.update(batch.window_tables, batch.table_indexes)

    def forget_recordings(self) -> None:
        """Also before a close, since NCCL cannot destroy a group while a graph that uses it exists."""
        if self._graphs is not None:
            self._graphs.close()
        self._graphs = None

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        if self._weights_may_have_moved:
            self._find_weights()
        self._update_tables(batch)
        has_embeddings = self.model.pre_process and hidden is not None  # the graphs start from the tokens
        needs_launches = len(batch.tokens) > GRAPH_TOKENS or has_embeddings or not self.cache.is_allocated
        needs_launches |= batch.mrope_positions is not None
        size = None if needs_launches else padded_size(len(batch.tokens))
        others_capture = False
        if self._spreads_experts:
            size, others_capture = self._agree_on_graph(size, len(batch.tokens))
        if size is not None:
            return self._replay(batch, hidden, size, others_capture)
        if batch.tokens:
            return self._run_eagerly(batch, hidden)
        model = self.model
        no_rows = torch.empty(0, model.config.hidden_size, dtype=model.activation_dtype, device=model.device)
        self._executor.serve_experts(no_rows)
        return no_rows

    def _agree_on_graph(self, size: int | None, num_tokens: int) -> tuple[int | None, bool]:
        """The ranks that share experts all run the largest of their graphs, or all run none.

        Also returns whether any of them has yet to capture it. Then all must, as in `_find_weights`.
        """
        ranks = self.model.ranks
        replays = {} if self._graphs is None else self._graphs.replays
        captured = {key.num_tokens for key in replays if key == _graph_key(key.num_tokens)}
        sizes, all_captured, tokens = zip(*ranks.exchange(ranks.stage_peers, (size, captured, num_tokens)), strict=True)
        ep = self.model.pg_collection.ep
        if None in sizes or max(sizes) * collectives.size_of(ep) > GATHERED_TOKENS:
            peers = dist.get_process_group_ranks(ep)
            self._executor.ep_tokens = [tokens[ranks.stage_peers.index(rank)] for rank in peers]
            return None, False
        largest = max(sizes)
        return largest, any(largest not in each for each in all_captured)

    def _find_weights(self) -> None:
        model = self.model
        addresses = _addresses(model)
        moved = addresses != self._addresses
        # A capture first runs the step for real. A rank that did so alone would be a step ahead in every collective.
        if collectives.size_of(model.pg_collection.tp) > 1:
            moved = any(model.ranks.exchange(dist.get_process_group_ranks(model.pg_collection.tp), moved))
        if moved:
            self.forget_recordings()
            self._executor = type(self._executor)(model.decoder.layers, GRAPH_TOKENS)
            self._addresses = addresses
        self._weights_may_have_moved = False

    def _run_eagerly(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        num_tokens = len(batch.tokens)
        device = self.model.device
        packed = pack(batch, num_tokens, self._tables.padding_start)
        on_device = DeviceBatch.of(runtime.upload(packed, device), num_tokens, num_tokens)
        self._feed(batch, on_device)
        work = work_lists.for_one_step(self._shapes, self._on_host(packed, num_tokens), device)
        starts = None
        if batch.state_reads:
            starts = runtime.upload(np.flatnonzero(as_numpy(batch.state_reads) != NO_STATE).astype(np.int32), device)
        cos_sin = self.mrope_cos_sin(batch)
        return self._step(on_device, len(batch.outputs), hidden, work, cos_sin=cos_sin, chunk_starts=starts)

    def _on_host(self, packed: np.ndarray, num_tokens: int) -> work_lists.Step:
        rows = packed.reshape(len(DeviceBatch._fields), -1)
        positions, table_starts = rows[_POSITIONS, :num_tokens], rows[_TABLE_STARTS, :num_tokens]
        step = work_lists.Step(positions, table_starts, self._tables.on_host, self._options.block_size)
        return step if self._window_tables is None else step._replace(window_tables=self._window_tables.on_host)

    def _replay(self, batch: Batch, hidden: Tensor | None, size: int, others_capture: bool) -> Tensor:
        model = self.model
        if self._graphs is None:
            self._graphs = Graphs(model, self._shapes)
        graphs = self._graphs
        num_tokens = len(batch.tokens)

        packed = pack(batch, GRAPH_TOKENS, self._tables.padding_start)
        runtime.upload(packed, model.device, graphs.packed)
        graphs.work.write(self._on_host(packed, size))
        on_device = graphs.batches[size]
        self._feed(batch, on_device)
        if hidden is not None:
            graphs.hidden[:num_tokens] = hidden
        if adapted := next(iter(active.in_use().layers.values()), None):
            adapted.tokens.pad(size)  # a graph fixes their count, and other ranks may have chosen a larger graph
        key = _graph_key(size)
        if others_capture or key not in graphs.replays:
            inputs = None if model.pre_process else graphs.hidden[:size]
            step = functools.partial(self._step, on_device, size, inputs, graphs.work.for_graph(size), for_graph=True)
            # Recording runs the step, and a recurrent state must advance only once.
            writes = on_device.state_writes.clone()
            on_device.state_writes.fill_(NO_STATE)
            graphs.replays[key] = graphs.recorder.record(step)
            on_device.state_writes.copy_(writes)
        result = graphs.replays[key]()
        self._executor.report_routes(size, num_tokens)
        return result[: len(batch.outputs) if model.post_process else num_tokens]

    def _feed(self, batch: Batch, on_device: DeviceBatch) -> None:
        if count := len(batch.feed):
            assert self._sampled_tokens is not None
            assert count == len(batch.tokens)
            # A padding token gets the first one's, which does as well as any.
            torch.index_select(self._sampled_tokens, 0, on_device.feed, out=on_device.tokens)

    def _step(
        self,
        batch: DeviceBatch,
        num_outputs: int,
        hidden: Tensor | None,
        work: work_lists.WorkLists,
        for_graph: bool = False,
        cos_sin: Mapping[RotaryEmbedding, CosSin] | None = None,
        chunk_starts: Tensor | None = None,
    ) -> Tensor:
        """All that a graph captures."""
        model = self.model
        if hidden is None:
            hidden = model.embed(batch.tokens, batch.position_ids)
        metadata = AttentionMetadata(batch.positions, batch.table_starts, self._tables.entries)
        window_tables = None if self._window_tables is None else self._window_tables.entries
        states = StateMetadata(batch.state_reads, batch.state_writes, chunk_starts)
        cos_sin = cos_sin or self.cos_sin.gather(batch.position_ids)
        paged = PagedBatch(self.cache, metadata, cos_sin, window_tables, states)
        hidden, deepstack = model.split_deepstack(hidden)
        hidden = self._executor.run(hidden, paged, work, model.final_norm, for_graph, deepstack)
        return hidden.index_select(0, batch.outputs[:num_outputs]) if model.post_process else hidden


def _graph_key(size: int) -> GraphKey:
    return GraphKey(size, len(active.in_use().layers))


def _addresses(model: LanguageModel) -> list[tuple[int, torch.dtype]]:
    matrices = [module.matrix.weight for module in model.modules() if getattr(module, "matrix", None) is not None]
    return [(tensor.data_ptr(), tensor.dtype) for tensor in (*matrices, *model.parameters(), *model.buffers())]
