"""Megatron's StaticInferenceEngine. Its batches are continuous all the same."""

from collections.abc import AsyncGenerator
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.request import Request
from megaroll.inference.parts import attached, or_default, tokens_of


class _Tokens(list[int]):
    """Megatron has a tensor here."""

    def tolist(self) -> list[int]:
        return list(self)


class StaticInferenceEngine:
    def __init__(
        self,
        text_generation_controller: Any,
        max_batch_size: int | None = None,
        random_seed: int | None = None,
        legacy: bool = False,
        buffer_size_gb: float | None = None,
        **options: Any,
    ) -> None:
        """`legacy` and `buffer_size_gb` choose among Megatron's implementations, and are ignored."""
        controller = self.controller = text_generation_controller
        context = controller.inference_wrapped_model.inference_context
        self._engine = attached(
            controller.inference_wrapped_model.model,
            controller.tokenizer,
            getattr(context, "max_sequence_length", None),
            max_batch_size=max_batch_size or getattr(context, "max_batch_size", None),
            random_seed=random_seed or 1234,  # Megatron's default
            **options,
        )
        self.scheduler = self._engine.scheduler

    def add_request(
        self,
        prompt: Any = None,
        add_BOS: bool = False,
        encoder_prompt: Any = None,
        sampling_params: Any = None,
        streaming: bool = False,
        inference_request: Any = None,
        *,
        inference_parameters: Any = None,
    ) -> int:
        params = or_default(sampling_params or inference_parameters)
        tokens = None if inference_request else tokens_of(self._engine, prompt, params, add_BOS)
        request_id = self.scheduler.add_request(
            prompt, tokens, encoder_prompt, params, None, streaming, inference_request
        )
        request = self.scheduler.requests.get(request_id) or self.scheduler.completed_request_pool[request_id]
        request.generated_tokens = _Tokens(request.generated_tokens)
        return request_id

    def get_stream_generator(self, request_id: int) -> AsyncGenerator[Request, None] | None:
        return self._engine.get_stream_generator(request_id)

    def run_engine(self) -> None:
        self._engine.run_engine()

    async def run_engine_async(self) -> None:
        await self._engine.run_engine_async()

    def generate(
        self,
        prompts: Any = None,
        add_BOS: bool = False,
        encoder_prompts: Any = None,
        common_inference_params: Any = None,
        sampling_params: Any = None,
        inference_requests: Any = None,
    ) -> list[Request]:
        if encoder_prompts is not None:
            raise InvalidInputError("This is a text model, which takes no encoder_prompts; leave them out.")
        if inference_requests is not None:
            ids = [self.add_request(inference_request=request) for request in inference_requests]
        elif isinstance(prompts, list | tuple):
            params = common_inference_params or sampling_params
            ids = [self.add_request(prompt, add_BOS, sampling_params=params) for prompt in prompts]
        else:
            raise InvalidInputError(f"prompts must be a list, not {prompts!r:.60}.")
        self.run_engine()
        return [self.scheduler.completed_request_pool.pop(request_id) for request_id in ids]

    def close(self) -> None:
        self._engine.close()
