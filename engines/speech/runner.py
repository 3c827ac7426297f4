"""A step of speech on every rank: frames into the slow transformer, and a whole frame out for each draw."""

import dataclasses
from array import array

import numpy as np
import torch
from torch import Tensor

from megaroll.base.options import EngineOptions
from megaroll.base.rounding import round_up
from megaroll.controllers.sampling import as_array
from megaroll.controllers.speech import sampling
from megaroll.engines import sizing
from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.runner import ModelOutput, Runner
from megaroll.models.language_model import LanguageModel
from megaroll.models.speech.model import SpeechModel
from megaroll.models.stages.cpu import FusedStage
from megaroll.models.stages.stage import Batch
from megaroll.ops.interface import Matrix
from megaroll.ops.sampler_types import SamplerOutput


class SpeechRunner(Runner):
    """A draw gives a row of codes and of log-probabilities. A first code of `codebook_size` is the end token."""

    model: SpeechModel

    def __init__(self, model: SpeechModel, num_blocks: int, options: EngineOptions) -> None:
        self._head: Matrix | None = None
        self._fast: list[FastRunner] = []  # one, on the last stage
        super().__init__(model, num_blocks, options)
        self.can_run_ahead = False  # the next step needs all of a frame, and the sampler its history
        if model.post_process:
            num_slots = min(options.max_batch_size or sizing.defaults(model).batch_size, num_blocks)
            self._fast.append(FastRunner(model.audio_decoder, num_slots, options))

    def sleep(self) -> None:
        self._head = None
        super().sleep()
        for runner in self._fast:
            runner.sleep()

    def wake(self) -> None:
        super().wake()
        for runner in self._fast:
            runner.wake()

    def weights_changed(self) -> None:
        self._head = None
        super().weights_changed()
        for runner in self._fast:
            runner.weights_changed()

    def close(self) -> None:
        super().close()
        for runner in self._fast:
            runner.close()

    def _embed(self, model_input: ModelInput) -> Tensor | None:
        if not (rows := model_input.modality.rows):
            return None
        model = self.model
        ids = torch.tensor([model_input.batch.tokens, model_input.batch.positions], dtype=torch.int32, device="cpu")
        hidden = model.embed(*ids.to(model.device))
        hidden[rows] = model.embed_frames(hidden[rows], torch.from_numpy(model_input.modality.frames).to(model.device))
        return hidden

    def _draw(self, hidden: Tensor, model_input: ModelInput) -> ModelOutput | None:
        """Every rank of the stage draws the same codes, and so can feed them to its shard of the fast transformer."""
        model, sampler_output = self.model, SamplerOutput.empty(model_input.draws)
        shape = len(hidden), model.speech.num_codebooks
        frames, log_probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        if len(hidden):
            self._head = self._head or model.semantic_head()
            logits = model.kernels.linear(hidden, self._head, wide=True)
            first = sampling.sample(model.kernels, logits, model_input.draws, model_input.modality.penalties)
            frames[:, 0], log_probs[:, 0] = first.tokens, first.log_probs
            if rows := np.flatnonzero((first.tokens >= 0) & (first.tokens < model.speech.codebook_size)).tolist():
                frames[rows, 1:], log_probs[rows, 1:] = self._fast[0].complete(hidden[rows], first.tokens[rows])
        is_sampler = self._ranks.me == self._ranks.sampler
        return ModelOutput(sampler_output._replace(tokens=frames, log_probs=log_probs), {}) if is_sampler else None


class FastRunner(Runner):
    """The fast transformer's passes, for all of a step's frames at once. Each frame has one block of its cache."""

    def __init__(self, model: LanguageModel, num_slots: int, options: EngineOptions) -> None:
        self._num_codebooks = model.architecture.max_positions
        super().__init__(model, num_slots, dataclasses.replace(options, block_size=round_up(self._num_codebooks, 16)))

    def complete(self, hidden: Tensor, first_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The later codes [frame, codebook - 1] and their log-probabilities, from the slow transformer's outputs."""
        model, count = self.model, len(hidden)
        rows, draws = array("i", range(count)), as_array([sampling.greedy(row) for row in range(count)])
        # The hidden state at position 0 predicts nothing, so it shares a pass with the first code.
        codes = torch.from_numpy(first_codes).to(model.device)
        pairs = torch.stack([hidden, model.embed(codes, torch.ones_like(codes))], dim=1).flatten(0, 1)
        twice, seconds = array("i", [row // 2 for row in range(2 * count)]), array("i", range(1, 2 * count, 2))
        batch = Batch(array("i", [0, 0]) * count, array("i", [0, 1]) * count, twice, rows, seconds, length=2)
        passes = [self._likeliest(self.stage.forward(batch, pairs), draws)]
        for position in range(2, self._num_codebooks):
            tokens, positions = array("i", passes[-1].tokens.clip(0).tobytes()), array("i", [position]) * count
            batch = Batch(tokens, positions, rows, rows, rows, length=position + 1)
            passes.append(self._likeliest(self.stage.forward(batch, None), draws))
        return np.stack([each.tokens for each in passes], 1), np.stack([each.log_probs for each in passes], 1)

    def _likeliest(self, hidden: Tensor, draws: np.ndarray) -> SamplerOutput:
        size = self._vocab_size
        sampler_output = self.stage.draw(draws, size, size) if isinstance(self.stage, FusedStage) else None
        return sampler_output or self.model.kernels.sample(self.stage.logits(hidden), draws, size, size)
