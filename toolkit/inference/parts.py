"""What Megatron builds an engine from. Here they only carry the model, the tokenizer and the limits to `attach`."""

from typing import Any

import torch

from megaroll.attaching import attach
from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.engines.text import TextEngine
from megaroll.models.compat import SamplingParams


class StaticInferenceContext:
    def __init__(self, max_batch_size: int, max_sequence_length: int) -> None:
        self.max_batch_size = max_batch_size
        self.max_sequence_length = max_sequence_length

    @classmethod
    def from_config(cls, config: Any) -> "StaticInferenceContext":
        """From the InferenceWrapperConfig of megatron-core 0.16."""
        return cls(config.inference_max_requests, config.inference_max_seq_length)


class GPTInferenceWrapper:
    def __init__(self, model: Any, inference_wrapper_config: Any = None, inference_context: Any = None) -> None:
        """Releases after 0.16 pass the context second, and have no config."""
        self.model = model
        self.inference_context = inference_context or inference_wrapper_config
        if hasattr(self.inference_context, "inference_max_requests"):
            self.inference_context = StaticInferenceContext.from_config(self.inference_context)


class TextGenerationController:
    def __init__(self, inference_wrapped_model: Any, tokenizer: Any) -> None:
        if not hasattr(inference_wrapped_model, "inference_context"):
            raise InvalidInputError("Wrap the model first: GPTInferenceWrapper(model, context).")
        self.inference_wrapped_model = inference_wrapped_model
        self.tokenizer = tokenizer


def attached(model: Any, tokenizer: Any, max_length: int | None, **options: Any) -> TextEngine:
    first = LiveModel(model).first
    if max_length is not None and getattr(first, "position_embedding_type", None) == "learned_absolute":
        max_length = min(max_length, first.max_sequence_length)  # Megatron's default limit knows nothing of the model
    with torch.inference_mode(False):  # Megatron's scripts run in it, and our other threads do not
        return attach(model, tokenizer=tokenizer, max_length=max_length, **options)


def tokens_of(engine: TextEngine, prompt: Any, params: Any, add_BOS: bool = False) -> list[int]:
    """As in Megatron, a text starts with a BOS token only if that is asked for."""
    wanted = add_BOS or getattr(params, "add_BOS", False)
    return engine.text_generation_controller.tokenize_prompt(prompt, wanted if isinstance(prompt, str) else None)


def or_default(params: Any) -> Any:
    return SamplingParams() if params is None else params
