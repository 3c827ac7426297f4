"""A mixture of experts as operations of a native program (csrc/experts.h)."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaroll.ops import abi
from megaroll.ops.exchange import Link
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
    group_best: int | None = None  # see `judges`

    @property
    def judges(self) -> int:
        """How many of a group's best scores are added up to rank it. Megatron's rule is the default."""
        return self.group_best or self.topk // max(1, self.group_topk)


class SortedRows(NamedTuple):
    """The work of this rank's experts. A sorted row is one token's copy for one expert, in the experts' order."""

    rows: Rows  # of the tokens, or of the sorted rows if there are no `tokens`
    starts: Tensor  # each expert's first row, and the end
    tokens: Tensor | None  # each row's row of the input; None if that is sorted too
    weights: Tensor  # [row, 1]

    def expand(
        self,
        program: Program,
        x: Tensor,
        matrices: Sequence[PackedMatrix],
        biases: Tensor | None,
        activation: Activation,
        out: Tensor,
    ) -> None:
        """Each expert's first product, activated and times the row's weight."""
        assert all(matrix.gated == activation.gated for matrix in matrices)
        width = matrices[0].outputs // (2 if activation.gated else 1)
        program.append(
            abi.ExpertLinear,
            self.rows,
            *self._experts(program, matrices),
            program.floats(x, matrices[0].inputs),
            program.ints(self.tokens),
            program.weight(biases, matrices[0].outputs),
            program.floats(self.weights, 1),
            1,
            activation_struct(activation),
            program.floats(out, width),
        )

    def reduce(self, program: Program, x: Tensor, matrices: Sequence[PackedMatrix], leaves: int, out: Tensor) -> None:
        """Each expert's second product, without its bias."""
        assert matrices[0].takes(leaves)
        program.append(
            abi.ExpertLinear,
            self.rows,
            *self._experts(program, matrices),
            program.floats(x, matrices[0].inputs),
            *(None, None, None),
            leaves,
            activation_struct(Activation()),
            program.floats(out, matrices[0].outputs),
        )

    def _experts(self, program: Program, matrices: Sequence[PackedMatrix]) -> tuple[int, int | None, int]:
        assert len(matrices) == len(self.starts) - 1
        assert len({(matrix.outputs, matrix.inputs) for matrix in matrices}) == 1
        table = (abi.Matrix * len(matrices))(*map(program.matrix, matrices))
        program.keep(table)
        return ctypes.addressof(table), program.ints(self.starts), len(matrices)


class Routing:
    """The buffers of one layer's routing."""

    def __init__(self, settings: RouterSettings, rows: Rows, max_tokens: int) -> None:
        self.settings = settings
        self.rows = rows
        shape = max_tokens, settings.topk
        # Each token's experts in ascending order, their sorted rows, and the token of each sorted row.
        self.experts, self._places, tokens = torch.zeros(3, *shape, dtype=torch.int32, device="cpu")
        self._weights, row_weights = torch.zeros(2, *shape, dtype=torch.float32, device="cpu")
        starts = torch.zeros(settings.num_experts + 1, dtype=torch.int32, device="cpu")
        self.sorted_rows = SortedRows(rows, starts, tokens, row_weights.view(-1, 1))

    def route(self, program: Program, logits: Tensor) -> None:
        """Choose each token's experts, and group the rows by expert."""
        settings = self.settings
        sizes = settings.num_experts, settings.topk
        if settings.group_topk:
            group_size = settings.num_experts // settings.num_groups
            assert settings.group_topk <= settings.num_groups and 0 < settings.judges <= group_size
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
            settings.judges,
        )
        indexes = map(program.ints, (self.sorted_rows.starts, self.sorted_rows.tokens, self._places))
        row_weights = program.floats(self.sorted_rows.weights, 1)
        program.append(abi.GroupByExpert, self.rows, *choices, *sizes, *indexes, row_weights)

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


class Dispatch:
    """Under expert parallelism: takes one layer's sorted rows to their experts' ranks, and the outputs back."""

    def __init__(self, link: Link, routing: Routing) -> None:
        num_experts = routing.settings.num_experts
        self._link = link
        self._routing = routing
        self._counts = (Rows * 4)()
        self._sent, self._most_sent, received, self._most_received = (
            Rows.from_buffer(self._counts, index * ctypes.sizeof(Rows)) for index in range(4)
        )
        self._inputs, self._outputs = ((abi.RowCopy * num_experts)() for _ in range(2))
        starts = torch.zeros(num_experts // link.size + 1, dtype=torch.int32, device="cpu")
        weights = torch.zeros(link.size * routing.experts.numel(), 1, dtype=torch.float32, device="cpu")
        self.received = SortedRows(received, starts, None, weights)

    def send(self, program: Program, x: Tensor, out: Tensor) -> None:
        """From our tokens' `x` to the rows of `received`. No rank may have more tokens than our `Routing` holds."""
        ours = self._routing.sorted_rows
        program.keep(self)
        self._link.append(
            program,
            abi.PlanDispatch,
            Rows(1),
            ctypes.addressof(ours.rows),
            program.ints(ours.starts),
            self._routing.settings.num_experts,
            program.ints(self.received.starts),
            *map(ctypes.addressof, (self._counts, self._inputs, self._outputs)),
        )
        self._copy(program, self._most_sent, self._sent, x, ours.tokens, self._inputs, out)
        self._copy(program, self._most_sent, self._sent, ours.weights, None, self._inputs, self.received.weights)

    def send_back(self, program: Program, outputs: Tensor, biases: Tensor | None, out: Tensor) -> None:
        """From the `outputs` of the received rows to our own sorted rows. Only an expert's rank has its bias to add."""
        received = self.received
        width = out.shape[-1]
        if biases is not None:
            terms = program.weight(biases, width), program.floats(received.weights, 1)
            starts = program.ints(received.starts)
            program.append(abi.AddExpertBiases, received.rows, starts, *terms, width, program.floats(outputs, width))
        self._copy(program, self._most_received, received.rows, outputs, None, self._outputs, out)

    def _copy(
        self, program: Program, most: Rows, own: Rows, x: Tensor, select: Tensor | None, copies: Any, out: Tensor
    ) -> None:
        width = x.shape[-1]
        source = ctypes.addressof(own), program.floats(x, width), program.ints(select)
        plan = ctypes.addressof(copies), len(copies)
        self._link.append(program, abi.AllToAll, most, *source, *plan, width, program.floats(out, width))
