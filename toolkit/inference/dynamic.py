"""Megatron's DynamicInferenceEngine, which its caller steps."""

import time
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.controllers.request import Request
from megaroll.engines.core import EngineCore
from megaroll.inference.parts import attached, or_default, tokens_of


class EngineSuspendedError(InvalidInputError):
    """A step was asked for between `suspend` and `resume`."""


class DynamicInferenceContext:
    """Takes the limits of Megatron's InferenceConfig, and counts the engine's work.

    The config's other settings tune Megatron's own memory, kernels and scheduling, and change no output.
    """

    # Megatron's reports read these, which describe machinery that we do not have.
    unified_memory_level = async_sched_step_count = async_sched_compaction_step_count = 0
    cuda_graph_batch_dimensions_list = ()

    def __init__(self, model_config: Any, inference_config: Any = None) -> None:
        if getattr(inference_config, "logprobs_mode", "raw_logprobs") != "raw_logprobs":
            raise UnsupportedError("For processed log-probabilities, pass megaroll.SamplingParams(logprobs_mode=...).")
        self.max_sequence_length = getattr(inference_config, "max_sequence_length", None)
        self.max_requests = getattr(inference_config, "max_requests", None)
        self.max_tokens = self.max_sequence_length  # the longest prompt, since we always prefill in chunks
        self.max_batch_tokens = getattr(inference_config, "max_tokens", None)
        self.step_count = self.lifetime_prefill_token_count = 0
        self.kv_block_allocator = SimpleNamespace(pool_size=0)


class _Result(Request):
    """It has the fields of a DynamicInferenceRequest, and stands for its record too."""

    def merge(self) -> Self:
        """Megatron keeps a request in pieces, one for each time that it was suspended. Ours stays whole."""
        return self

    def finalize_text(self, tokenizer: object) -> Self:
        return self


class _Open(NamedTuple):
    request_id: int  # the caller's
    request: Request
    params: Any


class DynamicInferenceEngine:
    capture_stats = None

    def __init__(self, controller: Any, context: DynamicInferenceContext, **options: Any) -> None:
        self.controller = controller
        self.context = context
        limits = {"max_batch_size": context.max_requests, "max_batch_tokens": context.max_batch_tokens}
        model = controller.inference_wrapped_model.model
        self._engine = attached(model, controller.tokenizer, context.max_sequence_length, **limits | options)
        self._scheduler = self._engine.scheduler
        context.max_requests = self._scheduler.limits.max_batch_size
        context.max_tokens = self._engine.max_length
        context.kv_block_allocator.pool_size = self._scheduler.pool.num_blocks + 1  # Megatron's has a dummy block
        self.decode_only = SimpleNamespace(launched=None, consumed=None)
        self._open: dict[int, _Open] = {}  # by our id
        self._first_token_times: dict[int, float] = {}
        self._suspended = False
        self._steps_at_reset = 0

    def add_request(self, request_id: int, prompt: Any, sampling_params: Any = None) -> None:
        params = or_default(sampling_params)
        ours = self._scheduler.add_request(prompt, tokens_of(self._engine, prompt, params), sampling_params=params)
        request = self._scheduler.requests.get(ours) or self._scheduler.completed_request_pool[ours]
        self._open[ours] = _Open(request_id, request, params)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def step_modern(self) -> dict[str, Any]:
        if self._suspended:
            raise EngineSuspendedError("This engine is suspended; call resume() first.")
        start = time.perf_counter()
        self._engine.step()
        step_time = time.perf_counter() - start
        now = time.time()
        self.context.step_count += 1
        started = [
            ours
            for ours, each in self._open.items()
            if each.request.generated_tokens and ours not in self._first_token_times
        ]
        for ours in started:
            request = self._open[ours].request
            self._first_token_times[ours] = now
            self.context.lifetime_prefill_token_count += len(request.prompt_tokens) - request.num_cached_tokens
        self.decode_only.launched = self.decode_only.consumed = not started
        finished = [ours for ours, each in self._open.items() if each.request.finish_reason is not None]
        records = [self._finish(ours, now) for ours in finished]
        return {
            "active_request_ids": [each.request_id for each in self._open.values()],
            "finished_requests": records,
            "finished_request_records": records,  # its name before megatron-core 0.21
            "step_time": step_time,
            "cuda_graph_request_count": None,
        }

    def generate(self, prompts: list[Any], sampling_params: Any = None) -> list[Request]:
        params = or_default(sampling_params)
        tokens = [tokens_of(self._engine, prompt, params) for prompt in prompts]
        if self._suspended:
            raise EngineSuspendedError("This engine is suspended; call resume() first.")
        driver = EngineCore.of(self._engine).driver
        results = self._engine.generate(tokens, sampling_params=params)
        self.context.lifetime_prefill_token_count += sum(len(r.prompt_tokens) - r.num_cached_tokens for r in results)
        self.context.step_count = driver.num_steps - self._steps_at_reset
        for result in results:
            result.prompt = prompts[result.prompt_index]
        return [_as_megatrons(result, result.request_id, params, None, None) for result in results]

    def suspend(self) -> None:
        self._engine.sleep()
        self._suspended = True

    def resume(self) -> None:
        self._engine.wake()
        self._suspended = False

    def reset(self) -> None:
        for ours in list(self._open):
            self._engine.abort(ours)
            self._finish(ours, time.time())
        self._engine.reset_prefix_cache()
        self._steps_at_reset = EngineCore.of(self._engine).driver.num_steps
        self.context.step_count = self.context.lifetime_prefill_token_count = 0

    def close(self) -> None:
        self._engine.close()

    def _finish(self, ours: int, now: float) -> Request:
        request_id, request, params = self._open.pop(ours)
        self._scheduler.completed_request_pool.pop(ours, None)
        first_token_time = self._first_token_times.pop(ours, None)
        ttft = None if first_token_time is None else first_token_time - request.arrival_time
        return _as_megatrons(request, request_id, params, ttft, now - request.arrival_time)


def _as_megatrons(request: Request, request_id: int, params: Any, ttft: float | None, latency: float | None) -> Request:
    result = _Result.__new__(_Result)
    result.__dict__.update(
        vars(request),
        request_id=request_id,
        sampling_params=params,
        prompt_tokens=torch.tensor(request.prompt_tokens, dtype=torch.int64, device="cpu"),
        prompt_length=len(request.prompt_tokens),
        events=[],
        ttft=ttft,
        latency=latency,
    )
    return result
