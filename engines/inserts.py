"""Embeddings that requests bring for some positions, written over the token embeddings on the first stage."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megaroll.controllers.request import Insert
from megaroll.models.language_model import LanguageModel
from megaroll.models.stage import Batch

CACHE_BYTES = 256 << 20  # of embeddings, beside those that the present step needs


@dataclass
class StepInserts:
    """Those of one step, as every rank is told them."""

    runs: list[tuple[int, bytes, range]] = field(default_factory=list)  # first row in the batch, key, rows of it
    setbacks: list[tuple[range, int]] = field(default_factory=list)  # rows whose learned positions move back
    sources: dict[bytes, Tensor] = field(default_factory=dict)  # of the keys that the first stage has yet to encode
    wanted: dict[bytes, Insert] = field(default_factory=dict)  # on the leader, until it has loaded the sources

    def __bool__(self) -> bool:
        return bool(self.runs or self.setbacks)

    def add(self, inserts: list[Insert], positions: range, offset: int) -> None:
        """A sequence's `positions`, which lie `offset` further on in the batch."""
        for insert in inserts:
            end = insert.start + insert.length
            if here := range(max(positions.start, insert.start), min(positions.stop, end)):
                rows = range(here.start - insert.start, here.stop - insert.start)
                self.runs.append((here.start + offset, insert.key, rows))
                self.wanted[insert.key] = insert
            if insert.setback and positions.stop > insert.start:
                first = max(positions.start, insert.start)
                self.setbacks.append((range(first + offset, positions.stop + offset), insert.setback))


class Inserter:
    """Each rank of the first stage has one. They see the same steps, so their caches hold the same keys."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._num_bytes = self.num_encoded = 0

    def load_sources(self, inserts: StepInserts) -> None:
        """On the leader, before it sends the step out."""
        inserts.sources = {key: insert.load() for key, insert in inserts.wanted.items() if key not in self._cache}
        inserts.wanted = {}

    def embed(self, batch: Batch, inserts: StepInserts) -> Tensor:
        """The first layer's input, [tokens, hidden size]."""
        model = self._model
        tokens, positions = (torch.tensor(x, dtype=torch.int32, device="cpu") for x in (batch.tokens, batch.positions))
        for rows, setback in inserts.setbacks:
            positions[rows.start : rows.stop] -= setback
        hidden = model.embed(tokens.to(model.device), positions.clamp_(min=0).to(model.device))
        for key, embeddings in zip(inserts.sources, model.encode(list(inserts.sources.values())), strict=True):
            self._cache[key] = embeddings.clone()  # a view would keep its whole batch alive
            self._num_bytes += embeddings.nbytes
            self.num_encoded += 1
        for first, key, rows in inserts.runs:
            self._cache.move_to_end(key)
            hidden[first : first + len(rows)] = self._cache[key][rows.start : rows.stop]
        in_use = len({key for _, key, _ in inserts.runs})
        while self._num_bytes > CACHE_BYTES and len(self._cache) > in_use:
            self._num_bytes -= self._cache.popitem(last=False)[1].nbytes
        return hidden

    def forget(self) -> None:
        self._cache.clear()
        self._num_bytes = 0
