"""`rl.add_lora`: train an adapter in place of the model's own weights."""

from collections.abc import Sequence
from typing import Any

import torch

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.models.lora.trained import TARGETS, TrainedAdapter


@torch.inference_mode(False)
def add_lora(
    model: Any, *, rank: int = 8, alpha: float | None = None, targets: Sequence[str] = tuple(TARGETS), seed: int = 0
) -> TrainedAdapter:
    """Freeze the model and give it a LoRA adapter, which `log_probs` and attached engines then apply.

    The adapter's term is scaled by `alpha / rank`, and `alpha` defaults to `rank`. All ranks must call.
    """
    live = LiveModel(model)
    inference_model = live.differentiable()
    ranks = inference_model.ranks
    with ranks.together(ranks.world):
        rank = checks.integer("rank", rank, 1)
        alpha = checks.positive("alpha", rank if alpha is None else alpha)
        targets = [targets] if isinstance(targets, str) else list(targets)
        for target in targets:
            checks.one_of("A target", target, list(TARGETS))
        if live.adapter is not None:
            raise InvalidInputError("This model has an adapter already; load the model again for another.")
        if any(hasattr(wrapper, "bucket_groups") for wrapper in live.wrappers):
            raise InvalidInputError("DistributedDataParallel has listed the Parameters; add the adapter before it.")
        adapter = TrainedAdapter(inference_model, rank, alpha, targets, checks.integer("seed", seed))
        if not adapter.shapes:
            raise InvalidInputError(f"The model has none of {targets} outside its experts; choose other targets.")
    if len(set(ranks.exchange(ranks.world, (rank, alpha, tuple(adapter.shapes), seed)))) > 1:
        raise RankError("The ranks made different calls to add_lora; pass the same arguments on each.")
    live.freeze_tower()
    for chunk in live.chunks:
        chunk.requires_grad_(False)
        if not live.own:
            chunk.register_forward_pre_hook(adapter.refuse_forward)
    live.first.lora = adapter
    adapter.apply_in(inference_model)
    return adapter
