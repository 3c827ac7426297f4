"""`rollout.name=megaroll`, as verl's driver sees it: workers that hold the engine, and a relay before them."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.checkpoint_engine import CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs
from verl.workers.rollout.replica import RolloutReplica

from megaroll.base.errors import UnsupportedError
from megaroll.frameworks.verl import checkpoint_engine  # noqa: F401  It registers itself.
from megaroll.frameworks.verl.messages import on_rollout
from megaroll.frameworks.verl.relay import Relay

# No limit: results and aborts come as calls too, and must never wait behind the requests that they end.
_MAX_CONCURRENCY = 1 << 20


class StandaloneWorker(CheckpointEngineWorker):
    """verl's own, but that a process has to import this module to build it, and so knows our checkpoint engine."""


class Replica(RolloutReplica):
    workers: list[Any]
    _job: list[Any] | None = None  # all the trainer's workers, if the engine lives among them

    async def init_hybrid(self, worker_group: Any) -> None:
        self._job = worker_group.workers
        await super().init_hybrid(worker_group)

    def get_ray_class_with_init_args(self) -> RayClassWithInitArgs:
        if self.is_reward_model or self.is_teacher_model:
            raise UnsupportedError("megaroll serves verl's policy only; name another engine for this model.")
        return RayClassWithInitArgs(
            ray.remote(StandaloneWorker),
            rollout_config=self.config,
            model_config=self.model_config,
            replica_rank=self.replica_rank,
        )

    async def launch_servers(self) -> None:
        await _on_each(self.workers, "start")
        job = self._job or self.workers
        leader_of = await _on_each(job, "leader")
        leaders = sorted(set(leader_of))
        if self._job is not None:
            # verl gives a replica adjacent ranks, but a pipeline's stages are far apart.
            count = len(leaders) * self.world_size // len(job)
            leaders = leaders[count * self.replica_rank :][:count]
            self.workers = [worker for worker, leader in zip(job, leader_of, strict=True) if leader in leaders]
        node = await job[leaders[0]].__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        relay = (
            ray.remote(Relay)
            .options(max_concurrency=_MAX_CONCURRENCY, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False))
            .remote(self.workers, [job[leader] for leader in leaders])
        )
        await _on_each(self.workers, "connect", relay)
        self.servers = [relay]
        self._server_handle = relay
        self._server_address = f"megaroll-{self.replica_rank}"  # verl's load balancer needs only a name

    async def start_profile(self, **_: object) -> None:
        """verl calls this whenever it profiles the trainer. The rollout's own profiler is refused."""

    async def stop_profile(self) -> None:
        """See `start_profile`."""


async def _on_each(workers: list[Any], method: str, *arguments: Any) -> list[Any]:
    return await asyncio.gather(*(worker.__ray_call__.remote(on_rollout, method, *arguments) for worker in workers))
