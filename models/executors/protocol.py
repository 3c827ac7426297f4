"""The operations in which a layer is written."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.recurrent_core import RecurrentCore
from megaroll.ops.interface import Activation

Value = TypeVar("Value")


class Executor(Protocol[Value]):
    """Runs or records a layer's operations. On one kind of device, all executors but the vendor's agree bitwise.

    A `Value` stands for a row of numbers for each token. Blocks only pass values on: one may be a tensor, a buffer
    that is filled later, or a product that is still pending so that the next operation can fuse with it.
    Every operation takes every kind. An argument that is "consumed" may be overwritten, and must not be used again.
    """

    def add(self, branch: Value, residual: Value | None) -> Value:
        """Their sum, or `branch` alone. Consumes both."""

    def add_norm(self, branch: Value, residual: Value | None, norm: Norm) -> tuple[Value, Value]:
        """`add`, and the norm of that sum."""

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def scale(self, x: Value, factor: float) -> Value: ...

    def column_linear(self, x: Value, linear: ColumnLinear, activation: Activation | None = None) -> Value:
        """This rank's outputs of the layer, with its bias and the step's adapters, and then the activation."""

    def row_linear(self, x: Value, linear: RowLinear) -> Value:
        """The layer's outputs, summed over the ranks, with its bias and the step's adapters."""

    def attention(self, qkv: Value, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> Value:
        """Normalize and rotate the heads, store the keys and values, and attend. Consumes `qkv`.

        A row of `qkv` holds, for each query group, its query heads, then its key, then its value.
        """

    def split_gates(self, qkv: Value, core: CoreAttention) -> tuple[Value, Value]:
        """See `CoreAttention.split_gates`."""

    def gate(self, x: Value, gates: Value) -> Value:
        """`x * sigmoid(gates)`."""

    def recur(self, projected: Value, core: RecurrentCore) -> Value:
        """A recurrent block's convolution, recurrence and gated norm, from and into its state."""

    def latent_attention(
        self, queries: Value, keys: Value, core: CoreAttention, norm: Norm | None, up: ColumnLinear
    ) -> Value:
        """Attention over a latent cache. Consumes `keys`, whose row is a latent and then RoPE's channels.

        `norm` is the latent's. `up` would make each head's key and value of it, and is applied to the queries and the
        outputs instead. A head of `queries` has that key's channels, and then RoPE's.
        """

    def experts(self, x: Value, layer: torch.nn.Module) -> Value:
        """The output of an `ExpertLayer`."""

    def call(self, function: Callable[[Tensor], Tensor], x: Value, width: int) -> Value:
        """`function(x)` in plain torch, with `width` numbers a token, for what has no operation here.

        It costs a native program a return to Python. Batch invariance is then up to `function`.
        """
