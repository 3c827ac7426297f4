"""Megatron's high-level classes, MegatronLLM and MegatronAsyncLLM."""

import asyncio
import contextlib
import threading
from typing import Any, NoReturn, Self

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.controllers.request import Request
from megaroll.engines.core import EngineCore
from megaroll.inference.dynamic import DynamicInferenceContext, DynamicInferenceEngine
from megaroll.inference.parts import GPTInferenceWrapper, TextGenerationController
from megaroll.models.parallel.job_group import in_background


class _Base:
    """With `use_coordinator`, only rank 0 calls `generate`, and the replicas share its prompts. Else all call."""

    def __init__(
        self,
        *,
        model: Any,
        tokenizer: Any,
        inference_config: Any = None,
        use_coordinator: bool = True,
        coordinator_host: str | None = None,
        coordinator_port: int | None = None,
        **options: Any,
    ) -> None:
        """The coordinator's address is ignored: the ranks talk over torch.distributed."""
        self.context = DynamicInferenceContext(None, inference_config)
        self.controller = TextGenerationController(GPTInferenceWrapper(model, self.context), tokenizer)
        self.engine = DynamicInferenceEngine(self.controller, self.context, **options)
        ranks = self._ranks = EngineCore.of(self.engine._engine).ranks
        self._coordinates = use_coordinator and len(ranks.world) > 1
        self.is_primary_rank = not self._coordinates or ranks.me == ranks.world[0]
        # One process batches the calls of its threads together. Several ranks take them one at a time.
        self._turn = threading.Lock() if len(ranks.world) > 1 else contextlib.nullcontext()
        self._serving = None if self.is_primary_rank else in_background(self._serve_the_primary)
        self._is_open = True

    def serve(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError("MegatronLLM.serve is not supported; run `megaroll serve` on the checkpoint.")

    def _generate(self, prompts: Any, params: Any) -> list[Request]:
        if not self.is_primary_rank:
            raise InvalidInputError("With use_coordinator, only rank 0 calls generate; check is_primary_rank.")
        listed = [prompts] if _is_single(prompts) else list(prompts)
        with self._turn:
            if not self._coordinates:
                return self.engine.generate(listed, params)
            self._ranks.exchange(self._ranks.world, (listed, params))
            return self._generate_our_share(listed, params)

    def _generate_our_share(self, prompts: list[Any], params: Any) -> list[Request]:
        ranks = self._ranks
        indexes = range(ranks.replica_index, len(prompts), len(ranks.leaders))
        with ranks.together(ranks.world):
            results = self.engine.generate([prompts[index] for index in indexes], params)
        for result in results:
            result.prompt_index = indexes[result.prompt_index]
        shares = ranks.exchange(ranks.world, results if ranks.is_leader else [])
        return sorted((result for share in shares for result in share), key=lambda result: result.prompt_index)

    def _serve_the_primary(self) -> None:
        ranks = self._ranks
        while (call := ranks.exchange(ranks.world, None)[0]) is not None:
            with contextlib.suppress(InvalidInputError):  # the primary raises it
                self._generate_our_share(*call)

    def _shutdown(self) -> None:
        """The other ranks wait here for the primary's."""
        if not self._is_open:
            return
        self._is_open = False
        try:
            if self._serving is not None:
                self._serving.result()
            elif self._coordinates:
                with self._turn:
                    self._ranks.exchange(self._ranks.world, None)
        finally:
            self.engine.close()


class MegatronLLM(_Base):
    def generate(self, prompts: Any, sampling_params: Any = None) -> list[Request]:
        return self._generate(prompts, sampling_params)

    def shutdown(self) -> None:
        self._shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


class MegatronAsyncLLM(_Base):
    async def generate(self, prompts: Any, sampling_params: Any = None) -> Request | list[Request]:
        """One prompt gives one result, and a list of them a list."""
        results = await asyncio.to_thread(self._generate, prompts, sampling_params)
        return results[0] if _is_single(prompts) else results

    async def shutdown(self) -> None:
        await asyncio.to_thread(self._shutdown)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()


def _is_single(prompts: Any) -> bool:
    return isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
