"""A step of speech on the leader: the frames that it feeds and samples, and their way into the requests."""

from array import array
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.speech import sampling
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.scheduling.sequence import ScheduledChunk, Sequence
from megaroll.engines.step.model_input import ModelInput, SampleSlot, StepPlan
from megaroll.engines.step.output_processor import OutputProcessor, wants_tokens
from megaroll.engines.step.sampler import ModelOutput

_NOT_FINITE = Failure(FailureKind.NOT_FINITE, "The logits hold NaN or infinity; check the weights.")
_SILENT = Failure(FailureKind.NO_AUDIO, "The model ended before its first frame; change the text or the seed.")


@dataclass(kw_only=True)
class SpeechInput(ModelInput):
    audio_rows: list[int]  # the batch's tokens that stand for frames
    frames: np.ndarray  # [audio row, codebook]
    penalties: list[sampling.Penalty]  # for each entry of the sampling metadata


class SpeechPlan(StepPlan):
    """Frames come from the requests, so whatever is computed again after a preemption is fed as it first was."""

    def __post_init__(self) -> None:
        self._rows: list[int] = []
        self._frames: list[Any] = []
        self._penalties: list[sampling.Penalty] = []
        super().__post_init__()
        self.model_input = SpeechInput(
            **vars(self.model_input),
            audio_rows=self._rows,
            frames=np.array(self._frames, np.int32),
            penalties=self._penalties,
        )

    def _add_tokens(self, chunk: ScheduledChunk) -> int:
        offset = super()._add_tokens(chunk)
        for position, frame in _request(chunk.sequence).frames_at(chunk.start, chunk.end):
            self._rows.append(position + offset)
            self._frames.append(frame)
        return offset

    def _add_sample_slots(self, chunk: ScheduledChunk, offset: int) -> None:
        entry, penalty = sampling.metadata_to_sample(_request(chunk.sequence), len(self._entries), chunk.end)
        self.sample_slots.append(SampleSlot(chunk.sequence, len(self._entries), []))
        self._entries.append(entry)
        self._penalties.append(penalty)
        self._batch.outputs.append(chunk.end - 1 + offset)


class SpeechCommitter(OutputProcessor):
    def commit(self, plan: StepPlan, output: ModelOutput) -> None:
        frames = output.sampler_output.tokens.tolist()
        log_probs = output.sampler_output.log_probs.tolist()
        for sequence, index, _ in plan.sample_slots:
            if not wants_tokens(sequence):
                continue
            if (ending := self._add_frame(sequence, frames[index], log_probs[index])) is not None:
                self._scheduler.finish(sequence, *ending)
            elif sequence.request.decoding.streamed:
                sequence.notify()

    def _add_frame(
        self, sequence: Sequence, frame: list[int], log_probs: list[float]
    ) -> tuple[str, Failure | None] | None:
        """Returns the reason to finish, with its error, if there is one."""
        request = _request(sequence)
        speech = self._runner.model.architecture.speech
        assert speech is not None
        if min(frame) < 0:
            return "error", _NOT_FINITE
        ends = frame[0] == speech.codebook_size
        request.generated_tokens.append(speech.end_token if ends else speech.first_token + frame[0])
        request.generated_log_probs.append(log_probs[0])
        request.weight_versions.append(self.weight_version)
        if ends:
            return ("stop", None) if request.frames else ("error", _SILENT)
        request.frames.append(frame)
        request.frame_log_probs.append(log_probs)
        # For the prefix cache's keys: the token tells only the first code.
        request.decoding.salts.append((len(sequence.tokens), array("i", frame).tobytes()))
        sequence.tokens.append(request.generated_tokens[-1])
        return ("length", None) if len(request.frames) >= request.decoding.max_tokens else None


def _request(sequence: Sequence) -> SpeechRequest:
    return cast(SpeechRequest, sequence.request)
