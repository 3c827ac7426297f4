"""The speech engine: the text engine's scheduler and cache, with frames for tokens and a codec after them."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from megaroll.base.errors import UnsupportedError
from megaroll.controllers.speech.controller import SpeechController
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.frontend.intake import Samples
from megaroll.engines.speech.intake import SpeechIntake, spoken
from megaroll.engines.speech.runner import SpeechRunner
from megaroll.engines.speech.step import SpeechCommitter, SpeechPlan
from megaroll.engines.speech.voicing import SPOKEN, Sounds, SpeechChunk, joined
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
        self._sounds = Sounds()
        super().__init__(text_generation_controller, max_batch_size, random_seed, speculation=False, **options)

    def generate(  # type: ignore[override]
        self, texts: Any, *, references: Any = None, sampling_params: Any = None, common_inference_params: Any = None
    ) -> list[SpeechRequest]:
        """A result for each text, in order, with its frames and audio. A bad text or reference fails alone."""
        calls, params = self._calls, either(sampling_params, common_inference_params)
        return self._voiced(calls.complete(lambda: calls.to_generate(spoken(texts, references), params, {})))

    def stream(  # type: ignore[override]
        self, texts: Any, *, references: Any = None, sampling_params: Any = None, common_inference_params: Any = None
    ) -> Generator[SpeechChunk, None, None]:
        """Like `generate`, but yields audio as frames arrive. Closing it early aborts the rest."""
        calls, params = self._calls, either(sampling_params, common_inference_params)
        codec, sounds = self._controller.model.codec, {}
        with contextlib.ExitStack() as stack:

            def make() -> list[Samples]:
                groups = calls.to_generate(spoken(texts, references), params, {}, streamed=True)
                sounds.update(stack.enter_context(self._sounds.of(cast(SpeechRequest, each) for (each,) in groups)))
                return groups

            for news in stack.enter_context(contextlib.closing(calls.stream(make))):
                if (chunk := sounds[news.request_id].chunk(codec, news)) is not None:
                    if chunk.error and not news.finish_reason:  # the codec's
                        self.abort(news.request_id)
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
        self._sounds.abort(request_id)
        super().abort(request_id)

    def close(self) -> None:
        self._sounds.abort_all()
        super().close()

    def score(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("A speech model scores no text; `generate` gives the log-probabilities of its frames.")

    def add_lora(self, request: Any) -> NoReturn:
        raise UnsupportedError("A speech model takes no adapters; merge the adapter into its weights.")

    @property
    def _controller(self) -> SpeechController:
        return cast(SpeechController, self._calls.intake.controller_for(None))

    def _as_finished(
        self, texts: list[str], references: list[Any], params: Any, indexes: Sequence[int]
    ) -> Iterator[SpeechRequest]:
        """`generate` for a long run: yields each result soon after it has finished, and keeps none."""
        finished = self._calls.generate_as_finished(spoken(texts, references), params, indexes=indexes)
        while some := [request for (request,) in itertools.islice(finished, len(self._calls.peers))]:
            yield from self._voiced(some)

    def _voiced(self, results: list[Any]) -> list[SpeechRequest]:
        """Give finished requests their audio. The ranks that hold them share out the codec's work."""
        if self._open_calls is None:  # closed meanwhile, which aborted them
            return results
        ranks, peers, codec = self._calls.ranks, self._calls.peers, self._controller.model.codec
        todo = {index: request for index, request in enumerate(results) if request.finish_reason in SPOKEN}
        ours, made = list(todo)[peers.index(ranks.me) :: len(peers)], {}
        with self._sounds.of(todo[index] for index in ours) as sounds:
            for index, sound in zip(ours, sounds.values(), strict=True):
                made[index] = sound.extend(codec, sound.request.frames), sound.error, sound.aborted
                sound.state.clear()
                sound.pieces.clear()
        for theirs in ranks.exchange(peers, made):
            for index, (audio, error, aborted) in theirs.items():
                if error or aborted:
                    todo[index].close("error" if error else "abort", error)
                else:
                    todo[index].audio = audio
        return results
