"""The kernels under autograd: their own forward, and a backward in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaroll.ops import reference
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import Activation, Matrix, Norm


def tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, product: Callable[[Tensor], Tensor], main_grad: Tensor | None = None
) -> Tensor:
    """`product(x)`, which the caller knows to be `x @ weight.T + bias`. A `main_grad` takes the weight's gradient."""
    return _Linear.apply(weight, bias, x, product, main_grad) if tracked(weight, bias, x) else product(x)


def embed(weight: Tensor, table: Matrix, ids: Tensor, first_id: int, tied: bool, main_grad: Tensor | None) -> Tensor:
    """A `tied` table gets a dense gradient from the output layer, to which ours need only add its few rows."""
    return _Embed.apply(weight, table, ids, first_id, tied, main_grad)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return reference.normalize(x, norm._replace(weight=weight, bias=bias))

    return recomputed(lambda x, *_: kernels_for(x.device).normalize(x, norm), plain, x, norm.weight, norm.bias)


def activate(x: Tensor, activation: Activation) -> Tensor:
    kernels = kernels_for(x.device)
    if activation == Activation("silu") and tracked(x):  # the common case, whose gradient needs no second pass
        return _Silu.apply(x)
    return recomputed(lambda x: kernels.activate(x, activation), lambda x: reference.activate(x, activation), x)


def recomputed(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """`kernel(*inputs)`. The backward pass runs `plain`, the same function in torch, to differentiate it."""
    return _Recomputed.apply(kernel, plain, *inputs) if tracked(*inputs) else kernel(*inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Any) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        needs = ctx.needs_input_grad[2:]
        inputs = [x.detach().requires_grad_() if need else x for x, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad():
            out = ctx.plain(*inputs)
        wanted = [x for x, need in zip(inputs, needs, strict=True) if need]
        grads = iter(torch.autograd.grad(out, wanted, grad.to(out.dtype)))
        return None, None, *(next(grads) if need else None for need in needs)


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return kernels_for(x.device).activate(x, Activation("silu"))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.silu_backward(grad, *ctx.saved_tensors)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Any, x: Tensor, product: Callable[[Tensor], Tensor], main_grad: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight, x)
        ctx.main_grad = main_grad
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, x = ctx.saved_tensors
        needs = ctx.needs_input_grad
        rows = grad.flatten(0, -2).to(x.dtype)
        of_weight = rows.T @ x.flatten(0, -2) if needs[0] else None
        if of_weight is not None and ctx.main_grad is not None:
            ctx.main_grad.add_(of_weight)
            of_weight.zero_()  # not None: Megatron's hook wants a gradient, and may or may not add it
        return (
            of_weight,
            rows.sum(0) if needs[1] else None,
            (rows @ weight.to(x.dtype)).view(x.shape) if needs[2] else None,
            None,
            None,
        )


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, table: Matrix, ids: Tensor, first_id: int, tied: bool, main_grad: Any
    ) -> Tensor:
        ctx.main_grad = main_grad
        ctx.rows = ids.flatten().long() - first_id
        ctx.shape = weight.shape
        ctx.tied = tied
        return kernels_for(ids.device).embed(table, ids, first_id)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ours = (ctx.rows >= 0) & (ctx.rows < ctx.shape[0])
        rows = ctx.rows[None, ours]
        values = grad.flatten(0, -2)[ours].float()
        table = torch.sparse_coo_tensor(rows, values, ctx.shape, check_invariants=False).coalesce()
        if ctx.main_grad is not None:  # as in _Linear
            ctx.main_grad.index_add_(0, table.indices()[0], table.values().to(ctx.main_grad.dtype))
            table.values().zero_()
        return table if ctx.tied else table.to_dense(), None, None, None, None, None
