"""The classes of `megatron.core.inference`, on megaroll's engine. A script ports by importing them from here."""

from megaroll.inference.dynamic import DynamicInferenceContext, DynamicInferenceEngine, EngineSuspendedError
from megaroll.inference.llm import MegatronAsyncLLM, MegatronLLM
from megaroll.inference.parts import GPTInferenceWrapper, StaticInferenceContext, TextGenerationController
from megaroll.inference.static import StaticInferenceEngine

__all__ = [
    "DynamicInferenceContext",
    "DynamicInferenceEngine",
    "EngineSuspendedError",
    "GPTInferenceWrapper",
    "MegatronAsyncLLM",
    "MegatronLLM",
    "StaticInferenceContext",
    "StaticInferenceEngine",
    "TextGenerationController",
]
