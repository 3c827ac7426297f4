"""Embeddings that requests bring for some positions, written over the token embeddings on the first stage."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.models.language_model import LanguageModel
from megaroll.models.stages.stage import Batch

CACHE_BYTES = 256 << 20  # of embeddings, beside those that the present step needs


@dataclass
class MultimodalInput:
    """Those of one step, as every rank is told them."""

    runs: list[tuple[int, bytes, range]] = field(default_factory=list)  # first row in the batch, key, rows of it
    position_deltas: list[tuple[range, int]] = field(default_factory=list)  # rows whose learned positions move back
    sources: dict[bytes, Tensor] = field(default_factory=dict)  # of the keys that the first stage has yet to encode
    wanted: dict[bytes, MultimodalPlaceholder] = field(
        default_factory=dict
    )  # on the leader, until it has loaded the sources

    def __bool__(self) -> bool:
        return bool(self.runs or self.position_deltas)

    def add(self, placeholders: list[MultimodalPlaceholder], positions: range, offset: int) -> None:
        """A sequence's `positions`, which lie `offset` further on in the batch."""
        for placeholder in placeholders:
            end = placeholder.start + placeholder.length
            if here := range(max(positions.start, placeholder.start), min(positions.stop, end)):
                rows = range(here.start - placeholder.start, here.stop - placeholder.start)
                self.runs.append((here.start + offset, placeholder.key, rows))
                self.wanted[placeholder.key] = placeholder
            if placeholder.position_delta and positions.stop > placeholder.start:
                first = max(positions.start, placeholder.start)
                self.position_deltas.append(
                    (range(first + offset, positions.stop + offset), placeholder.position_delta)
                )


class EncoderCache:
    """Each rank of the first stage has one. They see the same steps, so their caches hold the same keys."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._num_bytes = self.num_encoded = 0

    def load_sources(self, placeholders: MultimodalInput) -> None:
        """On the leader, before it sends the step out."""
        placeholders.sources = {
            key: placeholder.load() for key, placeholder in placeholders.wanted.items() if key not in self._cache
        }
        placeholders.wanted = {}

    def embed(self, batch: Batch, placeholders: MultimodalInput) -> Tensor:
        """The first layer's input, [tokens, hidden size]."""
        model = self._model
        tokens, positions = (torch.tensor(x, dtype=torch.int32, device="cpu") for x in (batch.tokens, batch.positions))
        for rows, position_delta in placeholders.position_deltas:
            positions[rows.start : rows.stop] -= position_delta
        hidden = model.embed(tokens.to(model.device), positions.clamp_(min=0).to(model.device))
        for key, embeddings in zip(
            placeholders.sources, model.encode(list(placeholders.sources.values())), strict=True
        ):
            self._cache[key] = embeddings.clone()  # a view would keep its whole batch alive
            self._num_bytes += embeddings.nbytes
            self.num_encoded += 1
        for first, key, rows in placeholders.runs:
            self._cache.move_to_end(key)
            hidden[first : first + len(rows)] = self._cache[key][rows.start : rows.stop]
        in_use = len({key for _, key, _ in placeholders.runs})
        while self._num_bytes > CACHE_BYTES and len(self._cache) > in_use:
            self._num_bytes -= self._cache.popitem(last=False)[1].nbytes
        return hidden

    def forget(self) -> None:
        self._cache.clear()
        self._num_bytes = 0
