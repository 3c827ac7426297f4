"""verl's rollout adapter. It holds this rank's engine, in a trainer's worker or in a standalone replica's."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from verl.utils.device import get_device_name
from verl.utils.tokenizer import normalize_token_ids
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

import megaroll
from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, LayoutError, MegarollError, UnsupportedError
from megaroll.controllers.image_prompts import MultimodalPrompt
from megaroll.controllers.request import Request
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.frameworks.serving import EngineThread
from megaroll.frameworks.verl import images, settings
from megaroll.frameworks.verl.checkpoint_engine import LiveWeights, Offer
from megaroll.frameworks.verl.messages import Abort, Generate, Message, Result


class Rollout(BaseRollout):
    """verl calls the `async` methods, and our replica and relay the others."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = 0) -> None:
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = replica_rank
        self.trainer: Any = None  # verl's training engine, if this process has one
        self._options = settings.engine_options(self.config)
        self._is_attached = False
        self._relay: Any = None
        self._receiver: Any = None
        self._open: dict[int, Generate] = {}  # by request id
        self._request_ids: dict[int, int] = {}  # by key
        self._global_steps = 0
        self._steps_of_version = {0: 0}  # an attached engine counts its own versions
        end_tokens = getattr(self.model_config.generation_config, "eos_token_id", None)
        self._end_tokens = [end_tokens] if isinstance(end_tokens, int) else list(end_tokens or ())
        self._banned_tokens = list(get_vision_placeholder_token_ids(self.model_config.processor) or ())

    @property
    def is_leader_rank(self) -> bool:
        return self._core.ranks.is_leader

    def start(self) -> None:
        """All ranks of the job must call."""
        options = dict(self._options)
        is_megatron = isinstance(getattr(self.trainer, "module", None), list)
        self._is_attached = checks.flag("attach", options.pop("attach", True)) and is_megatron
        build = self._attach if self._is_attached else self._load
        self._thread = EngineThread(functools.partial(build, options), self._deliver)
        self._engine = self._thread.engine
        self._core = EngineCore.of(self._engine)

    def leader(self) -> int:
        return self._core.ranks.leader

    def connect(self, relay: Any) -> None:
        self._relay = relay

    def submit(self, messages: list[Message]) -> list[Result]:
        """On a leader. Returns the requests that are refused; the others' results go to the relay."""
        self._thread.check()
        refused: list[Result] = []
        for message in messages:
            if isinstance(message, Abort):
                if (request_id := self._request_ids.get(message.key)) is not None:
                    self._thread.abort(request_id)
                continue
            try:
                request = self._new_request(message)
            except Exception as error:
                refused.append((message.key, error))
            else:
                self._open[request.request_id] = message
                self._request_ids[message.key] = request.request_id
                self._thread.add(request)
        return refused

    def sleep(self) -> None:
        """Requests that are open wait, and go on with the weights that there are on waking."""
        # A copy of the weights beside a trainer is dropped, since verl updates it before it wakes.
        drops = self.trainer is not None and (self._is_attached or self.config.free_cache_engine)
        self._thread.run(lambda: self._engine.sleep(2 if drops else 1)).result()

    def wake(self) -> None:
        self._thread.run(self._wake).result()

    def reset_prefix_cache(self) -> None:
        self._thread.run(self._engine.reset_prefix_cache).result()

    async def release(self) -> None:
        await asyncio.to_thread(self.sleep)

    async def resume(self, tags: list[str]) -> None:
        if "kv_cache" in tags:
            await self._run(self._wake)

    async def update_weights(
        self, weights: Any, global_steps: int | None = None, peft_config: Any = None, **_: object
    ) -> None:
        """An attached engine has them already, and leaves `weights` unread."""
        if peft_config is not None:
            raise UnsupportedError("megaroll takes no adapters from verl's engines; set model.lora.merge=True.")
        steps = self._global_steps if global_steps is None else global_steps
        if isinstance(weights, AsyncIterator):
            weights = _pulled(weights, asyncio.get_running_loop())
        await self._run(functools.partial(self._update, weights, steps))
        if self.trainer is not None and not self.config.free_cache_engine:  # verl then calls no `resume`
            await self._run(self._wake)

    def _attach(self, options: dict[str, Any]) -> TextEngine:
        trainer = self.trainer
        if trainer.is_param_offload_enabled:
            raise UnsupportedError(
                "An attached engine samples from the trainer's Parameters, which param_offload would take away; "
                "turn it off, or give the engine a copy with +rollout.engine_kwargs.megaroll.attach=False."
            )
        for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size"):
            if (ours := getattr(self.config, name)) != (theirs := getattr(trainer.engine_config, name)):
                raise LayoutError(
                    f"An attached engine has the trainer's layout, but rollout.{name} is {ours}; set it to {theirs}, "
                    "or give the engine a copy of the weights with +rollout.engine_kwargs.megaroll.attach=False."
                )
        model = self.model_config
        is_ours = trainer.engine_config.strategy == "megaroll"
        vocab_size = None if is_ours else settings.vocab_size_of(model)
        return megaroll.attach(trainer.module, tokenizer=model.tokenizer, vocab_size=vocab_size, **options)

    def _load(self, options: dict[str, Any]) -> TextEngine:
        config = self.config
        if self.trainer is None:
            options["kv_cache_memory_fraction"] = (
                config.standalone_gpu_memory_utilization or options["kv_cache_memory_fraction"]
            )
        if options["random_seed"] is not None:  # standalone replicas know nothing of each other
            options["random_seed"] += self.replica_rank
        defaults = {
            "tokenizer": self.model_config.local_tokenizer_path,
            "device": get_device_name(),
            "dtype": config.dtype,
            "tensor_parallel": config.tensor_model_parallel_size,
            "pipeline_parallel": config.pipeline_model_parallel_size,
            # verl counts the TP ranks among the EP ranks, where we shard each expert over them.
            "expert_parallel": max(1, config.expert_parallel_size // config.tensor_model_parallel_size),
        }
        return megaroll.load(self.model_config.local_path, share_prompts=False, **defaults | options)

    async def _run(self, command: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._thread.run(command))

    def _update(self, weights: Any, global_steps: int) -> None:
        if isinstance(weights, Offer):
            if self._receiver is None:
                address, in_place, seconds = weights
                self._receiver = megaroll.rl.WeightReceiver(
                    self._engine, address, in_place=in_place, timeout_seconds=seconds
                )
            self._receiver.receive()
        elif not self._is_attached:
            self._engine.update_weights(weights.model if isinstance(weights, LiveWeights) else weights)
        self._global_steps = global_steps
        if not self._core.weights.asleep:
            self._take_up_weights()

    def _wake(self) -> None:
        self._engine.wake()
        self._take_up_weights()

    def _take_up_weights(self) -> None:
        self._core.weights.start_call()
        self._steps_of_version[self._engine.weight_version] = self._global_steps

    def _new_request(self, message: Generate) -> Request:
        tokens = normalize_token_ids(message.prompt_ids)
        given = message.sampling_params
        params = settings.sampling_params(self.config, given, len(tokens), self._end_tokens, self._banned_tokens)
        intake = self._core.intake
        prompt: list[int] | MultimodalPrompt = tokens
        if message.images:
            if not isinstance(self._engine, megaroll.VLMEngine):
                raise InvalidInputError("This is a text model, which reads no images; leave them out.")
            pixels = images.processed(message.images, self.model_config.processor, message.processor_options)
            prompt = MultimodalPrompt(tokens, pixels)
        (request,) = intake.for_generating(prompt, params, 0, intake.new_seeds([0])[0], False, {})
        if request.error:
            raise InvalidInputError(request.error)
        return request

    def _deliver(self, requests: list[Request]) -> None:
        results: list[Result] = []
        for request in requests:
            message = self._open.pop(request.request_id)
            del self._request_ids[message.key]
            has_log_probs = bool(message.sampling_params.get("logprobs"))
            outcome = MegarollError(request.error) if request.error else self._output(request, has_log_probs)
            results.append((message.key, outcome))
        self._relay.deliver.remote(results)

    def _output(self, request: Request, has_log_probs: bool) -> TokenOutput:
        steps = [self._steps_of_version[version] for version in set(request.weight_versions)] or [self._global_steps]
        has_routes = request.routed_experts and request.generated_tokens
        return TokenOutput(
            token_ids=request.generated_tokens,
            log_probs=request.generated_log_probs if has_log_probs else None,
            routed_experts=np.array(request.routed_experts, np.int16) if has_routes else None,
            stop_reason="aborted" if request.finish_reason == "abort" else "completed",
            extra_fields={
                "global_steps": max(steps),
                "min_global_steps": min(steps),
                "max_global_steps": max(steps),
                "num_cached_tokens": request.num_cached_tokens,
            },
        )


def _pulled(pairs: AsyncIterator[tuple[str, Tensor]], loop: asyncio.AbstractEventLoop) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a checkpoint engine, for the engine's thread. Each may be overwritten by the next."""

    async def take() -> tuple[str, Tensor] | None:
        return await anext(pairs, None)

    while (pair := asyncio.run_coroutine_threadsafe(take(), loop).result()) is not None:
        yield pair
