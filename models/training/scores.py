"""From hidden states to log-probabilities and entropies, a chunk of tokens at a time.

Under TP a rank keeps only its shard of the logits. For the softmax the ranks trade shards for whole rows, so that
the engine's own sampler scores them, and no rank holds more than its share.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.models.training import autograd
from megaroll.models.training.recomputation import recomputed
from megaroll.ops import sampler_types
from megaroll.ops.training import training_kernels_for

CHUNK_ROWS = 1024  # for each TP rank


class Scoring(NamedTuple):
    temperature: float
    vocab_size: int
    entropy: bool


def score(
    model: LanguageModel, hidden: Tensor, rows: list[int], targets: list[int], scoring: Scoring, recompute: bool
) -> Tensor:
    """[1, targets], the log-probability of each after its row of `hidden`; with entropies, [2, targets]."""
    distinct, places = np.unique(rows, return_inverse=True)
    order = places.argsort(kind="stable")
    places = places[order]
    sorted_targets = np.array(targets)[order]
    size = CHUNK_ROWS * collectives.size_of(model.pg_collection.tp)
    edges = places.searchsorted(range(0, len(distinct) + size, size))
    inputs = hidden.index_select(0, torch.tensor(distinct, device=hidden.device)).split(size)
    parameters = list(model.output_layer.parameters()) or [model.embedding.word_embeddings.weight]
    parts = []
    for x, (start, end) in zip(inputs, itertools.pairwise(edges), strict=True):
        chunk = _Chunk(model, places[start:end] % size, sorted_targets[start:end], scoring)
        parts.append(recomputed(chunk, x, parameters) if recompute else chunk(x))
    return torch.cat(parts, dim=1).index_select(1, torch.tensor(order.argsort(), device=hidden.device))


class _Chunk:
    """`rows` ascend. A second call computes only the logits again."""

    def __init__(self, model: LanguageModel, rows: np.ndarray, targets: np.ndarray, scoring: Scoring) -> None:
        self._model = model
        self._group = model.pg_collection.tp
        self._rows = rows
        self._targets = targets
        self._scoring = scoring
        self._scale = min(1 / scoring.temperature, 1e30)  # as in the samplers
        self._found: tuple[Tensor, Tensor] | None = None  # the targets' log-probabilities, and the rows' statistics

    def __call__(self, hidden: Tensor) -> Tensor:
        shard = self._model.logits_shard(hidden)
        if self._found is None:
            self._found = self._softmax(shard.detach(), self._scoring.entropy or autograd.tracked(shard))
        return _Scores.apply(shard, self)

    def results(self) -> Tensor:
        assert self._found is not None
        log_probs, statistics = self._found
        if not self._scoring.entropy:
            return torch.stack([log_probs])
        return torch.stack([log_probs, statistics[torch.tensor(self._rows, device=statistics.device), 2]])

    def shard_grad(self, shard: Tensor, grad: Tensor) -> Tensor:
        """From the gradient of `results`. The ranks need not communicate."""
        assert self._found is not None
        device = shard.device
        peaks, log_masses, entropies = self._found[1].unbind(1)
        grad = grad.T * self._scale
        by_row = grad.new_zeros(len(shard), 2)
        by_row[:, : grad.shape[1]].index_put_((torch.tensor(self._rows, device=device),), -grad, accumulate=True)
        terms = torch.stack([peaks, log_masses, by_row[:, 0] + by_row[:, 1] * entropies, by_row[:, 1]], dim=1)
        width = shard.shape[1]
        first_id = collectives.rank_in(self._group) * width
        real_tokens = min(max(self._scoring.vocab_size - first_id, 0), width)
        out = training_kernels_for(device).softmax_grad(shard, terms, real_tokens, self._scale)
        ours = np.flatnonzero((self._targets >= first_id) & (self._targets < first_id + width))
        indexes = np.stack([ours, self._rows[ours], self._targets[ours] - first_id])
        entries, rows, columns = torch.tensor(indexes, device=device)
        return out.index_put_((rows, columns), grad[entries, 0], accumulate=True)

    def _softmax(self, shard: Tensor, wants_statistics: bool) -> tuple[Tensor, Tensor]:
        ranks = collectives.size_of(self._group)
        rank = collectives.rank_in(self._group)
        edges = [len(shard) * index // ranks for index in range(ranks + 1)]
        first, end = edges[rank : rank + 2]
        logits = shard
        if ranks > 1:
            shards = collectives.exchange_rows(shard, np.diff(edges).tolist(), [end - first] * ranks, self._group)
            logits = shards.view(ranks, end - first, shard.shape[1]).transpose(0, 1).flatten(1)
        found = shard.new_zeros(len(self._rows) + 3 * len(shard))
        log_probs = found[: len(self._rows)]
        statistics = found[len(self._rows) :].view(-1, 3)
        vocab_size = self._scoring.vocab_size
        if end > first:
            if wants_statistics:
                kernels = training_kernels_for(shard.device)
                statistics[first:end] = kernels.softmax_statistics(logits, vocab_size, self._scale)
            ours = slice(*self._rows.searchsorted([first, end]))
            metadata = _metadata(self._rows[ours] - first, self._targets[ours], self._scoring.temperature)
            output = self._model.kernels.sample(logits.contiguous(), metadata, vocab_size, vocab_size)
            log_probs[ours] = torch.tensor(output.log_probs, device=shard.device)
        if ranks > 1:
            dist.all_reduce(found, group=self._group)  # exact: all but one rank add zero
        return log_probs, statistics


def _metadata(rows: np.ndarray, targets: np.ndarray, temperature: float) -> np.ndarray:
    metadata = np.zeros(len(rows), sampler_types.SAMPLING_METADATA)
    metadata["row"] = rows
    metadata["target"] = targets
    metadata["temperature"] = temperature
    metadata["top_p"] = 1
    metadata["mode"] = sampler_types.LOGPROBS_MODES.index("scaled")
    metadata["edited_row"] = sampler_types.NONE
    return metadata


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, chunk: _Chunk) -> Tensor:
        ctx.save_for_backward(shard)
        ctx.chunk = chunk
        return chunk.results()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.chunk.shard_grad(*ctx.saved_tensors, grad), None
