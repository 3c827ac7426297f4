"""Runs work on the ranks of a replica: the leader sends it out, each stage does its part, the last one samples."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.engines.plan import Work
from megaroll.models import collectives
from megaroll.models.fused import FusedStage
from megaroll.models.language_model import LanguageModel
from megaroll.models.ranks import OUTCOME, PLAN
from megaroll.models.stage import Batch, Stage
from megaroll.ops import native
from megaroll.ops.draws import Drawn

_LOGITS_ROWS = 128  # at a time: scoring a long text would otherwise hold tokens x vocabulary floats


class Outcome(NamedTuple):
    drawn: Drawn
    held_logits: dict[int, np.ndarray]  # by row


class Runner:
    def __init__(
        self, model: LanguageModel, num_blocks: int, block_size: int, num_threads: int, softmax_over_padding: bool
    ) -> None:
        self.model, self.num_threads, self._ranks = model, num_threads, model.ranks
        self.stage = (FusedStage if FusedStage.supports(model) else Stage)(model, num_blocks, block_size)
        self._vocab_size = model.architecture.vocab_size
        self._softmax_size = model.architecture.padded_vocab_size if softmax_over_padding else self._vocab_size
        self._followers = [rank for rank in self._ranks.replica if rank != self._ranks.leader]
        self._outcomes: deque[Outcome | None] = deque()

    def launch(self, work: Work) -> None:
        """On the leader: tell the others, and run our own stage."""
        if self._followers:
            self._ranks.send(work, self._followers, PLAN)
        self._outcomes.append(self._run(work))

    def collect(self, work: Work) -> Outcome:
        """On the leader: the outcome of the oldest launched work."""
        if (outcome := self._outcomes.popleft()) is not None:
            return outcome
        if not work.batch.tokens:
            return Outcome(Drawn.empty(work.draws), {})
        outcome = self._ranks.receive(self._ranks.sampler, OUTCOME)
        assert isinstance(outcome, Outcome)
        return outcome

    def dismiss_followers(self) -> None:
        if self._followers:
            self._ranks.send(None, self._followers, PLAN)

    def follow(self) -> None:
        """On the other ranks: run what the leader sends, until it dismisses us."""
        while (work := self._ranks.receive(self._ranks.leader, PLAN)) is not None:
            if (outcome := self._run(work)) is not None:
                self._ranks.send(outcome, [self._ranks.leader], OUTCOME)

    def sample(self, logits: Tensor, draws: np.ndarray, edited: Tensor | None = None) -> Drawn:
        with native.using_threads(self.num_threads):
            return self.model.kernels.sample(logits, draws, self._vocab_size, self._softmax_size, edited)

    def _run(self, work: Work) -> Outcome | None:
        model = self.model
        # Our bits must not depend on the modes of a trainer that calls us.
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False), native.using_threads(self.num_threads):
            if not work.batch.tokens:
                model.serve_experts()
                return None
            hidden = self.stage.forward(work.batch, None if model.pre_process else self._receive_hidden(work.batch))
            if model.post_process:
                return self._draw(hidden, work)
            self._ranks.send_tensor(hidden.clone(), self._neighbour(+1), model.pg_collection.pp)
            return None

    def _receive_hidden(self, batch: Batch) -> Tensor:
        model = self.model
        hidden = torch.empty(
            len(batch.tokens), model.config.hidden_size, dtype=model.activation_dtype, device=model.device
        )
        dist.recv(hidden, self._neighbour(-1), model.pg_collection.pp)
        return hidden

    def _neighbour(self, direction: int) -> int:
        group = self.model.pg_collection.pp
        return dist.get_global_rank(group, collectives.rank_in(group) + direction)

    def _draw(self, hidden: Tensor, work: Work) -> Outcome | None:
        is_sampler = self._ranks.me == self._ranks.sampler
        if is_sampler and 0 < len(hidden) <= _LOGITS_ROWS and not work.held:  # nearly every step
            return Outcome(self.sample(self.stage.logits(hidden), work.draws), {})
        outcome, rows = Outcome(Drawn.empty(work.draws), {}), work.draws["row"]
        held = np.zeros(len(rows), dtype=bool)
        held[work.held] = True
        for first in range(0, len(hidden), _LOGITS_ROWS):
            logits = self.stage.logits(hidden[first : first + _LOGITS_ROWS])
            if not is_sampler:
                continue
            here = (rows >= first) & (rows < first + _LOGITS_ROWS)
            indexes = np.flatnonzero(here & ~held)
            draws = work.draws[indexes]
            draws["row"] -= first
            outcome.drawn.put(indexes, self.sample(logits, draws))
            for row in np.unique(rows[here & held]).tolist():
                outcome.held_logits[row] = logits[row - first].to("cpu", torch.float32, copy=True).numpy()
        return outcome if is_sampler else None
