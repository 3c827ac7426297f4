"""The adapters that a rank holds ready to run, each sharded as its base layers are."""

import contextlib
import functools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.models import weights
from megaroll.models.architecture import Architecture
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import RowLinear
from megaroll.models.lora import active
from megaroll.models.lora.active import Adapted, InUse
from megaroll.models.lora.trained import trained_adapter_of
from megaroll.models.parallel import collectives
from megaroll.models.stages.batch import Batch
from megaroll.ops import memory
from megaroll.ops.adapters import NO_SLOT, Bank, Groups, LowRank
from megaroll.ops.backends import uses_triton

EMBEDDING = "embedding.word_embeddings"
HEAD = "output_layer"


@dataclass(frozen=True, kw_only=True, eq=False)
class AdapterWeights:
    """An adapter on the host, unsharded, under Megatron's module names and with its order of rows."""

    digest: bytes
    factors: dict[str, LowRank]  # the embedding's inputs are the tokens, added ones included
    added_inputs: Tensor | None = None  # [added tokens, hidden]: their embeddings
    added_outputs: Tensor | None = None  # and their rows of the output layer, with the adapter merged in

    @property
    def num_added_tokens(self) -> int:
        return 0 if self.added_inputs is None else len(self.added_inputs)


@dataclass
class _Slot:
    digest: bytes = b""
    memory: Tensor | None = None
    table: Tensor | None = None  # [tokens, rank]: the embedding's first factor
    added_inputs: Tensor | None = None
    added_outputs: Any = None  # a matrix
    adapts_head: bool = False


def output_parts(architecture: Architecture, name: str, outputs: int) -> np.ndarray:
    """For each row of a layer: 0, 1 or 2 for query, key or value, and 0 or 1 for gate or up."""
    if name.endswith("linear_qkv"):
        groups = architecture.num_query_groups
        size = architecture.kv_channels
        return np.tile(np.repeat([0, 1, 2], [outputs // groups - 2 * size, size, size]), groups)
    count = 2 if name.endswith("linear_fc1") and architecture.gated_linear_unit else 1
    return np.repeat(np.arange(count), outputs // count)


class AdapterSlots:
    """Takes no memory until an adapter is loaded. All ranks of a replica load the same adapters in the same steps.

    One more slot holds the adapter that an attached trainer is training, for the tokens that have no other.
    """

    def __init__(self, model: LanguageModel, num_slots: int, max_rank: int, max_tokens: int) -> None:
        self._model = model
        self._max_rank = max_rank
        self._max_tokens = max_tokens
        self._slots = [_Slot() for _ in range(num_slots + 1)]
        self._trained_slot = num_slots
        self._banks: dict[str, Bank] = {}
        self._layers: dict[torch.nn.Module, Adapted] = {}
        self.weights_changed()

    def weights_changed(self) -> bool:
        """The next step reads the trained adapter anew. Returns whether the banks, which graphs read, were replaced."""
        self._empty(self._trained_slot)
        self._trained = trained_adapter_of(self._model)
        if self._trained is None or self._trained.rank <= self._max_rank:
            return False
        self._max_rank = self._trained.rank
        self.forget()
        self._banks = {}
        self._layers = {}
        return True

    def not_loaded(self, adapters: dict[int, AdapterWeights]) -> dict[int, AdapterWeights]:
        """Those of `adapters`, by slot, that their slots do not hold yet."""
        return {slot: adapter for slot, adapter in adapters.items() if self._slots[slot].digest != adapter.digest}

    def load(self, slot: int, adapter: AdapterWeights) -> None:
        model = self._model
        old = self._slots[slot].memory
        self._empty(slot)
        ours = {name: factors for name, factors in adapter.factors.items() if name in self._places}
        sharded = {name: self._shard(name, factors) for name, factors in ours.items()}
        new = _Slot(adapter.digest, self._write(slot, sharded, old))
        if EMBEDDING in ours:
            new.table = ours[EMBEDDING].a.T.to(model.device, torch.float32).contiguous()
        if model.pre_process and adapter.added_inputs is not None:
            new.added_inputs = adapter.added_inputs.to(model.device, model.activation_dtype)
        if model.post_process and adapter.added_outputs is not None:
            hidden_size = model.architecture.hidden_size
            new.added_outputs = model.kernels.empty_matrix(adapter.num_added_tokens, hidden_size, torch.float32)
            new.added_outputs.write(0, adapter.added_outputs.to(model.device))
        new.adapts_head = HEAD in ours
        self._slots[slot] = new

    def forget(self) -> None:
        for slot in range(len(self._slots)):
            self._empty(slot)

    def applied(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Around a stage's forward pass."""
        if not batch.slots and self._trained is None:
            return contextlib.nullcontext()
        slots = np.frombuffer(batch.slots, np.int32) if batch.slots else np.full(len(batch.positions), NO_SLOT)
        if self._trained is not None:
            slots = np.where(slots == NO_SLOT, self._trained_slot, slots)
            if self._slots[self._trained_slot].memory is None:
                self._slots[self._trained_slot].memory = self._write(self._trained_slot, self._trained.low_ranks())
        tokens, outputs = self._groups
        tokens.assign(slots)
        outputs.assign(slots[np.frombuffer(batch.outputs, np.int32)])
        embedders = {
            index: slot
            for index, slot in self._among(slots).items()
            if slot.table is not None or slot.added_inputs is not None
        }
        embed = functools.partial(self._embed, batch.slots, embedders) if embedders else None
        return active.using(InUse(self._layers, embed))

    def changes_logits(self, slots: np.ndarray) -> bool:
        return any(slot.adapts_head or slot.added_outputs is not None for slot in self._among(slots).values())

    def logits(self, hidden: Tensor, slots: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor, int]]:
        """Rows of `hidden` that share a vocabulary, their logits, and how many tokens it adds to the model's."""
        model = self._model
        outputs = self._groups[1]
        used = self._among(slots)
        layers: dict[torch.nn.Module, Adapted] = {}
        if any(slot.adapts_head for slot in used.values()):
            outputs.assign(slots)
            leaves = collectives.local_leaves(hidden.shape[1], None)
            layers[model.output_layer] = Adapted(self._banks[HEAD], outputs, outputs, leaves)
        with active.using(InUse(layers)):
            logits = model.logits(hidden)
        wider = [index for index, slot in used.items() if slot.added_outputs is not None]
        if len(rows := np.flatnonzero(~np.isin(slots, wider))):
            yield rows, logits[rows.tolist()] if wider else logits, 0
        for index in wider:
            rows = np.flatnonzero(slots == index)
            added = model.kernels.linear(hidden[rows.tolist()], used[index].added_outputs, wide=True)
            added = model.output_layer.capped(added)
            yield rows, torch.cat([logits[rows.tolist(), : model.architecture.vocab_size], added], 1), added.shape[1]

    @functools.cached_property
    def _groups(self) -> tuple[Groups, Groups]:
        device = self._model.device
        tokens, outputs = (Groups(self._max_tokens, len(self._slots), device, uses_triton(device)) for _ in range(2))
        return tokens, outputs

    @functools.cached_property
    def _places(self) -> dict[str, tuple[Any, weights.Part]]:
        """The modules of this rank that adapters can change, and their parts of the unsharded weights."""
        model = self._model
        shape = self._model.architecture
        places = {
            shard.name.removesuffix(".weight"): (shard.module, shard.part)
            for shard in weights.shards(model)
            if shard.is_matrix and shard.name.startswith("decoder.")
        }
        if model.pre_process:  # its first factor is looked up, and its second is small: every rank has both whole
            places[EMBEDDING] = model.embedding.word_embeddings, weights.Part((range(shape.hidden_size),), range(0))
        if model.post_process:
            head: Any = model.output_layer
            count = head.output_size_per_partition
            first = count * collectives.rank_in(model.pg_collection.tp)
            places[HEAD] = model.output_layer, weights.Part((range(first, first + count),), range(shape.hidden_size))
        return places

    def _shard(self, name: str, factors: LowRank) -> LowRank:
        part = self._places[name][1]
        b = factors.b
        if (missing := part.rows[-1].stop - len(b)) > 0:  # the vocabulary's padding
            b = torch.nn.functional.pad(b, (0, 0, 0, missing))
        b = torch.cat([b[run.start : run.stop] for run in part.rows])
        return LowRank(factors.a[:, part.columns.start : part.columns.stop], b, factors.parts)

    def _bank(self, name: str) -> Bank:
        if name in self._banks:
            return self._banks[name]
        model = self._model
        module, part = self._places[name]
        outputs = part.shape[0] * collectives.size_of(model.pg_collection.tp)
        whole = output_parts(model.architecture, name, outputs)
        parts = np.concatenate([whole[run.start : run.stop] for run in part.rows])
        projections = 4 if name.endswith(".in_proj") else int(whole.max()) + 1  # Qwen3.5 has so many in one part
        sizes = len(part.columns), len(self._slots), self._max_rank * projections
        bank = self._banks[name] = Bank(parts, *sizes, model.kernels.ADAPTER_TILE, model.device)
        if isinstance(module, RowLinear):
            self._layers[module] = Adapted(bank, *self._groups, module.leaves, module.tp_group)
        elif name not in (EMBEDDING, HEAD):
            self._layers[module] = Adapted(bank, *self._groups, collectives.local_leaves(bank.inputs, None))
            for head_part in getattr(module, "head_parts", ()):  # now, and not while a graph is captured
                self._layers[module].by_head(head_part)
        return bank

    def _write(self, slot: int, sharded: dict[str, LowRank], old: Tensor | None = None) -> Tensor:
        """Returns the slot's memory, which is `old` if that is large enough."""
        sizes = [self._bank(name).num_floats(factors) for name, factors in sharded.items()]
        floats = old if old is not None and len(old) >= sum(sizes) else self._allocate(sum(sizes))
        for (name, factors), part in zip(sharded.items(), floats[: sum(sizes)].split(sizes), strict=True):
            self._banks[name].write(slot, factors, part)
        return floats

    def _allocate(self, floats: int) -> Tensor:
        if self._model.device.type == "cpu":
            return memory.zeros(max(1, floats), torch.float32)
        return torch.empty(floats, dtype=torch.float32, device=self._model.device)

    def _empty(self, slot: int) -> None:
        self._slots[slot] = _Slot()
        for bank in self._banks.values():
            bank.clear(slot)

    def _among(self, slots: np.ndarray) -> dict[int, _Slot]:
        return {index: self._slots[index] for index in sorted({*slots.tolist()}) if index >= 0}

    def _embed(self, slots: "array[int]", embedders: dict[int, _Slot], ids: Tensor, out: Tensor) -> None:
        model = self._model
        bank = self._banks.get(EMBEDDING)
        ids = ids.flatten().long()
        out = out.view(-1, out.shape[-1])
        first_added = model.architecture.vocab_size
        shrunk = out.new_zeros(len(ids), bank.width if bank else 0, dtype=torch.float32)
        for index, slot in embedders.items():
            rows = torch.from_numpy(np.flatnonzero(np.frombuffer(slots, np.int32) == index)).to(ids.device)
            tokens = ids[rows]
            if slot.added_inputs is not None:
                added = slot.added_inputs[(tokens - first_added).clamp(0, len(slot.added_inputs) - 1)]
                out[rows] = torch.where(tokens[:, None] >= first_added, added, out[rows])
            if slot.table is not None:
                shrunk[rows, : slot.table.shape[1]] = slot.table[tokens.clamp(0, len(slot.table) - 1)]
        if bank is not None:
            model.kernels.expand(shrunk, bank, self._groups[0], out)


def output_slots(batch: Batch) -> np.ndarray:
    return np.frombuffer(batch.slots, np.int32)[np.frombuffer(batch.outputs, np.int32)]
