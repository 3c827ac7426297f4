"""Kept sets, ranks and the scores of chosen tokens. The sampling kernel decides each, so they agree with its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megaroll.controllers.details import Detail, Wanted
from megaroll.models.stages.stage import Stage
from megaroll.ops.sampler_types import EDGE_MODE, NONE

_MAX_ROWS = 64  # of logits that are copied at a time
_MAX_SCORES = 1 << 15  # in one call of the kernel


@dataclass(frozen=True)
class SampledLogits:
    """The arguments of a call of `Stage.sample_logits`."""

    stage: Stage
    logits: Tensor
    edited: Tensor | None
    masks: np.ndarray | None
    num_added_tokens: int

    def details(self, metadata: np.ndarray, indexes: list[int], wanted: Mapping[int, Wanted]) -> dict[int, Detail]:
        """`metadata` holds the step's entries at `indexes`, by which `wanted` and the result know them."""
        found: dict[int, Detail] = {}
        places = [place for place, index in enumerate(indexes) if index in wanted]
        for first in range(0, len(places), _MAX_ROWS):
            some = places[first : first + _MAX_ROWS]
            entries = metadata[some]
            entries["num_top"] = 0
            asked = [wanted[indexes[place]] for place in some]
            kept_sets = iter(self._kept_sets(entries[[each.kept_set for each in asked]]))
            ranks = iter(self._ranks(entries[[each.rank for each in asked]]))
            for place, each, log_probs in zip(some, asked, self._scores(entries, asked), strict=True):
                found[indexes[place]] = Detail(
                    next(kept_sets) if each.kept_set else None,
                    next(ranks) if each.rank else None,
                    log_probs if each.tokens else None,
                )
        return found

    def _kept_sets(self, entries: np.ndarray) -> list[np.ndarray]:
        if not len(entries):
            return []
        entries["mode"] = EDGE_MODE
        edges = self.stage.sample_logits(self.logits, entries, self.edited, self.masks, self.num_added_tokens)
        rows = self._rows(entries) if self.edited is None else self.edited[self._column(entries["edited_row"])[:, 0]]
        edge = self._column(edges.log_probs)
        kept = (rows > edge) | ((rows == edge) & (self._ids() <= self._column(edges.tokens)))
        kept[:, list(self.stage.banned_tokens)] = False
        kept_sets = []
        counts = kept.sum(1).tolist()
        for ids, mask_row in zip(kept.nonzero()[:, 1].int().cpu().split(counts), entries["mask_row"], strict=True):
            tokens = ids.numpy()
            if self.masks is not None and mask_row != NONE:
                tokens = tokens[self.masks[mask_row][tokens // 32] >> (tokens % 32) & 1 == 1]
            kept_sets.append(tokens)
        return kept_sets

    def _ranks(self, entries: np.ndarray) -> list[int]:
        """Equal logits rank by token id, as among the likeliest tokens."""
        if not len(entries):
            return []
        rows = self._rows(entries)
        targets = self._column(entries["target"]).long()
        own = self.logits[self._column(entries["row"]), targets].float()
        return (((rows > own) | ((rows == own) & (self._ids() < targets))).sum(1) + 1).tolist()

    def _scores(self, entries: np.ndarray, asked: list[Wanted]) -> list[np.ndarray]:
        counts = [len(each.tokens) for each in asked]
        sources = np.repeat(np.arange(len(entries)), counts)
        targets = np.concatenate([np.asarray(each.tokens, np.int32) for each in asked])
        log_probs = np.empty(len(targets), np.float32)
        for first in range(0, len(targets), _MAX_SCORES):
            part = slice(first, first + _MAX_SCORES)
            scored = entries[sources[part]]
            scored["target"] = targets[part]
            scored["edited_row"] = scored["mask_row"] = NONE
            log_probs[part] = self.stage.sample_logits(self.logits, scored, None, None, self.num_added_tokens).log_probs
        return np.split(log_probs, np.cumsum(counts)[:-1])

    def _rows(self, entries: np.ndarray) -> Tensor:
        return self.logits[self._column(entries["row"])[:, 0], : self._vocab_size].float()

    def _ids(self) -> Tensor:
        return torch.arange(self._vocab_size, device=self.logits.device)

    def _column(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy()).to(self.logits.device)[:, None]

    @property
    def _vocab_size(self) -> int:
        return self.stage.vocab_size + self.num_added_tokens
