"""An adapter that is being trained: its Parameters, and its part of the training pass.

The pass runs the kernels that an engine runs on a slot, so the two have the same bits.
"""

import functools
import hashlib
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import RowLinear
from megaroll.models.layers.registry import BLOCKS, mixer_of
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.shapes import Shapes, tensor_shapes, tp_axis
from megaroll.ops.adapters import MAX_PARTS, Bank, Groups, LowRank, Part
from megaroll.ops.backends import kernels_for

# Megatron's name for each layer that can be adapted, and its block. Experts have longer paths, and are left out.
_USUAL = {"linear_qkv": "self_attention", "linear_proj": "self_attention", "linear_fc1": "mlp", "linear_fc2": "mlp"}
TARGETS = _USUAL | {name: "self_attention" for block in BLOCKS.values() for name in block.lora_targets}
_FOLLOWED = "followed_adapter"


class Factors(torch.nn.Module):
    """This rank's part of `scale * b @ a` for one linear layer: `a` has the layer's inputs, and `b` its outputs."""

    def __init__(self, name: str, base: weights.Shard, whole_a: Tensor, scale: float, device: torch.device) -> None:
        super().__init__()
        rank = len(whole_a)
        columns = base.part.columns
        self.name = name
        self.scale = scale
        self.enabled = True
        self.parts = {"a": base.part._replace(rows=(range(rank),)), "b": base.part._replace(columns=range(rank))}
        self.a = torch.nn.Parameter(whole_a[:, columns.start : columns.stop].to(device, copy=True).contiguous())
        self.b = torch.nn.Parameter(torch.zeros(base.part.shape[0], rank, dtype=torch.float32, device=device))
        self.is_row_parallel = isinstance(base.module, RowLinear)
        # Megatron's optimizers count each Parameter once by this mark.
        vars(self.a)["tensor_model_parallel"] = self.is_row_parallel
        vars(self.b)["tensor_model_parallel"] = tp_axis(base.name) == 0
        self._bank: tuple[Bank, Tensor] | None = None  # with its memory

    @property
    def low_rank(self) -> LowRank:
        return LowRank(self.a.detach(), self.b.detach(), (Part(0, len(self.a), self.scale),) * MAX_PARTS)

    def forward(self, linear: Any, x: Tensor, out: Tensor) -> Tensor:
        """`out`, which `linear` made of `x`, with the adapter's term."""
        if self.enabled:
            return _AddProduct.apply(x, out, self.a, self.b, self, linear)
        if torch.is_grad_enabled():  # as when a backward pass recomputes what ran with the adapter on
            raise InvalidInputError("The adapter is off; compute gradients, and call backward(), outside disabled().")
        return out

    def adapted(self, linear: Any, num_rows: int) -> active.Adapted | None:
        """What it adds to all of so many rows, if it is on."""
        if not self.enabled:
            return None
        bank = self.bank()
        groups = _all_rows(num_rows, self.a.device)
        if self.is_row_parallel:
            return active.Adapted(bank, groups, groups, linear.leaves, linear.tp_group)
        return active.Adapted(bank, groups, groups, collectives.local_leaves(bank.inputs, None))

    @torch.inference_mode(False)  # its memory is written again by later calls
    def bank(self) -> Bank:
        """One slot, which holds the factors as they are now."""
        device = self.a.device
        if self._bank is None or self._bank[1].device != device:
            rank, inputs = self.a.shape
            bank = Bank(np.zeros(len(self.b), int), inputs, 1, rank, kernels_for(device).ADAPTER_TILE, device)
            self._bank = bank, torch.empty(bank.num_floats(self.low_rank), dtype=torch.float32, device=device)
        bank, memory = self._bank
        bank.write(0, self.low_rank, memory)
        return bank


class TrainedAdapter(torch.nn.Module):
    """The factors of this rank's layers. As in Megatron-Bridge, the projections of a fused layer share one `a`."""

    def __init__(self, model: LanguageModel, rank: int, alpha: float, targets: Collection[str], seed: int) -> None:
        super().__init__()
        self.rank = rank
        self.alpha = alpha
        self.shapes: Shapes = {}  # unsharded, of all ranks' factors
        self.layers = torch.nn.ModuleList()
        self.enabled = True
        base_shapes = tensor_shapes(model.architecture)
        ours = {shard.name: shard for shard in weights.shards(model)}
        for layer in range(model.architecture.num_layers):
            for target in (*_USUAL, *mixer_of(model.architecture, layer).lora_targets):
                name = f"decoder.layers.{layer}.{TARGETS[target]}.{target}"
                if target not in targets or (shape := base_shapes.get(f"{name}.weight")) is None:
                    continue
                self.shapes |= {f"{name}.lora_a": (rank, shape[1]), f"{name}.lora_b": (shape[0], rank)}
                if (base := ours.get(f"{name}.weight")) is not None:
                    whole_a = _initial_a(name, rank, shape[1], seed)
                    self.layers.append(Factors(name, base, whole_a, alpha / rank, model.device))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """A block in which the model, and an engine that is attached to it, are the base model. No gradients flow."""
        was_enabled = self.enabled
        self._switch(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self._switch(was_enabled)

    def shards(self) -> list[weights.Shard]:
        return [
            weights.Shard(factors, f"{factors.name}.{which}", f"{factors.name}.lora_{which}", part)
            for factors in self._all_factors()
            for which, part in factors.parts.items()
        ]

    def low_ranks(self) -> dict[str, LowRank]:
        """By the layers' names."""
        return {factors.name: factors.low_rank for factors in self._all_factors()}

    def apply_in(self, model: LanguageModel) -> None:
        """Make the linear layers of `model`, which a training pass calls, add our terms."""
        linears = {shard.name: shard.module for shard in weights.shards(model)}
        for factors in self._all_factors():
            linear = linears[f"{factors.name}.weight"]
            vars(linear)[active.TRAINED] = factors  # not as a submodule: its Parameters are listed under ours

    def refuse_forward(self, *_: object) -> None:
        """A pre-hook for a model whose own forward pass knows nothing of us."""
        if self.enabled:
            raise UnsupportedError("This model's own forward pass leaves out the adapter; use rl.log_probs.")

    def sharded_state_dict(self, *_: object, **__: object) -> None:
        raise UnsupportedError("Megatron's checkpoints have no place for this adapter; use rl.save_checkpoint.")

    def _all_factors(self) -> list[Factors]:
        return [module for module in self.layers if isinstance(module, Factors)]

    def _switch(self, enabled: bool) -> None:
        self.enabled = enabled
        for factors in self._all_factors():
            factors.enabled = enabled


def follow(inference_model: LanguageModel, adapter: TrainedAdapter | None) -> None:
    """Record the adapter, if it is on, that an engine on this model is to apply."""
    is_on = adapter is not None and adapter.enabled
    object.__setattr__(inference_model, _FOLLOWED, adapter if is_on else None)  # not as a submodule


def trained_adapter_of(inference_model: LanguageModel) -> TrainedAdapter | None:
    return vars(inference_model).get(_FOLLOWED)


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, out: Tensor, a: Tensor, b: Tensor, factors: Factors, linear: Any) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        adapted = factors.adapted(linear, len(rows))
        assert adapted is not None
        out = out.clone(memory_format=torch.contiguous_format)
        shrunk = adapted.add(rows, out)
        ctx.save_for_backward(x, shrunk[:, : len(a)], a, b)
        ctx.scale = factors.scale
        ctx.sharing_a = None if factors.is_row_parallel else linear.tp_group
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, shrunk, a, b = ctx.saved_tensors
        rows = grad.flatten(0, -2).float()
        of_shrunk = rows @ b * ctx.scale
        of_a = of_shrunk.T @ x.flatten(0, -2).float()
        if collectives.size_of(ctx.sharing_a) > 1:  # each rank has seen its own outputs only
            dist.all_reduce(of_a, group=ctx.sharing_a)
        of_x = (of_shrunk @ a).view(x.shape) if ctx.needs_input_grad[0] else None
        return of_x, grad, of_a, rows.T @ shrunk * ctx.scale, None, None


@functools.lru_cache(8)
def _all_rows(count: int, device: torch.device) -> Groups:
    groups = Groups(count, 1, device)
    groups.assign(np.zeros(count, np.int32))
    return groups


def _initial_a(name: str, rank: int, inputs: int, seed: int) -> Tensor:
    """PEFT's distribution. It is drawn whole and keyed by name, so that every layout starts from the same adapter."""
    key = int.from_bytes(hashlib.blake2b(f"{seed} {name}".encode(), digest_size=7).digest())
    bound = 1 / math.sqrt(inputs)
    values = torch.empty(rank, inputs, dtype=torch.float32, device="cpu")
    return values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(key))
