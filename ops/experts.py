"""A mixture of experts as operations of a native program (csrc/experts.h)."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megaroll.ops import abi
from megaroll.ops.interface import Activation
from megaroll.ops.program import Program, Rows, activation_struct
from megaroll.ops.storage import PackedMatrix


class RouterSettings(NamedTuple):
    num_experts: int
    topk: int
    scoring: str  # one of abi.SCORINGS
    expert_bias: Tensor | None = None  # it joins the choice of experts, but not their weights
    num_groups: int = 0
    group_topk: int = 0  # 0 chooses among all groups
    scaling_factor: float = 1.0


class Routing:
    """The buffers of one layer's routing. A "sorted row" is one token's copy for one expert, in the experts' order."""

    def __init__(self, settings: RouterSettings, rows: Rows, max_tokens: int) -> None:
        self.settings = settings
        self.rows = rows
        shape = max_tokens, settings.topk
        # Each token's experts in ascending order, their sorted rows, and the token of each sorted row.
        self.experts, self._places, self._tokens = torch.zeros(3, *shape, dtype=torch.int32, device="cpu")
        self._weights, self._row_weights = torch.zeros(2, *shape, dtype=torch.float32, device="cpu")
        self._starts = torch.zeros(settings.num_experts + 1, dtype=torch.int32, device="cpu")

    def route(self, program: Program, logits: Tensor) -> None:
        """Choose each token's experts, and group the rows by expert."""
        settings = self.settings
        sizes = settings.num_experts, settings.topk
        if settings.group_topk:
            group_size = settings.num_experts // settings.num_groups
            assert settings.group_topk <= settings.num_groups and 0 < settings.topk // settings.group_topk <= group_size
        assert 0 < settings.topk <= settings.num_experts
        choices = program.ints(self.experts), program.floats(self._weights, settings.topk)
        program.append(
            abi.Route,
            self.rows,
            program.floats(logits, settings.num_experts),
            program.weight(settings.expert_bias, settings.num_experts),
            *sizes,
            abi.SCORINGS.index(settings.scoring),
            settings.num_groups,
            settings.group_topk,
            settings.scaling_factor,
            *choices,
        )
        indexes = map(program.ints, (self._starts, self._tokens, self._places))
        row_weights = program.floats(self._row_weights, settings.topk)
        program.append(abi.GroupByExpert, self.rows, *choices, *sizes, *indexes, row_weights)

    def expand(
        self,
        program: Program,
        x: Tensor,
        matrices: Sequence[PackedMatrix],
        biases: Tensor | None,
        activation: Activation,
        out: Tensor,
    ) -> None:
        """From the tokens' `x` to sorted rows: each expert's first product, activated and times the token's weight."""
        assert all(matrix.gated == activation.gated for matrix in matrices)
        width = matrices[0].outputs // (2 if activation.gated else 1)
        program.append(
            abi.ExpertLinear,
            self.rows,
            *self._experts(program, matrices),
            program.floats(x, matrices[0].inputs),
            program.ints(self._tokens),
            program.weight(biases, matrices[0].outputs),
            program.floats(self._row_weights, self.settings.topk),
            1,
            activation_struct(activation),
            program.floats(out, self.settings.topk * width),
        )

    def reduce(self, program: Program, x: Tensor, matrices: Sequence[PackedMatrix], leaves: int, out: Tensor) -> None:
        """Each expert's second product, on sorted rows and without its bias."""
        topk = self.settings.topk
        assert matrices[0].takes(leaves)
        program.append(
            abi.ExpertLinear,
            self.rows,
            *self._experts(program, matrices),
            program.floats(x, topk * matrices[0].inputs),
            *(None, None, None),
            leaves,
            activation_struct(Activation()),
            program.floats(out, topk * matrices[0].outputs),
        )

    def combine(
        self,
        program: Program,
        outputs: Tensor,
        biases: Tensor | None,
        shared: Tensor | None,
        x: Tensor,
        gate_weight: Tensor | None,
        out: Tensor,
    ) -> None:
        """Add a token's sorted `outputs`, with their weighted biases, and then `shared * sigmoid(x . gate_weight)`."""
        topk = self.settings.topk
        width = out.shape[-1]
        program.append(
            abi.CombineExperts,
            self.rows,
            program.floats(outputs, topk * width),
            program.ints(self._places),
            program.ints(self.experts),
            program.floats(self._weights, topk),
            program.weight(biases, width),
            program.floats(shared, width),
            program.floats(x, width),
            program.weight(gate_weight, width),
            topk,
            width,
            program.floats(out, width),
        )

    def _experts(self, program: Program, matrices: Sequence[PackedMatrix]) -> tuple[int, int | None, int]:
        assert len(matrices) == self.settings.num_experts
        assert len({(matrix.outputs, matrix.inputs) for matrix in matrices}) == 1
        table = (abi.Matrix * len(matrices))(*map(program.matrix, matrices))
        program.keep(table)
        return ctypes.addressof(table), program.ints(self._starts), len(matrices)
