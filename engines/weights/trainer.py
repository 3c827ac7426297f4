"""Tracks the trainer's weights for an attached engine, whose inference model shares them."""

import functools
from collections.abc import Mapping

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora.trained import trained_adapter_of
from megaroll.models.training import live_matrices
from megaroll.ops.backends import uses_triton
from megaroll.ops.checksums import Watch


class _OptimizerSteps:
    """Of all optimizers in the process. Megatron's move no version counter, and may change only a few weights."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    def _add(self, *_: object) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


class TrainerWeights:
    def __init__(self, trainer: LiveModel, inference_model: LanguageModel) -> None:
        self.trainer = trainer
        self._inference_model = inference_model
        self._shards = list(weights.shards(inference_model))
        self._addresses: list[object] = []
        self._watch: Watch | None = None
        self._holders: list[Mapping[str, object]] = []  # the trainer's modules keep their Parameters in these
        self._held: list[int] = []
        self._num_optimizer_steps = 0
        self.checksums: list[int] = []
        self.moved = False  # set when any weight is found at a new address

    def looks_unchanged(self) -> bool:
        """A check that is cheap enough for every step. See `Watch.looks_unchanged` for what it sees."""
        adapter = self.trainer.adapter
        if adapter is not None and adapter.enabled != (trained_adapter_of(self._inference_model) is not None):
            return False
        if self._watch is None or _optimizer_steps().count != self._num_optimizer_steps:
            return False
        return self._watch.looks_unchanged() and self._parameter_ids() == self._held

    def distrust(self) -> None:
        """Make `looks_unchanged` false until the next `refresh`."""
        self._watch = None

    def refresh(self) -> None:
        """Bring the inference model's packed matrices and `checksums` up to date."""
        self.distrust()
        packs = not uses_triton(self._inference_model.device)
        if not packs:
            self._num_optimizer_steps = _optimizer_steps().count
        with torch.no_grad():
            self.trainer.bind(self._inference_model, self._shards)
        self.trainer.check_foreign_code()
        adapter = trained_adapter_of(self._inference_model)
        factors = [] if adapter is None else list(adapter.parameters())
        behind_copies = [module.weight for module in self.trainer.gathered.values()]
        watch = Watch([*(shard.tensor for shard in self._shards), *factors, *behind_copies])
        self.checksums = watch.checksums
        addresses: list[object] = [(shard.tensor.data_ptr(), shard.tensor.dtype) for shard in self._shards]
        self.moved |= addresses != self._addresses
        self._addresses = addresses
        # This is needed even if the checksums are unchanged, since the trainer may have packed other values meanwhile.
        for shard, checksum in zip(self._shards, self.checksums, strict=False):
            if shard.is_matrix:
                matrix = live_matrices.matrix_of(shard.tensor, shard.module.gated, checksum, shard.module.operands)
                self.moved |= packs and matrix is not shard.module.matrix
                shard.module.matrix = matrix
        weights.tie(self._inference_model)
        if not packs:
            modules = (module for chunk in self.trainer.chunks for module in chunk.modules())
            self._holders = [module._parameters for module in modules if module._parameters]
            self._held = self._parameter_ids()
            self._watch = watch

    def _parameter_ids(self) -> list[int]:
        return [id(parameter) for holder in self._holders for parameter in holder.values()]
