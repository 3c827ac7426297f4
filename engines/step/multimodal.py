"""Embeddings that requests bring for some positions, written over the token embeddings on the first stage."""

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.caches import lru_by_bytes
from megaroll.controllers.request import MultimodalPlaceholder, PatchGrid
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
    grids: list[tuple[int, np.ndarray]] = field(default_factory=list)  # a run's first token, and its mRoPE positions

    def __bool__(self) -> bool:
        return bool(self.runs)

    def add(self, placeholders: list[MultimodalPlaceholder], positions: range, offset: int) -> None:
        """A sequence's `positions`, which lie `offset` further on in the batch."""
        position_delta = 0
        for placeholder in placeholders:
            start = max(positions.start, placeholder.start)
            stop = min(positions.stop, placeholder.start + placeholder.length)
            if start < stop:
                rows = range(start - placeholder.start, stop - placeholder.start)
                self.runs.append(EmbeddingRun(start + offset, placeholder.key, rows))
                self.placeholders[placeholder.key] = placeholder
                if placeholder.grid is not None:
                    first_id = placeholder.start - position_delta
                    self.grids.append((start + offset, first_id + grid_positions(placeholder.grid, rows)))
            position_delta += placeholder.position_delta

    def take_mrope_positions(self, position_ids: Sequence[int]) -> np.ndarray | None:
        """`Batch.mrope_positions`, once all sequences are added."""
        if not self.grids:
            return None
        grids = self.grids
        self.grids = []
        return mrope_positions(position_ids, grids)


def grid_positions(grid: PatchGrid, rows: range) -> np.ndarray:
    """[rows, (time, row, column)], for some of a placeholder's embeddings."""
    row, column = np.divmod(np.arange(rows.start, rows.stop), grid.columns)
    return np.stack([np.full_like(row, grid.time), row, column], axis=1)


def mrope_positions(position_ids: Sequence[int], grids: Iterable[tuple[int, np.ndarray]]) -> np.ndarray:
    """Text has its position id on all three axes. `grids` replace those from some token on."""
    positions = np.array(position_ids, np.int32)[:, None].repeat(3, axis=1)
    for first, own in grids:
        positions[first : first + len(own)] = own
    return positions


def position_ids(placeholders: list[MultimodalPlaceholder], positions: range) -> list[int]:
    """What the model's position encoding takes for a sequence's `positions`."""
    ids: list[int] = []
    position_delta = 0
    for placeholder in placeholders:
        if placeholder.start > positions.start:
            stop = min(placeholder.start, positions.stop)
            ids += range(positions.start + len(ids) - position_delta, stop - position_delta)
        position_delta += placeholder.position_delta
    ids += range(positions.start + len(ids) - position_delta, positions.stop - position_delta)
    return ids if min(ids) >= 0 else [max(0, id) for id in ids]


def widened(hidden: Tensor, width: int) -> Tensor:
    return hidden if hidden.shape[1] == width else torch.nn.functional.pad(hidden, (0, width - hidden.shape[1]))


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
        """Overwrite the placeholders' rows of the token embeddings `hidden`, and return it.

        It gets wider where they have deepstack features, which are zero for text.
        """
        embeddings = self._embeddings(multimodal)
        hidden = widened(hidden, next(iter(embeddings.values())).shape[1])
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
