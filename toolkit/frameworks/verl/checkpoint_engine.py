"""`rollout.checkpoint_engine.backend=megaroll`: shards go from the trainer's ranks straight to the replicas' ranks."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from torch import Tensor
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_nccl_backend
from verl.utils.net_utils import get_free_port, is_valid_ipv6_address

import megaroll
from megaroll.base.errors import UnsupportedError


class LiveWeights(Iterator[tuple[str, Tensor]]):
    """The whole tensors that verl expects of a training engine. Our own readers take the model, and gather nothing."""

    def __init__(self, model: list[Any], pairs: Iterator[tuple[str, Tensor]]) -> None:
        self.model = model
        self._pairs = pairs

    def __next__(self) -> tuple[str, Tensor]:
        return next(self._pairs)


class Offer(NamedTuple):
    """What a replica gets in place of tensors: the arguments of `rl.WeightReceiver`."""

    address: str
    in_place: bool
    timeout_seconds: float


@CheckpointEngineRegistry.register("megaroll")
class ShardedTransfer(CheckpointEngine):
    wire_format = "megaroll"

    def __init__(
        self, bucket_size: int, is_master: bool | None = None, in_place: bool = False, timeout_seconds: float = 300
    ) -> None:
        """verl gives `is_master` to the trainer's ranks only."""
        self._bucket_bytes = bucket_size
        self._is_master = is_master
        self._in_place = in_place
        self._timeout_seconds = timeout_seconds
        self._address = ""
        self._num_engines = 0
        self._sender: Any = None

    def prepare(self) -> dict[str, Any]:
        if self._is_master and not self._address:
            host = ray.util.get_node_ip_address().strip("[]")
            port, _ = get_free_port(host)
            self._address = f"[{host}]:{port}" if is_valid_ipv6_address(host) else f"{host}:{port}"
        # Each standalone replica is a job of its own.
        return {"address": self._address, "starts_job": os.environ["RANK"] == "0"}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], ...]:
        num_engines = sum(each["starts_job"] for each in metadata[actor_wg_world_size:])
        return tuple(
            {"address": [metadata[0]["address"]] * size, "num_engines": [num_engines] * size}
            for size in (actor_wg_world_size, rollout_world_size)
        )

    def init_process_group(self, address: str, num_engines: int) -> None:
        if self._sender is not None and num_engines != self._num_engines:  # verl has added or removed replicas
            self._sender.close()
            self._sender = None
        self._address = address
        self._num_engines = num_engines

    def finalize(self) -> None:
        """The connections stay for the next update."""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        if not isinstance(weights, LiveWeights):
            raise UnsupportedError(
                "checkpoint_engine.backend=megaroll needs model_engine=megaroll or megaroll_megatron; "
                "use nccl or another of verl's with this trainer."
            )
        if self._sender is None:
            self._sender = megaroll.rl.WeightSender(
                weights.model,
                self._address,
                num_engines=self._num_engines,
                backend=get_nccl_backend(),
                bucket_bytes=self._bucket_bytes,
                timeout_seconds=self._timeout_seconds,
            )
        self._sender.send(version=global_steps)

    def receive_weights(self, global_steps: int | None = None) -> Offer:
        return Offer(self._address, self._in_place, self._timeout_seconds)
