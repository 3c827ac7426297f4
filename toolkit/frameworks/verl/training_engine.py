"""`model_engine=megaroll`: verl trains the model of `rl.training_model`, on a CPU or a GPU."""

import contextlib
import logging
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils.device import get_device_name
from verl.utils.megatron.optimizer import get_megatron_optimizer_param_scheduler
from verl.workers.engine.base import BaseEngine, BaseEngineCtx, EngineRegistry

from megaroll import rl
from megaroll.base.errors import UnsupportedError
from megaroll.base.options import Layout
from megaroll.checkpoints.megatron import runs
from megaroll.frameworks.verl.checkpoint_engine import LiveWeights
from megaroll.frameworks.verl.exact_pass import ExactPass
from megaroll.frameworks.verl.settings import refuse
from megaroll.models import weights
from megaroll.models.parallel import resharding
from megaroll.models.parallel.groups import check_world
from megaroll.models.shapes import tensor_shapes

logger = logging.getLogger(__name__)

_OWNER = "model_engine=megaroll"


@EngineRegistry.register(model_type="language_model", backend="megaroll", device=["cpu", "cuda"])
class MegarollEngine(ExactPass, BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False

    def __init__(self, model_config: Any, engine_config: Any, optimizer_config: Any, checkpoint_config: Any) -> None:
        self.model_config = model_config
        self.engine_config = engine_config
        self.optimizer_config = optimizer_config
        self.checkpoint_config = checkpoint_config
        self.mode = None
        self._layout = Layout(
            tensor_parallel=engine_config.tensor_model_parallel_size,
            pipeline_parallel=engine_config.pipeline_model_parallel_size,
            expert_parallel=engine_config.expert_model_parallel_size,
        )
        self._saved: list[Path] = []
        check_world(self._layout)
        refuse(
            _OWNER,
            {
                "model.override_config": set(model_config.override_config) - {"attn_implementation"},
                "model.mtp.enable": model_config.mtp.enable,
                "model.lora_rank (use model.lora.rank)": model_config.lora_rank,
                "model.lora_adapter_path": model_config.lora_adapter_path,
            },
        )

    def initialize(self) -> None:
        config = self.engine_config
        overrides = dict(config.override_transformer_config)
        recompute = overrides.get("recompute_granularity") == "full"
        # The others choose among Megatron's kernels, or what those recompute.
        changed = [name for name in overrides if not name.startswith("recompute_") and name != "attention_backend"]
        self._model = rl.training_model(
            config.dist_checkpointing_path if config.use_dist_checkpointing else self.model_config.local_path,
            dtype=config.dtype,
            compute_dtype=config.compute_dtype,
            tokenizer=self.model_config.local_tokenizer_path,
            device=get_device_name(),
            config_overrides={name: overrides[name] for name in changed} or None,
            master_weights=not config.forward_only,
            **vars(self._layout),
        )
        self.module = [self._model]
        self.pass_options = {"recompute": recompute, "sequence_parallel": config.sequence_parallel}
        self._adapter = self._add_adapter()
        if not config.forward_only:
            self.optimizer = self._new_optimizer()
            self.lr_scheduler = get_megatron_optimizer_param_scheduler(self.optimizer, self.optimizer_config)
            self._check_checkpoint_config()

    # verl asks for these before `initialize`. The ranks are in Megatron's order: TP, then DP, then PP.

    def get_data_parallel_size(self) -> int:
        return dist.get_world_size() // (self._layout.tensor_parallel * self._layout.pipeline_parallel)

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank() // self._layout.tensor_parallel % self.get_data_parallel_size()

    def is_mp_src_rank_with_outputs(self) -> bool:
        return dist.get_rank() == self.get_data_parallel_rank() * self._layout.tensor_parallel

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self._model.pg_collection.dp

    def train_mode(self, **options: Any) -> Any:
        return BaseEngineCtx(self, "train", **options)

    def eval_mode(self, **options: Any) -> Any:
        return BaseEngineCtx(self, "eval", **options)

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        if (model or optimizer or grad) and device != get_device_name():
            raise UnsupportedError(f"{_OWNER} cannot offload its model; use model_engine=megaroll_megatron.")

    def disable_adapter(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._adapter is None else self._adapter.disabled()

    def optimizer_zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def optimizer_step(self) -> float:
        norm = rl.clip_grad_norm(self._model, self.optimizer_config.clip_grad or math.inf).item()
        if math.isfinite(norm):
            self.optimizer.step()
        else:
            logger.warning("The gradient's norm is %s, so this step is skipped.", norm)
        self.optimizer.zero_grad()  # which leaves that memory to the rollouts
        return norm

    def lr_scheduler_step(self) -> float:
        self.lr_scheduler.step(1)
        return self.optimizer.param_groups[0]["lr"]

    def get_per_tensor_param(self, **_: object) -> tuple[LiveWeights, None]:
        return LiveWeights(self.module, self._whole_tensors()), None

    def save_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, global_step: int = 0, max_ckpt_to_keep: int | None = None
    ) -> None:
        """`local_path` becomes a run folder of one iteration, which every command of megaroll opens."""
        refuse(_OWNER, {"trainer.default_hdfs_dir": hdfs_path})
        folder = Path(local_path)
        is_first = dist.get_rank() == 0
        if is_first:  # verl writes a step anew if it did not finish saving it, or resumed from an earlier one
            shutil.rmtree(folder / runs.folder_name(global_step), ignore_errors=True)
        contents = self.checkpoint_config.save_contents
        rl.save_checkpoint(
            self._model,
            folder,
            global_step,
            optimizer=self.optimizer if "optimizer" in contents else None,
            extra=self.lr_scheduler.state_dict() if "extra" in contents else None,
        )
        self._saved = [*(each for each in self._saved if each != folder), folder]
        while is_first and max_ckpt_to_keep and len(self._saved) > max_ckpt_to_keep:
            shutil.rmtree(self._saved.pop(0), ignore_errors=True)

    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        """verl deletes only copies that it has made of remote checkpoints, and we make none."""
        contents = self.checkpoint_config.load_contents
        optimizer = self.optimizer if "optimizer" in contents else None
        schedule = rl.load_checkpoint(self._model, local_path, optimizer=optimizer).extra
        if "extra" in contents and schedule is not None:
            self.lr_scheduler.load_state_dict(schedule)

    def _add_adapter(self) -> Any:
        lora = self.model_config.lora
        if not lora.get("rank"):
            return None
        unsupported = {f"model.lora.{name}": lora.get(name) for name in ("dropout", "exclude_modules", "adapter_path")}
        refuse(_OWNER, unsupported | {"model.lora.type": lora.get("type", "lora") != "lora"})
        seed = self.engine_config.seed
        return rl.add_lora(
            self._model, rank=lora["rank"], alpha=lora["alpha"], targets=lora["target_modules"], seed=seed
        )

    def _new_optimizer(self) -> torch.optim.Optimizer:
        config = self.optimizer_config
        refuse(
            _OWNER,
            {
                f"optim.optimizer={config.optimizer}": config.optimizer != "adam",
                "optim.use_precision_aware_optimizer": config.use_precision_aware_optimizer,
            },
        )
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1], "wd_mult": 1.0},
            {"params": [parameter for parameter in trained if parameter.ndim == 1], "wd_mult": 0.0},  # as in Megatron
        ]
        options = {"betas": tuple(config.betas), "fused": True, **(config.override_optimizer_config or {})}
        return torch.optim.AdamW(groups, config.lr, **options)

    def _check_checkpoint_config(self) -> None:
        config = self.checkpoint_config
        contents = {*config.save_contents, *config.load_contents}
        refuse(
            _OWNER,
            {
                "hf_model in checkpoint.save_contents (megaroll convert writes one)": "hf_model" in contents,
                "checkpoints without the model": "model" not in {*config.save_contents} & {*config.load_contents},
                "checkpoint.async_save": config.async_save,
            },
        )

    def _whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """For verl's own checkpoint engines, in Megatron's names. All ranks must read them to the end."""
        refuse("A rollout engine with its own weights", {"model.lora.rank": self._adapter is not None})
        shapes = tensor_shapes(self._model.architecture)
        wanted = {name: weights.Part.whole(shape) for name, shape in shapes.items()}
        for name, tensor in resharding.fetch(self._model, wanted, self._model.ranks):
            yield name, tensor.view(shapes[name])
