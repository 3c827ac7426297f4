"""Embeddings that requests bring for some positions, written over the token embeddings on the first stage."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megaroll.base.caches import lru_by_bytes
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
        self._cache: MutableMapping[bytes, Tensor] = lru_by_bytes(CACHE_BYTES, lambda embeddings: embeddings.nbytes)
        self.num_encoded = 0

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
        embeddings = self._embeddings(placeholders)
        for first, key, rows in placeholders.runs:
            hidden[first : first + len(rows)] = embeddings[key][rows.start : rows.stop]
        return hidden

    def _embeddings(self, placeholders: MultimodalInput) -> dict[bytes, Tensor]:
        """All that the step needs, by key. The hits are read before anything is stored, since storing evicts."""
        outputs = self._model.encode(list(placeholders.sources.values()))
        # Cloned, because a view would keep the encoder's whole batch alive.
        encoded = {key: output.clone() for key, output in zip(placeholders.sources, outputs, strict=True)}
        self.num_encoded += len(encoded)
        needed = {key: encoded[key] if key in encoded else self._cache[key] for _, key, _ in placeholders.runs}
        self._cache.update(needed)
        return needed

    def forget(self) -> None:
        self._cache.clear()
