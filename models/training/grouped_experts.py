"""A rank's experts in training: one product for all of them, forward and backward, with the engine's bits."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from megaroll.models import compat
from megaroll.models.layers.linear import ColumnLinear, HasMatrix, RowLinear
from megaroll.models.layers.mlp import activation_of
from megaroll.models.lora import active
from megaroll.models.training import autograd
from megaroll.ops.backends import uses_triton
from megaroll.ops.training import training_kernels_for

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def can_group(experts: Sequence[Any]) -> bool:
    """Not if a hook, a wrapper or an adapter needs an expert's modules to be called, or if they are an engine's."""
    if any(getattr(torch_modules, f"_global{hooks}") for hooks in _HOOKS):
        return False
    return all(
        _is_plain(expert, compat.MLP)
        and _is_plain(expert.linear_fc1, ColumnLinear)
        and _is_plain(expert.linear_fc2, RowLinear)
        and expert.linear_fc1.matrix is None
        for expert in experts
    )


def partials(experts: Sequence[Any], rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """See `experts.Partials`. It rounds where Megatron's MLP does."""
    first = [expert.linear_fc1 for expert in experts]
    second = [expert.linear_fc2 for expert in experts]
    hidden = _multiply(first, rows, counts, 1, wide=False)
    if first[0].bias is not None:
        biases = torch.stack([linear.bias for linear in first]).float()  # so that the rows' gradients add in float32
        hidden = hidden + biases.repeat_interleave(counts, 0, output_size=len(rows)).to(hidden.dtype)
    hidden = (autograd.activate(hidden, activation_of(experts[0])) * weights[:, None]).to(rows.dtype)
    return _multiply(second, hidden, counts, second[0].leaves, wide=True)


def add_outputs(rows: Tensor, experts: Tensor, num_experts: int) -> Tensor:
    """The sum of each token's consecutive `rows`, which its `experts` [tokens, k] gave, in the engine's order."""
    if uses_triton(rows.device):
        return _AddInTree.apply(rows, experts, num_experts)
    out, *later = rows.unflatten(0, experts.shape).unbind(1)
    for output in later:
        out = out + output
    return out


class _AddInTree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, experts: Tensor, num_experts: int) -> Tensor:
        from megaroll.ops.cuda.experts import Held, combine

        ctx.topk = experts.shape[1]
        return combine(rows.contiguous()[None], experts.contiguous(), None, rows.dtype, Held.all_of(num_experts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.repeat_interleave(ctx.topk, 0), None, None


def _multiply(linears: Sequence[HasMatrix], x: Tensor, counts: Tensor, leaves: int, wide: bool) -> Tensor:
    matrices = [linear.live_matrix(linear.weight) for linear in linears]
    kernels = training_kernels_for(x.device)
    product = functools.partial(kernels.grouped_linear, matrices=matrices, counts=counts, leaves=leaves, wide=wide)
    main_grads = [autograd.main_grad_of(linear.weight, linear.gradient_accumulation_fusion) for linear in linears]
    return autograd.grouped_linear([linear.weight for linear in linears], x, counts, product, main_grads)


def _is_plain(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    if type(module) is not kind or "forward" in vars(module) or active.is_adapted(module):
        return False
    is_patched = not kind.forward.__globals__["__name__"].startswith(("megaroll.", "megatron."))
    return not is_patched and not any(getattr(module, hooks) for hooks in _HOOKS)
