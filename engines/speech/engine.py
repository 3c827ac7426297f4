"""The speech engine: the text engine's scheduler and cache, with frames for tokens and a codec after them."""

import contextlib
import itertools
from collections.abc import Generator, Iterable
from typing import Any, NoReturn, cast

import numpy as np

from megaroll.base.errors import UnsupportedError
from megaroll.controllers.request import Request
from megaroll.controllers.speech.controller import SpeechController
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.core import EngineCore
from megaroll.engines.frontend.intake import CallSettings, RequestGroup
from megaroll.engines.frontend.window import NumberedPrompt
from megaroll.engines.speech.audio import REASONS_WITH_AUDIO, CodecState, CodecStates, SpeechChunk, joined
from megaroll.engines.speech.intake import SpeechIntake, speech_prompts
from megaroll.engines.speech.runner import SpeechRunner
from megaroll.engines.speech.step import SpeechCommitter, SpeechPlan
from megaroll.engines.text import Parts, TextEngine, either


class SpeechEngine(TextEngine):
    """`references` is one VoiceReference for all the texts, or a list with one, or None, for each."""

    _parts = Parts(SpeechIntake, SpeechPlan, SpeechRunner, SpeechCommitter)

    def __init__(
        self,
        text_generation_controller: SpeechController,
        max_batch_size: int | None = None,
        random_seed: int | None = None,
        **options: Any,
    ) -> None:
        for name in ("speculation", "softmax_over_padding"):
            if options.pop(name, None):
                raise UnsupportedError(f"A speech model cannot use {name}; leave it out.")
        self._codec_states = CodecStates()
        super().__init__(text_generation_controller, max_batch_size, random_seed, speculation=False, **options)

    def generate(  # type: ignore[override]
        self, texts: Any, *, references: Any = None, sampling_params: Any = None, common_inference_params: Any = None
    ) -> list[SpeechRequest]:
        """A result for each text, in order, with its frames and audio. A bad text or reference fails alone."""
        params = either(sampling_params, common_inference_params)
        core = self._core
        results = core.complete(
            lambda: core.intake.to_generate(speech_prompts(texts, references), params, CallSettings())
        )
        return self._with_audio(results)

    def stream(  # type: ignore[override]
        self, texts: Any, *, references: Any = None, sampling_params: Any = None, common_inference_params: Any = None
    ) -> Generator[SpeechChunk, None, None]:
        """Like `generate`, but yields audio as frames arrive. Closing it early aborts the rest."""
        params = either(sampling_params, common_inference_params)
        core = self._core
        codec = self._controller.model.codec
        states: dict[int, CodecState] = {}
        with contextlib.ExitStack() as stack:

            def make() -> list[RequestGroup]:
                groups = core.intake.to_generate(
                    speech_prompts(texts, references), params, CallSettings(), streamed=True
                )
                requests = [cast(SpeechRequest, request) for (request,) in groups]
                states.update(stack.enter_context(self._codec_states.open(requests)))
                return groups

            for request, delta in stack.enter_context(contextlib.closing(core.stream(make))):
                state = states[request.request_id]
                if (chunk := state.next_chunk(codec, delta)) is not None:
                    if state.failure is not None and delta.finish is None:
                        self.abort(request.request_id)  # the codec has failed, so further frames are of no use
                    yield chunk

    def astream(self, texts: Any, **arguments: Any) -> Any:  # type: ignore[override]
        """`stream` for asyncio."""
        return super().astream(texts, **arguments)

    def encode_audio(self, audio: Any) -> np.ndarray:
        """The codes [codebook, time] of a recording, in any form that a VoiceReference takes."""
        return self._controller.encode(audio).T.copy()

    def decode_audio(self, codes: Any) -> np.ndarray:
        """The samples of codes [codebook, time]."""
        controller = self._controller
        return joined(controller.model.codec.decode(controller.as_frames(codes), {}))

    def abort(self, request_id: int) -> None:
        """Also ends the codec's work on the request."""
        self._codec_states.abort(request_id)
        super().abort(request_id)

    def close(self) -> None:
        self._codec_states.abort_all()
        super().close()

    def score(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("A speech model scores no text; `generate` gives the log-probabilities of its frames.")

    def add_lora(self, request: Any) -> NoReturn:
        raise UnsupportedError("A speech model takes no adapters; merge the adapter into its weights.")

    @property
    def _controller(self) -> SpeechController:
        return cast(SpeechController, self._core.intake.controller_for(None))

    def _with_audio(self, finished: list[Request]) -> list[SpeechRequest]:
        """Give finished requests their audio. The ranks that hold them share out the codec's work."""
        results = cast(list[SpeechRequest], finished)
        if self._open_core is None:  # closed meanwhile, which aborted them
            return results
        ranks = self._core.ranks
        peers = self._core.peers
        codec = self._controller.model.codec
        indexes = [index for index, request in enumerate(results) if request.finish_reason in REASONS_WITH_AUDIO]
        ours = indexes[peers.index(ranks.me) :: len(peers)]
        decoded = {}
        with self._codec_states.open(results[index] for index in ours) as states:
            for index, state in zip(ours, states.values(), strict=True):
                audio = state.decode(codec, state.request.frames)
                decoded[index] = audio, state.failure, state.aborted
                state.layer_states.clear()
                state.segments.clear()
        for theirs in ranks.exchange(peers, decoded):
            for index, (audio, failure, aborted) in theirs.items():
                if failure or aborted:
                    results[index].close("error" if failure else "abort", failure)
                else:
                    results[index].audio = audio
        return results


def speak_as_finished(engine: SpeechEngine, prompts: Iterable[NumberedPrompt]) -> Generator[SpeechRequest, None, None]:
    """`generate` for a long run: yields each result soon after it has finished, and keeps none."""
    core = EngineCore.of(engine)
    finished = core.generate_as_finished(prompts)
    while one_per_peer := [request for (request,) in itertools.islice(finished, len(core.peers))]:
        yield from engine._with_audio(one_per_peer)
