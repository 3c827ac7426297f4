"""Megatron's linear and embedding layers, on our kernels."""

from typing import Any

import torch
from torch import Tensor

from megaroll.models import collectives
from megaroll.models.compat import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import Matrix


class HasMatrix(torch.nn.Module):
    """A module whose `weight` the kernels read from `matrix`.

    When `weight` is on the meta device, `matrix` is the only copy, and `state_dict` unpacks it.
    """

    # Megatron's classes carry no types.
    weight: Any
    bias: Any
    config: Any
    tp_group: Any
    matrix: Matrix
    gated = False

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight is not None and self.weight.is_meta and hasattr(self, "matrix"):
            destination[prefix + "weight"] = self.matrix.unpack()


class ColumnLinear(HasMatrix, ColumnParallelLinear):
    def __init__(self, *args: Any, stride: int = 1, **kwargs: Any) -> None:
        ColumnParallelLinear.__init__(self, *args, stride=stride, **kwargs)
        self.gated = stride == 2

    def forward(self, x: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return kernels_for(x.device).linear(x, self.matrix, added), returned


class RowLinear(HasMatrix, RowParallelLinear):
    """An expert's gives its partial sum alone: the layer reduces all experts at once, and adds their biases."""

    input_size: int

    @property
    def leaves(self) -> int:
        return collectives.local_leaves(self.input_size, self.tp_group)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        partial = kernels_for(x.device).linear(x, self.matrix, leaves=self.leaves)
        if self.is_expert:
            return partial, None
        return collectives.add_across(partial, self.tp_group), self.bias


class Embedding(HasMatrix, VocabParallelEmbedding):
    vocab_start_index: int

    def forward(self, ids: Tensor) -> Tensor:
        rows = kernels_for(ids.device).embed(self.matrix, ids, self.vocab_start_index)
        return collectives.add_across(rows, self.tp_group)
