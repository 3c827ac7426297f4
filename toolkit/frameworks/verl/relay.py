"""The Ray actor that verl takes for a replica's server. It owns no device, and passes requests to the leaders."""

import asyncio
import contextlib
import itertools
from typing import Any

from verl.workers.rollout.replica import TokenOutput

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.frameworks.verl.messages import Abort, Generate, Message, Result, on_rollout

_CHECK_SECONDS = 1.0  # how soon open requests fail once their leader has


class _Leader:
    """One call at a time goes to a leader, with all that has gathered meanwhile. Ray would not keep their order."""

    def __init__(self, worker: Any) -> None:
        self.open: dict[int, asyncio.Future[TokenOutput]] = {}
        self._worker = worker
        self._outbox: list[Message] = []
        self._has_messages = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def send(self, message: Message) -> None:
        self._outbox.append(message)
        self._has_messages.set()
        self._task = self._task or asyncio.create_task(self._pump())

    def settle(self, results: list[Result]) -> None:
        for key, outcome in results:
            if (future := self.open.pop(key, None)) is not None:
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)

    async def _pump(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_messages.wait(), _CHECK_SECONDS if self.open else None)
            self._has_messages.clear()
            messages = self._outbox
            self._outbox = []
            try:
                self.settle(await self._worker.__ray_call__.remote(on_rollout, "submit", messages))
            except Exception as error:
                self.settle([(key, error) for key in self.open])


class Relay:
    def __init__(self, workers: list[Any], leaders: list[Any]) -> None:
        self._workers = workers
        self._leaders = [_Leader(worker) for worker in leaders]
        self._keys = itertools.count()
        self._admitting = asyncio.Condition()
        self._is_paused = self._rejects = False

    async def generate(
        self,
        request_id: str,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **others: object,
    ) -> TokenOutput:
        if given := [name for name, value in others.items() if value]:
            raise UnsupportedError(f"rollout.name=megaroll does not support {given[0]}; leave it out.")
        if not isinstance(sampling_params, dict):
            raise InvalidInputError(f"sampling_params must be a dict, not a {type(sampling_params).__name__}.")
        async with self._admitting:
            await self._admitting.wait_for(lambda: self._rejects or not self._is_paused)
        if self._is_paused:  # verl's client takes it to another replica
            return TokenOutput(token_ids=[], stop_reason="aborted")
        leader = min(self._leaders, key=lambda each: len(each.open))
        key = next(self._keys)
        output = leader.open[key] = asyncio.get_running_loop().create_future()
        leader.send(Generate(key, prompt_ids, sampling_params, image_data, mm_processor_kwargs))
        try:
            return await asyncio.shield(output)
        except asyncio.CancelledError:
            leader.send(Abort(key))
            raise

    async def deliver(self, results: list[Result]) -> None:
        for leader in self._leaders:
            leader.settle(results)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """End the open requests with their tokens so far. New ones wait for `resume_generation`, or are turned away."""
        await self._set_gate(is_paused=True, rejects=reject_request)
        outputs = [output for leader in self._leaders for output in leader.open.values()]
        for leader in self._leaders:
            for key in leader.open:
                leader.send(Abort(key))
        await asyncio.gather(*outputs, return_exceptions=True)

    async def resume_generation(self) -> None:
        await self._set_gate(is_paused=False, rejects=False)

    async def sleep(self) -> None:
        await self._on_all("sleep")

    async def wake_up(self) -> None:
        await self._on_all("wake")

    async def clear_kv_cache(self) -> None:
        await self._on_all("reset_prefix_cache")

    release_kv_cache = sleep
    resume_kv_cache = wake_up

    async def _set_gate(self, is_paused: bool, rejects: bool) -> None:
        async with self._admitting:
            self._is_paused = is_paused
            self._rejects = rejects
            self._admitting.notify_all()

    async def _on_all(self, method: str) -> None:
        await asyncio.gather(*(worker.__ray_call__.remote(on_rollout, method) for worker in self._workers))
