"""The trainer's side: a model on our kernels, and the reduction and clipping of its gradients."""

import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.base.options import Layout, Precision
from megaroll.checkpoints import generation_config
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.checkpoints.megatron.live_architecture import settings_of
from megaroll.checkpoints.source import Source
from megaroll.loading import build_model, choose_device, choose_dtype, open_for
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.spec import trainer_spec
from megaroll.models.parallel import collectives
from megaroll.models.parallel.collectives import Group
from megaroll.models.parallel.ranks import Ranks, join_world
from megaroll.models.precision import weight_dtype
from megaroll.rl.master_weights import keep_master_weights

# Settings of training that our layers would have to ignore.
_NOT_IN_LAYERS = (
    "attention_dropout",
    "fp8",
    "fp4",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
    "moe_input_jitter_eps",
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "mtp_num_layers",
    "post_self_attn_layernorm",
)
_BUCKET_ELEMENTS = 8 << 20


def training_model(
    source: Source,
    *,
    dtype: str | torch.dtype = "auto",
    compute_dtype: str = "auto",
    iteration: int | str | None = None,
    tokenizer: Any = None,
    device: str | torch.device = "auto",
    config_overrides: dict[str, Any] | None = None,
    master_weights: bool = True,
    **layout: int,
) -> LanguageModel:
    """This rank's part of a checkpoint as a Megatron GPTModel with ordinary Parameters, on our kernels.

    With `master_weights`, an optimizer steps float32 copies of 16-bit Parameters.
    `layout` is that of `megaroll.load`. All ranks must call.
    """
    join_world()
    ranks = Ranks(beats=False)
    try:
        with ranks.together(ranks.world):
            checks.known_names("argument", layout, [field.name for field in fields(Layout)])
            checks.flag("master_weights", master_weights)
            chosen = Layout(**layout)
            place = choose_device(device)
            compute = Precision(compute_dtype)
            precision = weight_dtype(compute, place, choose_dtype(dtype))
        checkpoint, tokenizer = open_for(chosen, ranks, source, iteration, config_overrides, tokenizer)
        checkpoint.architecture.require_text("rl.training_model")
        checkpoint = checkpoint.keeping_mtp()
        precision = precision or (torch.float32 if place.type == "cpu" else checkpoint.dtype)
        model = build_model(checkpoint, chosen, ranks, place, precision, weights.load_for_training, compute)
        model.generation_config = generation_config.read(checkpoint.path, tokenizer)
    except BaseException:
        ranks.close()
        raise
    model.tokenizer = tokenizer
    if master_weights:
        keep_master_weights(model.parameters())
    return model.train()


def layer_spec(config: Any, *, vp_stage: int | None = None, pp_rank: int | None = None) -> Any:
    """The `transformer_layer_spec` that gives an unmodified GPTModel our layers.

    `pp_rank` defaults to this rank's in Megatron's global parallel state.
    """
    for name in _NOT_IN_LAYERS:
        if any(value if isinstance(value := getattr(config, name, None), list) else [value]):
            raise UnsupportedError(f"rl.layer_spec does not implement {name}={value!r}; turn it off in the config.")
    if config.context_parallel_size > 1:
        raise UnsupportedError("Context parallelism is not supported; train with context_parallel_size=1.")
    if "sinkhorn" in config.moe_router_load_balancing_type:
        raise UnsupportedError("rl.layer_spec does not implement Sinkhorn routing; choose another balancing type.")
    # The layers hold neither the embeddings nor the positions.
    settings = settings_of(config) | {"seq_length": 1, "position_embedding_type": "none"}
    architecture = megatron_config.to_architecture(settings, 1, 1)
    if architecture.is_hybrid:
        raise UnsupportedError("rl.layer_spec is for a GPTModel; train a hybrid as rl.training_model builds it.")
    return trainer_spec(config, architecture, 0 if config.pipeline_model_parallel_size == 1 else pp_rank, vp_stage)


@torch.no_grad()
def finalize_grads(model: Any) -> None:
    """After the last `backward()` through `log_probs`: average the replicas' gradients, and add up shared ones.

    All ranks must call. Under Megatron's DistributedDataParallel the result is in `main_grad`, else in `grad`.
    """
    live = LiveModel(model)
    inference_model = live.differentiable()
    groups = live.groups
    trained = [shard for shard in live.shards(inference_model) if shard.tensor.requires_grad]
    if syncing := [wrapper for wrapper in live.wrappers if hasattr(wrapper, "bucket_groups")]:
        for wrapper in syncing:
            wrapper.finish_grad_sync()
    else:
        replicas = collectives.size_of(groups.dp_cp)
        _add_up([_grad(shard.tensor) for shard in trained if ".experts." not in shard.path], groups.dp_cp, replicas)
        # An expert has had the tokens of all the replicas that share it.
        _add_up([_grad(shard.tensor) for shard in trained if ".experts." in shard.path], groups.expt_dp, replicas)
    # Each rank's heads use the one QK norm.
    qk_norms = [shard for shard in trained if ".q_layernorm." in shard.path or ".k_layernorm." in shard.path]
    _add_up([_grad(shard.tensor) for shard in qk_norms if shard.path not in live.gathered], groups.tp)
    at_both_ends = inference_model.architecture.tied_embeddings or (live.mtp_layers > 0 and not live.own)
    if at_both_ends and inference_model.pre_process != inference_model.post_process:
        tables = [shard.tensor for shard in trained if shard.name == "embedding.word_embeddings.weight"]
        for table in tables if live.mtp_embeddings is None else [live.mtp_embeddings]:
            if table.requires_grad:
                _add_other_end(_grad(table), groups.pp)


@torch.no_grad()
def clip_grad_norm(model: Any, max_norm: float) -> Tensor:
    """After `finalize_grads`: scale the gradients so that the whole model's norm is at most `max_norm`.

    Returns that norm as it was, a float32 scalar on the CPU that is equal on all ranks. All ranks must call.
    """
    live = LiveModel(model)
    inference_model = live.differentiable()
    ranks = inference_model.ranks
    with ranks.together(ranks.ep_group):
        max_norm = math.inf if max_norm == math.inf else checks.positive("max_norm", max_norm)
        if any(getattr(getattr(each, "ddp_config", None), "use_distributed_optimizer", 0) for each in live.wrappers):
            raise UnsupportedError(
                "Under Megatron's distributed optimizer no rank has a whole gradient; set its clip_grad instead."
            )
        grads = {
            (shard.name, shard.part): grad
            for shard in live.shards(inference_model)
            if (grad := getattr(shard.tensor, "main_grad", shard.tensor.grad)) is not None
        }
        sums = torch.stack([_sum_of_squares(grad) for grad in grads.values()]).tolist() if grads else []
    # A part that several ranks hold, such as a norm under TP or a tied table under PP, counts once.
    reports = ranks.exchange(ranks.ep_group, dict(zip(grads, sums, strict=True)))
    norm = math.sqrt(math.fsum({key: value for report in reports for key, value in report.items()}.values()))
    if not (factor := max_norm / (norm + 1e-6)) >= 1:  # as in torch, a NaN spreads
        for grad in grads.values():
            grad.mul_(factor)
        if (table := live.mtp_embeddings) is not None and table.requires_grad:  # it steps as the first stage's does
            _grad(table).mul_(factor)
    return torch.tensor(norm, dtype=torch.float32, device="cpu")


def _sum_of_squares(grad: Tensor) -> Tensor:
    """Rows in float32 and their sum in float64, which is accurate and makes no float64 copy."""
    grad = grad.coalesce().values() if grad.is_sparse else grad
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).double().square().sum()


def _grad(parameter: Tensor) -> Tensor:
    if hasattr(parameter, "main_grad"):
        return parameter.main_grad
    if parameter.grad is None:  # this replica had no sequences
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _add_up(grads: list[Tensor], group: Group, divisor: int = 1) -> None:
    if collectives.size_of(group) == divisor == 1:
        return
    for bucket in _buckets(grads):
        flat = torch.cat([grad.flatten().float() for grad in bucket])
        if collectives.size_of(group) > 1:
            dist.all_reduce(flat, group=group)
        for grad, total in zip(bucket, flat.div_(divisor).split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(total.view_as(grad))


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    start = size = 0
    for end, grad in enumerate(grads, 1):
        if (size := size + grad.numel()) >= _BUCKET_ELEMENTS or end == len(grads):
            yield grads[start:end]
            start = end
            size = 0


def _add_other_end(grad: Tensor, stages: dist.ProcessGroup) -> None:
    """Both ends of the pipeline hold the embeddings, if those are tied or Megatron has MTP layers."""
    peer = dist.get_global_rank(stages, stages.size() - 1 - stages.rank())
    theirs = torch.empty_like(grad)
    if stages.rank() == 0:
        dist.send(grad, peer, stages)
    dist.recv(theirs, peer, stages)
    if stages.rank() != 0:
        dist.send(grad, peer, stages)
    grad += theirs
