"""The entry point, which every process that imports verl loads. It registers names, and leaves the rest for later."""

import functools
import importlib

from hydra.core.config_store import ConfigStore
from verl.workers.config import model
from verl.workers.rollout import base, replica

from megaroll.frameworks.verl import cpu_platform, images

_PACKAGE = "megaroll.frameworks.verl"
_ACTOR = "actor_rollout_ref.actor.megatron"


def _add_model_engine(name: str, config_class: str, **settings: object) -> None:
    """`model_engine=NAME` has the keys of `model_engine=megatron`, so that recipes carry over."""
    store = ConfigStore.instance()
    target = {"_target_": f"{_PACKAGE}.config.{config_class}"}
    followed = {key: f"${{{_ACTOR}.{key}}}" for key in settings}
    store.store(name, {"model_engine": name}, group="model_engine", package="_global_")
    for role, node in (
        ("actor", {"megatron": target | settings}),
        ("ref", {"megatron": target | followed}),
        ("critic", {}),
    ):
        store.store(f"{name}_{role}", {"defaults": [f"megatron_{role}", "_self_"], **node}, group=role)


cpu_platform.register()
model.hf_processor = functools.partial(images.new_processor, model.hf_processor)
replica.RolloutReplicaRegistry.register("megaroll", lambda: importlib.import_module(f"{_PACKAGE}.replica").Replica)
base._ROLLOUT_REGISTRY["megaroll", "async"] = f"{_PACKAGE}.rollout.Rollout"
_add_model_engine("megaroll", "MegarollConfig", dtype="auto", compute_dtype="auto", use_distributed_optimizer=False)
_add_model_engine("megaroll_megatron", "ExactMegatronConfig")
