"""Megatron's linear and embedding layers, on our kernels."""

from typing import Any

import torch
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.models.compat import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megaroll.models.lora import active
from megaroll.models.parallel import collectives, mappings
from megaroll.models.training import autograd, live_matrices
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import UNROUNDED, HeadRows, Operands


class HasMatrix(torch.nn.Module):
    """A module whose `weight` the kernels read from `matrix`.

    When `weight` is on the meta device, `matrix` is the only copy, and `state_dict` unpacks it.
    A module in training has no `matrix`: each call reads `weight` as it is then, and is differentiable.
    """

    # Megatron's classes carry no types.
    weight: Any
    bias: Any
    config: Any
    tp_group: Any
    sequence_parallel: bool
    matrix: Any = None
    matrix_dtype: torch.dtype
    gated = False
    operand_precision: str | None = None  # see `Operands`
    gradient_accumulation_fusion = False

    @property
    def operands(self) -> Operands:
        return Operands(self.operand_precision)

    def multiply(
        self, x: Tensor, bias: Tensor | None = None, leaves: int = 1, wide: bool = False, tied: Tensor | None = None
    ) -> Tensor:
        """`Kernels.linear`. `tied` is the weight of a module that has none of its own."""
        kernels = kernels_for(x.device)
        if self.matrix is not None:
            return kernels.linear(x, self.matrix, bias, leaves, wide)
        weight = self.weight if tied is None else tied
        matrix = self.live_matrix(weight)
        main_grad = autograd.main_grad_of(weight, self.gradient_accumulation_fusion)
        return autograd.linear(weight, bias, x, lambda x: kernels.linear(x, matrix, bias, leaves, wide), main_grad)

    def live_matrix(self, weight: Tensor) -> Any:
        """In training: the kernels' form of `weight`, as it is now."""
        return live_matrices.matrix_of(weight, self.gated, operands=self.operands)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight is not None and self.weight.is_meta and self.matrix is not None:
            if self.operand_precision not in (None, str(self.matrix_dtype).removeprefix("torch.")):
                raise UnsupportedError(
                    f"This engine holds its weights only as rounded to {self.operand_precision}; "
                    "load it without compute_dtype and quantization to read them."
                )
            destination[prefix + "weight"] = self.matrix.unpack()


class ColumnLinear(HasMatrix, ColumnParallelLinear):
    tp_parts: tuple[int, ...] | None = None  # see `Block.stored_parts`
    wide = False  # whether the result stays float32 beside narrower activations
    is_whole = False  # whether every TP rank has all of it, and so computes all of its gradient
    head_parts: tuple[HeadRows, ...] = ()  # those that `Kernels.head_linear` multiplies by

    def __init__(self, *args: Any, stride: int = 1, **kwargs: Any) -> None:
        ColumnParallelLinear.__init__(self, *args, stride=stride, **kwargs)
        self.gated = stride == 2

    @property
    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        """The bias that is added with the product, and the one that Megatron leaves to be added after the adapters."""
        return (None, self.bias) if self.skip_bias_add else (self.bias, None)

    def forward(self, x: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor | None]:
        if not self.is_expert:  # the layer does this once for all its experts
            x = mappings.copy_to_region(
                mappings.gather_from_region(x, self.tp_group, 0) if self.sequence_parallel else x, self.tp_group
            )
        added, returned = self.biases
        return active.adapt(self, x, self.multiply(x, added, wide=self.wide, tied=weight)), returned


class RowLinear(HasMatrix, RowParallelLinear):
    """An expert's gives its partial sum alone: the layer reduces all experts at once, and adds their biases."""

    input_size: int

    @property
    def leaves(self) -> int:
        return collectives.local_leaves(self.input_size, self.tp_group)

    @property
    def operands(self) -> Operands:
        return UNROUNDED if self.operand_precision is None else Operands(self.operand_precision, self.leaves)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        partial = self.multiply(x, leaves=self.leaves, wide=True)
        if self.is_expert:
            return partial, None
        total = active.adapt(self, x, mappings.reduce_from_region(partial, self.tp_group)).to(x.dtype)
        return mappings.scatter_to_region(total, self.tp_group, 0) if self.sequence_parallel else total, self.bias


class WholeLinear(HasMatrix):
    """Every rank has all of it, like Transformer Engine's linear layer in its `duplicated` mode. It has no bias."""

    def __init__(self, inputs: int, outputs: int, config: Any, init_method: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        if config.perform_initialization:
            init_method(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x)


class Embedding(HasMatrix, VocabParallelEmbedding):
    vocab_start_index: int
    tied = False  # to an output layer on this rank

    def forward(self, ids: Tensor) -> Tensor:
        if self.matrix is not None:
            rows = kernels_for(ids.device).embed(self.matrix, ids, self.vocab_start_index)
        else:
            table = live_matrices.matrix_of(self.weight, False, operands=self.operands)
            main_grad = autograd.main_grad_of(self.weight, self.gradient_accumulation_fusion)
            rows = autograd.embed(self.weight, table, ids, self.vocab_start_index, self.tied, main_grad)
        rows = mappings.reduce_from_region(rows, self.tp_group)
        if (edit := active.in_use().embedding) is not None:
            edit(ids, rows)
        return rows
