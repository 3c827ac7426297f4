"""The sampling parameters and the voice of a speech request. This file imports no torch."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError

MAX_TOP_K = 30
_GREEDY: dict[str, Any] = {"temperature": 0.0, "ras_temperature": 0.0}


@dataclass(frozen=True, kw_only=True)
class SpeechParams:
    """For a frame's semantic token, in this order: repetition penalty, top-k, top-p, temperature.

    While the last tokens hold a duplicate, the `ras_` fields take the place of `temperature` and `top_p`.
    """

    temperature: float = 0.8
    top_p: float = 0.8
    top_k: int = MAX_TOP_K
    repetition_penalty: float = 1.1
    ras_temperature: float = 1.0
    ras_top_p: float = 0.9
    seed: int | None = None
    max_frames: int = 2048
    priority: int = 0

    # What the scheduler asks of any request's parameters.
    n: ClassVar[int] = 1
    prompt_logprobs: ClassVar[bool] = False
    routed_experts: ClassVar[bool] = False
    lora: ClassVar[None] = None

    def __new__(cls, **given: Any) -> "SpeechParams":
        checks.known_names("speech parameter", given, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if (top_k := checks.integer("top_k", self.top_k, -1, MAX_TOP_K)) == 0:
            raise InvalidInputError(f"top_k cannot be off for speech; choose 1 to {MAX_TOP_K}, or -1 for the default.")
        checked = {
            "temperature": checks.number("temperature", self.temperature, 0),
            "top_p": checks.positive("top_p", self.top_p, 1),
            "top_k": MAX_TOP_K if top_k == -1 else top_k,
            "repetition_penalty": checks.number("repetition_penalty", self.repetition_penalty, 1e-3, 1e3),
            "ras_temperature": checks.number("ras_temperature", self.ras_temperature, 0),
            "ras_top_p": checks.positive("ras_top_p", self.ras_top_p, 1),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, -(2**63), 2**64 - 1),
            "max_frames": checks.integer("max_frames", self.max_frames, 1),
            "priority": checks.integer("priority", self.priority),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def greedy(cls, **given: Any) -> "SpeechParams":
        """Always the likeliest token, with no repetition penalty unless one is given."""
        if any(given.get(name, 0) != 0 for name in _GREEDY):
            raise InvalidInputError("Greedy sampling has temperature 0; leave it out, or use SpeechParams(...).")
        given.setdefault("repetition_penalty", 1.0)
        return cls(**given | _GREEDY)


@dataclass(frozen=True, eq=False, repr=False)
class VoiceReference:
    """A recording of the voice to clone, with its transcript.

    `audio` is a path, a file's bytes, or a pair of samples and their rate. `codes` are [codebook, time].
    """

    text: str
    audio: Any = None
    codes: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InvalidInputError(f"A reference's text must be its transcript, not {self.text!r:.60}.")
        if (self.audio is None) == (self.codes is None):
            raise InvalidInputError("A reference has either audio or codes; give one of them.")

    def __repr__(self) -> str:
        return f"VoiceReference({self.text!r}, {'audio' if self.codes is None else 'codes'}=...)"
