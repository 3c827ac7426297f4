"""A step of speech on every rank: frames into the slow transformer, and a whole frame out for each sequence."""

from array import array
from typing import cast

import numpy as np
import torch
from torch import Tensor

from megaroll.base.options import EngineOptions
from megaroll.base.rounding import round_up
from megaroll.controllers.sampling import as_array
from megaroll.controllers.speech import sampling
from megaroll.engines import sizing
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.speech.step import SpeechInput
from megaroll.engines.step.model_input import ModelInput
from megaroll.engines.step.runner import Runner
from megaroll.engines.step.sampler import PendingOutput
from megaroll.models.language_model import LanguageModel
from megaroll.models.speech.model import SpeechModel
from megaroll.models.stages.batch import Batch
from megaroll.models.stages.factory import new_stage
from megaroll.models.stages.stage import StageOptions
from megaroll.ops.interface import Matrix
from megaroll.ops.sampler_types import SamplerOutput


class SpeechRunner(Runner):
    """Its sampler output has a row of codes for each token. A first code of `codebook_size` is the end token."""

    model: SpeechModel

    @torch.inference_mode(False)
    def __init__(self, model: SpeechModel, sizes: CacheSizes, options: EngineOptions) -> None:
        super().__init__(model, sizes, options)
        self.can_run_ahead = False  # the next step needs all of a frame, and the sampler its history
        self._head: Matrix | None = None
        if model.post_process:
            max_frames = min(options.max_batch_size or sizing.defaults(model).batch_size, sizes.num_blocks)
            self._fast = FastDecoder(model.audio_decoder, max_frames, options.deterministic)
            self._stages.append(self._fast.stage)

    def sleep(self) -> None:
        self._head = None
        super().sleep()

    def weights_changed(self) -> None:
        self._head = None
        super().weights_changed()

    def _embed(self, model_input: ModelInput) -> Tensor | None:
        speech = cast(SpeechInput, model_input)
        if not (rows := speech.audio_rows):
            return None
        hidden = self.stage.embed(speech.batch)
        hidden[rows] = self.model.embed_frames(hidden[rows], torch.from_numpy(speech.frames).to(hidden.device))
        return hidden

    def _sample(self, hidden: Tensor, model_input: ModelInput) -> PendingOutput:
        """Every rank of the stage samples the same codes, and so can feed them to its shard of the fast transformer."""
        model = self.model
        metadata = model_input.sampling_metadata
        frames = np.zeros((len(hidden), model.speech.num_codebooks), np.int32)
        log_probs = np.zeros(frames.shape, np.float32)
        if len(hidden):
            self._head = self._head or model.semantic_head()
            logits = model.kernels.linear(hidden, self._head, wide=True)
            first = sampling.sample(model.kernels, logits, metadata, cast(SpeechInput, model_input).penalties)
            frames[:, 0] = first.tokens
            log_probs[:, 0] = first.log_probs
            if rows := np.flatnonzero((first.tokens >= 0) & (first.tokens < model.speech.codebook_size)).tolist():
                frames[rows, 1:], log_probs[rows, 1:] = self._fast.complete(hidden[rows], first.tokens[rows])
        return PendingOutput(SamplerOutput.empty(metadata)._replace(tokens=frames, log_probs=log_probs), {})


class FastDecoder:
    """The fast transformer's passes, for all of a step's frames at once. Each frame has one block of its cache."""

    def __init__(self, model: LanguageModel, max_frames: int, deterministic: bool) -> None:
        self._num_codebooks = model.architecture.max_positions
        options = StageOptions(max_frames, round_up(self._num_codebooks, 16), deterministic=deterministic)
        self.stage = new_stage(model, options)

    def complete(self, hidden: Tensor, first_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The later codes [frame, codebook - 1] and their log-probabilities, from the slow transformer's outputs."""
        num_frames = len(hidden)
        greedy = as_array([sampling.greedy(row) for row in range(num_frames)])
        # The hidden state at position 0 predicts nothing, so it shares a pass with the first code.
        codes = torch.from_numpy(first_codes).to(hidden.device)
        pairs = torch.stack([hidden, self.stage.model.embed(codes, torch.ones_like(codes))], dim=1).flatten(0, 1)
        batch = _batch(array("i", [0, 0]) * num_frames, range(2))
        passes = [self._likeliest(self.stage.forward(batch, pairs), greedy)]
        for position in range(2, self._num_codebooks):
            batch = _batch(array("i", passes[-1].tokens.clip(0).tobytes()), range(position, position + 1))
            passes.append(self._likeliest(self.stage.forward(batch, None), greedy))
        return np.stack([each.tokens for each in passes], 1), np.stack([each.log_probs for each in passes], 1)

    def _likeliest(self, hidden: Tensor, greedy: np.ndarray) -> SamplerOutput:
        return self.stage.sample(hidden, greedy).wait()


def _batch(tokens: "array[int]", positions: range) -> Batch:
    """Each frame has a token at each of `positions`, and wants the logits of its last."""
    width = len(positions)
    num_frames = len(tokens) // width
    all_positions = array("i", positions) * num_frames
    return Batch(
        tokens=tokens,
        position_ids=all_positions,
        positions=all_positions,
        table_starts=array("i", [index // width for index in range(len(tokens))]),
        tables=array("i", range(num_frames)),
        outputs=array("i", range(width - 1, len(tokens), width)),
        length=positions.stop,
    )
