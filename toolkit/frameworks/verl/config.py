"""The configs of our two training engines. Building one registers its engine, which is too slow to import unasked."""

import importlib
from dataclasses import dataclass

from verl.workers.config import McoreEngineConfig

from megaroll.base.errors import UnsupportedError
from megaroll.frameworks.verl.settings import refuse


@dataclass
class MegarollConfig(McoreEngineConfig):
    strategy: str = "megaroll"
    dtype: str = "auto"
    compute_dtype: str = "auto"
    use_distributed_optimizer: bool = False

    def __post_init__(self) -> None:
        _check_exact_pass(self, "model_engine=megaroll")
        unsupported = (
            *("param_offload", "optimizer_offload", "use_distributed_optimizer"),
            *("virtual_pipeline_model_parallel_size", "override_ddp_config", "override_mcore_model_config"),
        )
        used = {f"megatron.{name}": getattr(self, name) for name in unsupported}
        experts = self.expert_tensor_parallel_size
        used["megatron.expert_tensor_parallel_size"] = experts not in (None, self.tensor_model_parallel_size)
        refuse("model_engine=megaroll", used)
        importlib.import_module("megaroll.frameworks.verl.training_engine")


@dataclass
class ExactMegatronConfig(McoreEngineConfig):
    def __post_init__(self) -> None:
        object.__setattr__(self, "strategy", "megatron")  # which verl's checks insist on
        super().__post_init__()
        object.__setattr__(self, "strategy", "megaroll_megatron")
        _check_exact_pass(self, "model_engine=megaroll_megatron")
        importlib.import_module("megaroll.frameworks.verl.megatron_engine")


def _check_exact_pass(config: McoreEngineConfig, owner: str) -> None:
    if config.router_replay.mode == "R2":
        raise UnsupportedError(
            f"{owner} replays the rollout's routing and records none of its own; "
            "set router_replay.mode=R3 and rollout.enable_rollout_routing_replay=True."
        )
    refuse(
        owner,
        {
            "context parallelism": config.context_parallel_size > 1 or config.dynamic_context_parallel,
            "megatron.use_megatron_fsdp": config.use_megatron_fsdp,
            "megatron.qat.enable": config.qat.enable,
        },
    )
