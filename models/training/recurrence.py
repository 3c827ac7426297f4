"""A recurrence over whole sequences, as training needs it: the engine's kernels forward, and their backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.models.training import autograd
from megaroll.ops.backends import kernels_for
from megaroll.ops.recurrence import (
    NO_STATE,
    ZERO_STATE,
    Recurrence,
    RecurrentShape,
    RecurrentWeights,
    ScanInputs,
    StateMetadata,
    StateSlots,
    gated_norm,
    scan_inputs,
)
from megaroll.ops.training import training_kernels_for


class _Level(NamedTuple):
    """Chunks that can run together, once those of the level before have."""

    rows: Tensor | None  # None is all of them, in order
    metadata: StateMetadata
    edges: Tensor  # int32, on the host: where each chunk starts, and the end
    slots: list[tuple[int, int]]  # that each chunk reads and writes

    def of(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.rows is None else x.index_select(0, self.rows)


class ChunkTree:
    """Sequences that share prefixes, cut where they branch. Each row runs once, and a state is kept at each branch."""

    def __init__(self, sequences: Sequence[np.ndarray], shared: Sequence[int], device: torch.device) -> None:
        """The first `shared[s]` rows of sequence s are a prefix of an earlier one."""
        self._device = device
        self._num_rows = sum(map(len, sequences)) - sum(shared)
        self._parents = np.full(self._num_rows + 1, self._num_rows)
        self._earlier: dict[int, Tensor] = {}
        branches = sorted({int(rows[count - 1]) for rows, count in zip(sequences, shared, strict=True) if count})
        slots = {row: slot for slot, row in enumerate(branches)}
        self.num_slots = len(slots)
        depths = {ZERO_STATE: 0}  # of the chunks that start from a slot
        levels: dict[int, list[tuple[np.ndarray, int, int]]] = {}
        for rows, count in zip(sequences, shared, strict=True):
            self._parents[rows[1:]] = rows[:-1]
            read = slots[int(rows[count - 1])] if count else ZERO_STATE
            for chunk in np.split(rows[count:], np.flatnonzero(np.isin(rows[count:-1], branches)) + 1):
                write = slots.get(int(chunk[-1]), NO_STATE)
                levels.setdefault(depths[read], []).append((chunk, read, write))
                depths[write] = depths[read] + 1
                read = write
        self.levels = [self._level(levels[depth]) for depth in sorted(levels)]

    def recur(self, projected: Tensor, recurrence: Recurrence) -> Tensor:
        if autograd.tracked(projected, *recurrence.weights):
            return _Recur.apply(projected, self, recurrence, *recurrence.weights)
        return kernels_for(projected.device).gated_norm(self.scan(projected, recurrence)[0], projected, recurrence)

    def scan(self, projected: Tensor, recurrence: Recurrence) -> tuple[Tensor, StateSlots]:
        kernels = kernels_for(projected.device)
        slots = kernels.state_slots(1, recurrence.shape, self.num_slots)
        parts = [kernels.scan(level.of(projected), recurrence, slots, 0, level.metadata) for level in self.levels]
        return self._joined(parts), slots

    def scan_grads(self, grad: Tensor, inputs: ScanInputs, shape: RecurrentShape, slots: StateSlots) -> ScanInputs:
        kernels = training_kernels_for(grad.device)
        of_slots = grad.new_zeros(self.num_slots, shape.matrix_floats)
        parts = []
        for level in reversed(self.levels):
            of_states = grad.new_zeros(len(level.slots), shape.matrix_floats)
            for of_state, (_, write) in zip(of_states, level.slots, strict=True):
                if write >= 0:
                    of_state.copy_(of_slots[write])
            own = level.of(grad), ScanInputs(*map(level.of, inputs))
            parts.append(kernels.scan_grads(*own, shape, slots, level.metadata, level.edges, of_states))
            for of_state, (read, _) in zip(of_states, level.slots, strict=True):
                if read >= 0:
                    of_slots[read] += of_state
        return ScanInputs(*map(self._joined, zip(*reversed(parts), strict=True)))

    def earlier(self, count: int) -> Tensor:
        """See `scan_inputs`."""
        if count not in self._earlier:
            rows = np.tile(np.arange(self._num_rows), (count + 1, 1))
            for index in reversed(range(count)):
                rows[index] = self._parents[rows[index + 1]]
            self._earlier[count] = torch.tensor(rows[:-1], device=self._device)
        return self._earlier[count]

    def _level(self, chunks: list[tuple[np.ndarray, int, int]]) -> _Level:
        runs, first_reads, last_writes = zip(*chunks, strict=True)
        rows = np.concatenate(runs)
        edges = np.cumsum([0, *map(len, runs)])
        reads, writes = np.full((2, len(rows)), NO_STATE)
        reads[edges[:-1]] = first_reads
        writes[edges[1:] - 1] = last_writes
        fields = (torch.tensor(x, dtype=torch.int32, device=self._device) for x in (reads, writes, edges[:-1]))
        is_all = np.array_equal(rows, np.arange(self._num_rows))
        return _Level(
            None if is_all else torch.tensor(rows, device=self._device),
            StateMetadata(*fields),
            torch.tensor(edges, dtype=torch.int32, device="cpu"),
            list(zip(first_reads, last_writes, strict=True)),
        )

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """From the rows of each level to those of the batch."""
        if self.levels[0].rows is None:
            return parts[0]
        whole = parts[0].new_empty(self._num_rows, parts[0].shape[1])
        for level, part in zip(self.levels, parts, strict=True):
            whole[level.rows] = part
        return whole


class _Recur(torch.autograd.Function):
    """What comes before and after the scan treats each token alone, or nearly. Its gradient is torch's."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, tree: ChunkTree, recurrence: Recurrence, *weights: Any) -> Tensor:
        scanned, slots = tree.scan(projected, recurrence)
        ctx.save_for_backward(projected, scanned, *weights)
        ctx.settings = tree, recurrence, slots
        return kernels_for(projected.device).gated_norm(scanned, projected, recurrence)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tree, recurrence, slots = ctx.settings
        shape = recurrence.shape
        leaves = [None if each is None else each.detach().requires_grad_() for each in ctx.saved_tensors]
        projected, scanned, *rest = leaves
        assert projected is not None and scanned is not None
        weights = RecurrentWeights._make(rest)
        recurrence = recurrence._replace(weights=weights)
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            of_scanned, of_gates, of_norm = torch.autograd.grad(
                gated_norm(scanned, projected, recurrence), [scanned, projected, weights.norm_weight], grad.float()
            )
            inputs = scan_inputs(projected, tree.earlier(shape.taps - 1), recurrence)
            outputs = list(inputs)
            if weights.skips is not None:
                values = inputs.convolved.narrow(1, shape.firsts[2], shape.values).unflatten(1, (shape.heads, -1))
                outputs.append((values * weights.skips.float()[:, None]).flatten(1))
        grads = [*tree.scan_grads(of_scanned, inputs, shape, slots), of_scanned]
        present = [each for each in weights[:-1] if each is not None]
        of_projected, *others = torch.autograd.grad(outputs, [projected, *present], grads[: len(outputs)])
        of_weights = [None if each is None else others.pop(0) for each in weights[:-1]]
        return of_projected + of_gates, None, None, *of_weights, of_norm
