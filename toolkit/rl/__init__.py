"""Reinforcement learning: rollouts, and a training forward pass that has their bits."""

from megaroll.models.foreign_code import preserves_outputs
from megaroll.rl.rollouts import rollout
from megaroll.rl.samples import Rollouts, Sample
from megaroll.rl.training import finalize_grads, layer_spec, save_checkpoint, training_model
from megaroll.rl.training_pass import log_probs
from megaroll.rl.trl import trl_rollout_func

__all__ = [
    "Rollouts",
    "Sample",
    "finalize_grads",
    "layer_spec",
    "log_probs",
    "preserves_outputs",
    "rollout",
    "save_checkpoint",
    "training_model",
    "trl_rollout_func",
]
