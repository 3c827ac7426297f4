"""The few small weights that a trainer shards across its TP ranks, and that our layers have whole on each.

They are those that a mixer's settings list as `optionally_sharded`, and the QK norms of Bridge's MiniMax-M2.
Each has a gathered copy, which `gather` brings up to date.
"""

import weakref
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.checkpoints.megatron import live_custom_layers
from megaroll.checkpoints.megatron.settings import chosen_mixer, with_defaults
from megaroll.models.parallel import collectives
from megaroll.models.training import autograd
from megaroll.models.weights import Shard

_copies: "weakref.WeakKeyDictionary[Any, Tensor]" = weakref.WeakKeyDictionary()  # by the trainer's module


def find(chunk: Any, tp: int) -> Iterator[tuple[str, Any]]:
    """The modules of a GPTModel whose `weight` is such a shard, with their names."""
    config = chunk.config
    if tp == 1:
        return
    if mixer := chosen_mixer(vars(config)):
        sizes = mixer.optionally_sharded(with_defaults(vars(config)))
    elif live_custom_layers.MINIMAX.is_of(chunk):
        heads = {"q_layernorm": config.num_attention_heads, "k_layernorm": config.num_query_groups}
        sizes = {name: count * config.kv_channels for name, count in heads.items()}
    else:
        return
    for name, module in chunk.named_modules():
        size = sizes.get(name.rpartition(".")[2])
        if size and isinstance(weight := getattr(module, "weight", None), Tensor) and len(weight) * tp == size:
            yield name, module


@torch.no_grad()
def gather(modules: Collection[Any], group: collectives.Group) -> None:
    """All ranks of `group` must call. A weight that is offloaded counts as zeros, so that no rank is left waiting;
    `LiveModel.bind` then refuses it.
    """
    device = "cuda" if "nccl" in dist.get_backend(group) and torch.cuda.is_available() else "cpu"
    sizes = [module.weight.numel() for module in modules]
    ours = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
    for module, part in zip(modules, ours.split(sizes), strict=True):
        if holds_values(module.weight):
            part.copy_(module.weight.flatten())
    gathered = torch.stack(collectives.gather(ours, group))
    for module, parts in zip(modules, gathered.split(sizes, dim=1), strict=True):
        _copy_of(module, group).view(parts.shape).copy_(parts)


def whole_weight(module: Any, group: collectives.Group) -> Tensor:
    """As of the last `gather`. The gradient of this rank's rows goes to its Parameter."""
    copy = _copy_of(module, group)
    if not (torch.is_grad_enabled() and module.weight.requires_grad):
        return copy
    parts = list(copy.chunk(collectives.size_of(group)))
    fused = getattr(getattr(module, "config", None), "gradient_accumulation_fusion", False)
    parts[collectives.rank_in(group)] = autograd.with_main_grad(module.weight, fused)
    return torch.cat(parts)


def trainers_shard(whole: Shard, module: Any, group: collectives.Group) -> Shard:
    """The Parameter behind a whole weight of ours."""
    first = collectives.rank_in(group) * len(module.weight)
    return replace(whole, module=module, part=whole.part._replace(rows=(range(first, first + len(module.weight)),)))


def holds_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().nbytes() >= tensor.nbytes


@torch.inference_mode(False)  # later calls write to it
def _copy_of(module: Any, group: collectives.Group) -> Tensor:
    """It keeps its address, so that an engine's recorded steps stay valid."""
    shard = module.weight
    copy = _copies.get(module)
    if copy is None or (copy.dtype, copy.device) != (shard.dtype, shard.device):
        shape = (len(shard) * collectives.size_of(group), *shard.shape[1:])
        copy = _copies[module] = torch.zeros(shape, dtype=shard.dtype, device=shard.device)
    return copy
