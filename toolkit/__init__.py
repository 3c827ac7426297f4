"""Inference on Megatron checkpoints, as training wrote them.

Names are imported on first use, so that `megaroll --help` loads no torch.
"""

import importlib
import sys
from contextlib import nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

from megaroll.base import collector

if TYPE_CHECKING:
    from megaroll.attaching import attach
    from megaroll.base.errors import MegarollError
    from megaroll.controllers.lora import LoRARequest
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.speech.params import SpeechParams, VoiceReference
    from megaroll.controllers.structures import Choice, Grammar, JsonObject, JsonSchema, Regex
    from megaroll.controllers.text import TextGenerationController
    from megaroll.controllers.vlm import VLMTextGenerationController
    from megaroll.engines.speech.engine import SpeechEngine
    from megaroll.engines.text import TextEngine
    from megaroll.engines.vlm import VLMEngine
    from megaroll.evaluating import evaluate
    from megaroll.evaluation.lm_eval_model import LMEvalModel as LMEvalModel
    from megaroll.loading import load

__version__ = "0.1.0"
__all__ = [
    "Choice",
    "Grammar",
    "JsonObject",
    "JsonSchema",
    "LoRARequest",
    "MegarollError",
    "Regex",
    "SamplingParams",
    "SpeechEngine",
    "SpeechParams",
    "TextEngine",
    "TextGenerationController",
    "VLMEngine",
    "VLMTextGenerationController",
    "VoiceReference",
    "attach",
    "evaluate",
    "load",
]

_MODULES = {
    "LMEvalModel": "megaroll.evaluation.lm_eval_model",  # not in __all__, since it needs the `eval` extra
    "Choice": "megaroll.controllers.structures",
    "Grammar": "megaroll.controllers.structures",
    "JsonObject": "megaroll.controllers.structures",
    "JsonSchema": "megaroll.controllers.structures",
    "LoRARequest": "megaroll.controllers.lora",
    "Regex": "megaroll.controllers.structures",
    "MegarollError": "megaroll.base.errors",
    "SamplingParams": "megaroll.controllers.params",
    "SpeechEngine": "megaroll.engines.speech.engine",
    "SpeechParams": "megaroll.controllers.speech.params",
    "TextEngine": "megaroll.engines.text",
    "TextGenerationController": "megaroll.controllers.text",
    "VLMEngine": "megaroll.engines.vlm",
    "VLMTextGenerationController": "megaroll.controllers.vlm",
    "VoiceReference": "megaroll.controllers.speech.params",
    "attach": "megaroll.attaching",
    "evaluate": "megaroll.evaluating",
    "load": "megaroll.loading",
}


def __getattr__(name: str) -> Any:
    if name in ("rl", "inference"):
        return _import(f"megaroll.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'megaroll' has no attribute {name!r}")
    return getattr(_import(_MODULES[name]), name)


def _import(module: str) -> ModuleType:
    with nullcontext() if module in sys.modules else collector.paused():
        return importlib.import_module(module)


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES})
