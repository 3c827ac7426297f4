"""The kernels under autograd: the engine's forward, and the backward of `ops.training` or of plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.ops import reference
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import Activation, Matrix, Norm
from megaroll.ops.training import training_kernels_for

_SWIGLU = Activation("silu", gated=True)


def tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def main_grad_of(weight: Tensor, fused: bool) -> Tensor | None:
    """The buffer of Megatron's wrapper, if the weight's gradient has to go straight into it.

    Through `grad`, it would be rounded to the weight's precision. And once a `fused` backward of Megatron's has
    reached a weight, the wrapper drops `grad` for that step.
    """
    main_grad = getattr(weight, "main_grad", None)
    return main_grad if main_grad is not None and (fused or main_grad.dtype != weight.dtype) else None


def with_main_grad(weight: Tensor, fused: bool) -> Tensor:
    """`weight`, for torch's own operations: its gradient goes where `main_grad_of` says."""
    if (main_grad := main_grad_of(weight, fused)) is None:
        return weight

    def divert(grad: Tensor) -> Tensor:
        if not _accumulating():
            return grad
        main_grad.add_(grad)
        return torch.zeros_like(grad)

    view = weight.view_as(weight)
    view.register_hook(divert)
    return view


def linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, product: Callable[[Tensor], Tensor], main_grad: Tensor | None = None
) -> Tensor:
    """`product(x)`, which the caller knows to be `x @ weight.T + bias`. A `main_grad` takes the weight's gradient."""
    return _Linear.apply(weight, bias, x, product, main_grad) if tracked(weight, bias, x) else product(x)


def grouped_linear(
    weights: Sequence[Tensor],
    x: Tensor,
    counts: Tensor,
    product: Callable[[Tensor], Tensor],
    main_grads: Sequence[Tensor | None],
) -> Tensor:
    """Like `linear`, for rows that are sorted by expert: `counts[e]` of them take `weights[e]`."""
    return _GroupedLinear.apply(x, counts, product, main_grads, *weights) if tracked(x, *weights) else product(x)


def embed(weight: Tensor, table: Matrix, ids: Tensor, first_id: int, tied: bool, main_grad: Tensor | None) -> Tensor:
    """A `tied` table gets a dense gradient from the output layer, to which ours need only add its few rows."""
    return _Embed.apply(weight, table, ids, first_id, tied, main_grad)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if tracked(x, norm.weight, norm.bias):
        return _Normalize.apply(x, norm.weight, norm.bias, norm._replace(weight=None, bias=None))
    return kernels_for(x.device).normalize(x, norm)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return _Activate.apply(x, activation) if tracked(x) else kernels_for(x.device).activate(x, activation)


def spread(x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """`x.repeat_interleave(copies, 0)[order]`, for a permutation and its `inverse`. Its backward has a fixed order."""
    return _Spread.apply(x, order, inverse, copies) if tracked(x) else x.index_select(0, order // copies)


def _accumulating() -> bool:
    """Whether this backward pass fills `grad`. `torch.autograd.grad` must get its results, and leave `main_grad`."""
    return torch.autograd._is_checkpoint_valid()


def _no_grad_left(shape: torch.Size, like: Tensor) -> Tensor:
    """Zeros that take no memory. Not None: Megatron's hook wants a gradient, and may or may not add it.

    Megatron 0.21's fused embedding gives this kind too, and torch cannot add a sparse tensor to it.
    """
    return torch._efficientzerotensor(shape, dtype=like.dtype, device=like.device)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.norm = norm
        return kernels_for(x.device).normalize(x, norm._replace(weight=weight, bias=bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        of_x, of_weight = training_kernels_for(x.device).norm_grads(grad, x, ctx.norm._replace(weight=weight))
        return of_x, of_weight, grad.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return kernels_for(x.device).activate(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        if ctx.activation == _SWIGLU:
            return training_kernels_for(x.device).swiglu_grad(grad, x), None
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            out = reference.activate(x, ctx.activation)
        return *torch.autograd.grad(out, x, grad), None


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
        kernels = training_kernels_for(x.device)
        needs = ctx.needs_input_grad
        rows = grad.flatten(0, -2).to(x.dtype)
        of_weight = None
        if needs[0]:
            of_weight = kernels.weight_grad(rows, x.flatten(0, -2), ctx.main_grad if _accumulating() else None)
            of_weight = _no_grad_left(weight.shape, weight) if of_weight is None else of_weight
        of_bias = rows.sum(0) if needs[1] else None
        of_x = kernels.input_grad(rows, weight).view(x.shape) if needs[2] else None
        return of_weight, of_bias, of_x, None, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, counts: Tensor, product: Callable[[Tensor], Tensor], main_grads: Any, *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, counts, *weights)
        ctx.main_grads = main_grads
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, counts, *weights = ctx.saved_tensors
        kernels = training_kernels_for(x.device)
        grad = grad.to(x.dtype)
        of_x = kernels.grouped_input_grad(grad, weights, counts) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[4:]):
            return of_x, None, None, None, *[None] * len(weights)
        totals: Any = ctx.main_grads if _accumulating() else [None] * len(weights)
        nothing = _no_grad_left(weights[0].shape, weights[0])
        if all(total is not None and total.dtype == torch.float32 and total.is_contiguous() for total in totals):
            kernels.grouped_weight_grads(grad, x, counts, totals)
            return of_x, None, None, None, *[nothing] * len(weights)
        stacked = kernels.grouped_weight_grads(grad, x, counts, None)
        assert stacked is not None
        of_weights = list(stacked.unbind())
        for expert, total in enumerate(totals):
            if total is not None:
                total.add_(of_weights[expert])
                of_weights[expert] = nothing
        return of_x, None, None, None, *of_weights


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return x.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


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
        if ctx.main_grad is not None and _accumulating():
            ctx.main_grad.index_add_(0, table.indices()[0], table.values().to(ctx.main_grad.dtype))
            table = _no_grad_left(ctx.shape, grad)
        elif not ctx.tied:
            table = table.to_dense()
        return table, None, None, None, None, None
