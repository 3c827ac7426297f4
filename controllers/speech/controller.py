"""A text and a voice as a prompt."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from cachetools import LRUCache

from megaroll.base.errors import CheckpointError, InvalidInputError
from megaroll.base.rounding import cdiv
from megaroll.controllers import prompts
from megaroll.controllers.request import Decoding
from megaroll.controllers.speech import reading
from megaroll.controllers.speech.params import VoiceReference
from megaroll.controllers.speech.request import SpeechRequest, Voice
from megaroll.controllers.text import TextGenerationController
from megaroll.models.speech.codec import FRAME_SAMPLES, SAMPLE_RATE
from megaroll.models.speech.model import SpeechModel

_START = "<|im_start|>"
_END = "<|im_end|>"
_VOICE = "<|voice|>"
_SPEAKER = "<|speaker:0|>"
_TASK = "convert the provided text to speech"
_MAX_REFERENCE_FRAMES = cdiv(reading.MAX_SECONDS * SAMPLE_RATE, FRAME_SAMPLES)
_CACHED_RECORDINGS = 256


class SpeechController(TextGenerationController):
    model: SpeechModel

    def __init__(self, model: SpeechModel, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        marks = [self._text.encode(mark, False) if self._text else [] for mark in (_START, _END, _VOICE)]
        if any(len(tokens) != 1 for tokens in marks) or marks[1] != [model.speech.end_token]:
            raise CheckpointError(
                f"A speech model needs a tokenizer with {_START} and {_VOICE}, and with {_END} as token "
                f"{model.speech.end_token}; name the model's own with --tokenizer."
            )
        self._reserved = frozenset(token for (token,) in marks).union(model.speech.semantic_tokens)
        self._encoded: LRUCache[bytes, np.ndarray] = LRUCache(_CACHED_RECORDINGS)  # by the recording's digest
        self._cache_lock = threading.Lock()  # never held while encoding, so that a known voice does not wait
        self._encoding = threading.Lock()  # so that requests which come together with a new voice encode it once

    def tokenize_prompt(self, prompt: Any, reference: Any = None, **settings: Any) -> Any:  # type: ignore[override]
        """The tokens, and the `encoder_prompt`, for `scheduler.add_request`."""
        if not isinstance(reference, VoiceReference | None):
            raise InvalidInputError(f"A reference is a VoiceReference or None, not {reference!r:.60}.")
        text = self._speaker_tokens(prompt, settings.get("max_length"))
        tokens = self._template_tokens(f"{_START}system\n")
        if reference is None:
            tokens = tokens + self._template_tokens(_TASK)
            voice = None
        else:
            tokens += self._template_tokens(f"{_TASK} reference to the following:\n\nText:\n")
            tokens += self._speaker_tokens(reference.text, settings.get("max_length")) + self._template_tokens(
                "\n\nSpeech:\n"
            )
            voice = Voice(len(tokens), self.frames_of(reference))
            tokens += (voice.frames[:, 0] + self.model.speech.first_token).tolist()
        tokens += self._template_tokens(f"{_END}\n", f"{_START}user\n") + text
        return tokens + self._template_tokens(f"{_END}\n", f"{_START}assistant\n{_VOICE}"), voice

    def check_prompt(self, tokens: Any, voice: Voice | None) -> list[int]:
        """Validate token ids from a caller: each semantic token must have its frame in `voice`."""
        tokens = prompts.token_ids(prompts.plain(tokens), self.vocab_size)
        semantic = self.model.speech.semantic_tokens
        found = [(position, token - semantic.start) for position, token in enumerate(tokens) if token in semantic]
        if found != ([] if voice is None else list(enumerate(voice.frames[:, 0].tolist(), voice.start))):
            raise InvalidInputError("The semantic tokens are not the voice's; take both from tokenize_prompt.")
        return tokens

    def frames_of(self, reference: VoiceReference, between: Callable[[], None] = lambda: None) -> np.ndarray:
        """The reference's frames [time, codebook]. `between` is passed on to `Codec.encode`."""
        if reference.codes is None:
            return self.encode(reference.audio, between)
        if len(frames := self.as_frames(reference.codes)) > _MAX_REFERENCE_FRAMES:
            raise InvalidInputError(
                f"The reference has {len(frames):,} frames, and the most is {_MAX_REFERENCE_FRAMES:,} "
                f"({reading.MAX_SECONDS} seconds); shorten it."
            )
        return frames

    def encode(self, audio: Any, between: Callable[[], None] = lambda: None) -> np.ndarray:
        """A recording's frames [time, codebook]. Do not change them: they are kept for its next use."""
        recording = reading.fetch(audio)
        key = reading.digest(recording)
        if (frames := self._cached_frames(key)) is not None:
            return frames
        with self._encoding:
            if (frames := self._cached_frames(key)) is None:
                frames = self.model.codec.encode(reading.mono(recording, SAMPLE_RATE), between)
                with self._cache_lock:
                    self._encoded[key] = frames
            return frames

    def _cached_frames(self, key: bytes) -> np.ndarray | None:
        with self._cache_lock:
            return self._encoded.get(key)

    def as_frames(self, codes: Any) -> np.ndarray:
        """Transpose codes [codebook, time] to frames. Only that order is taken, since a square array is ambiguous."""
        count = self.model.speech.num_codebooks
        size = self.model.speech.codebook_size
        try:
            array = np.asarray(codes if isinstance(codes, np.ndarray) else prompts.plain(codes))
        except ValueError:
            raise InvalidInputError("The rows of codes differ in length; give each codebook a code a frame.") from None
        if array.ndim != 2 or len(array) != count or not array.size or array.dtype.kind not in "iu":
            fix = "; transpose frames first" if array.shape[1:] == (count,) and len(array) != count else ""
            raise InvalidInputError(
                f"Codes must be integers of shape [{count}, time], not {array.dtype} of shape {list(array.shape)}{fix}."
            )
        if array.min() < 0 or array.max() >= size:
            raise InvalidInputError(f"Codes must be from 0 to {size - 1}, not from {array.min()} to {array.max()}.")
        return np.array(array.T, np.int32, order="C")

    def start_speaking(self, request: SpeechRequest, seed: int, max_length: int, streamed: bool) -> None:
        """Make `request` ready to run, or raise InvalidInputError. `seed` is used if the request has no seed."""
        params = request.sampling_params
        length = len(request.prompt_tokens)
        self.check_room(length, max_length)
        request.decoding = Decoding(
            seed=seed if params.seed is None else params.seed % 2**64,
            max_tokens=min(params.max_frames, max_length - length),
            streamed=streamed,
        )
        if (voice := request.voice) is not None:  # the prefix cache's key must cover all codebooks, not just the first
            request.decoding.salts.append((voice.start, hashlib.blake2b(voice.frames.tobytes()).digest()))

    def _speaker_tokens(self, text: Any, max_length: int | None) -> list[int]:
        if not isinstance(text, str) or not text.strip():
            raise InvalidInputError(f"The text to speak must be a string that is not blank, not {text!r:.60}.")
        tokens = self.tokenize_text(_SPEAKER + text, add_special_tokens=False, max_length=max_length)
        if reserved := self._reserved.intersection(tokens):
            mark = self.detokenize([min(reserved)], skip_special_tokens=False)
            raise InvalidInputError(f"The text holds {mark}, which the model's prompt reserves; leave it out.")
        return tokens

    def _template_tokens(self, *texts: str) -> list[int]:
        return [token for text in texts for token in self._text.encode(text, False)]
