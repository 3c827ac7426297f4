"""Embeddings that requests bring for some positions, written over the token embeddings on the first stage."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from megaroll.base.caches import lru_by_bytes
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.models.language_model import LanguageModel

CACHE_BYTES = 256 << 20  # of embeddings, beside those that the present step needs


class EmbeddingRun(NamedTuple):
    """The part of one placeholder that lies in a step."""

    first_token: int  # in the batch
    key: bytes
    rows: range  # of the placeholder's embeddings


@dataclass
class MultimodalInput:
    """A step's placeholders, as every rank is told them."""

    runs: list[EmbeddingRun] = field(default_factory=list)
    sources: dict[bytes, Tensor] = field(default_factory=dict)  # of the keys that the first stage has yet to encode
    # Only on the leader, until it has loaded the sources.
    placeholders: dict[bytes, MultimodalPlaceholder] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.runs)

    def add(self, placeholders: list[MultimodalPlaceholder], positions: range, offset: int) -> None:
        """A sequence's `positions`, which lie `offset` further on in the batch."""
        for placeholder in placeholders:
            start = max(positions.start, placeholder.start)
            stop = min(positions.stop, placeholder.start + placeholder.length)
            if start < stop:
                rows = range(start - placeholder.start, stop - placeholder.start)
                self.runs.append(EmbeddingRun(start + offset, placeholder.key, rows))
                self.placeholders[placeholder.key] = placeholder


def position_ids(placeholders: list[MultimodalPlaceholder], positions: range) -> list[int]:
    """What the model's position encoding takes for a sequence's `positions`."""
    ids = list(positions)
    for placeholder in placeholders:
        if placeholder.position_delta:
            first = max(0, placeholder.start - positions.start)
            ids[first:] = [max(0, id - placeholder.position_delta) for id in ids[first:]]
    return ids


class EncoderCache:
    """Each rank of the first stage has one. They see the same steps, so their caches hold the same keys."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._cache: MutableMapping[bytes, Tensor] = lru_by_bytes(CACHE_BYTES, lambda embeddings: embeddings.nbytes)
        self.num_encoded = 0

    def load_sources(self, multimodal: MultimodalInput) -> None:
        """On the leader, before it sends the step out."""
        missing = (placeholder for key, placeholder in multimodal.placeholders.items() if key not in self._cache)
        multimodal.sources = {placeholder.key: placeholder.load() for placeholder in missing}
        multimodal.placeholders = {}

    def merge_into(self, hidden: Tensor, multimodal: MultimodalInput) -> Tensor:
        """Overwrite the placeholders' rows of the token embeddings `hidden`, and return it."""
        embeddings = self._embeddings(multimodal)
        for first, key, rows in multimodal.runs:
            hidden[first : first + len(rows)] = embeddings[key][rows.start : rows.stop]
        return hidden

    def forget(self) -> None:
        self._cache.clear()

    def _embeddings(self, multimodal: MultimodalInput) -> dict[bytes, Tensor]:
        """All that the step needs, by key. The hits are read before anything is stored, since storing evicts."""
        outputs = self._model.encode(list(multimodal.sources.values()))
        # Cloned, because a view would keep the encoder's whole batch alive.
        encoded = {key: output.clone() for key, output in zip(multimodal.sources, outputs, strict=True)}
        self.num_encoded += len(encoded)
        needed = {key: encoded[key] if key in encoded else self._cache[key] for _, key, _ in multimodal.runs}
        self._cache.update(needed)
        return needed
