"""Reinforcement learning: rollouts, and a training forward pass that has their bits."""

from megaroll.models.foreign_code import preserves_outputs
from megaroll.rl.lora import add_lora
from megaroll.rl.megatron_lm import pretrain_hooks
from megaroll.rl.mismatch import explain_mismatch
from megaroll.rl.rollouts import rollout
from megaroll.rl.samples import Rollouts, Sample
from megaroll.rl.saving import load_checkpoint, save_checkpoint
from megaroll.rl.training import clip_grad_norm, finalize_grads, layer_spec, training_model
from megaroll.rl.training_pass import log_probs
from megaroll.rl.trl import trl_rollout_func
from megaroll.rl.weight_transfer import WeightReceiver, WeightSender

__all__ = [
    "Rollouts",
    "Sample",
    "WeightReceiver",
    "WeightSender",
    "add_lora",
    "clip_grad_norm",
    "explain_mismatch",
    "finalize_grads",
    "layer_spec",
    "load_checkpoint",
    "log_probs",
    "preserves_outputs",
    "pretrain_hooks",
    "rollout",
    "save_checkpoint",
    "training_model",
    "trl_rollout_func",
]
