"""The signatures of the training kernels. Each gives the same bits every time it is run."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from megaroll.ops.interface import CosSin, Norm, Softmax
from megaroll.ops.recurrence import RecurrentShape, ScanInputs, StateMetadata


class AttentionGrads(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    sinks: Tensor | None


class TrainingKernels(Protocol):
    """`grad` is the gradient of an operation's result. With `counts`, rows are sorted by expert: e has `counts[e]`."""

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        """`grad @ weight`."""

    def weight_grad(self, grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor | None:
        """`grad.T @ x`. With a `total`, it is added to that without being rounded to the precision of `x`."""

    def grouped_linear(self, x: Tensor, matrices: Sequence[Any], counts: Tensor, leaves: int, wide: bool) -> Tensor:
        """`Kernels.linear` with each row's own matrix, and with its bits."""

    def grouped_input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Tensor) -> Tensor: ...

    def grouped_weight_grads(
        self, grad: Tensor, x: Tensor, counts: Tensor, totals: Sequence[Tensor] | None
    ) -> Tensor | None:
        """`weight_grad` for each expert: [experts, outputs, inputs]. `totals` are contiguous and float32."""

    def norm_grads(self, grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
        """Of `x` and of the norm's weight."""

    def swiglu_grad(self, grad: Tensor, x: Tensor) -> Tensor: ...

    def attention_plan(self, sequences: Sequence[np.ndarray], shared: Sequence[int], device: torch.device) -> Any:
        """`sequences` list their tokens. The first `shared[s]` of sequence s are a prefix of an earlier one."""

    def attention_grads(
        self,
        grad: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: CosSin | None,
        softmax: Softmax,
        plan: Any,
    ) -> AttentionGrads:
        """Of `Kernels.attend` on whole sequences. A shared token is there once. Memory is linear in the length."""

    def scan_grads(
        self,
        grad: Tensor,
        inputs: ScanInputs,
        shape: RecurrentShape,
        slots: Any,
        metadata: StateMetadata,
        edges: Tensor,
        state_grads: Tensor,
    ) -> ScanInputs:
        """Of the recurrence in `Kernels.scan`, without its skips. It keeps about 2 * sqrt(length) states at a time.

        `edges`, on the host, are the chunks' first tokens and the end. `state_grads` [chunks, matrix floats] holds the
        gradient of each chunk's last state, and afterwards that of the state before it.
        """

    def softmax_statistics(self, logits: Tensor, vocab_size: int, scale: float) -> Tensor:
        """[rows, (peak logit, log of the mass relative to it, entropy)], for `softmax(scale * logits[:vocab_size])`.

        A row's bits depend on those logits alone.
        """

    def softmax_grad(self, logits: Tensor, terms: Tensor, vocab_size: int, scale: float) -> Tensor:
        """`p * (a + b * log(p))`, and 0 from `vocab_size` on. `terms` are [rows, (peak, log of the mass, a, b)].

        The logits may be a shard of those that gave the statistics.
        """
