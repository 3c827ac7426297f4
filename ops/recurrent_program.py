"""Recording a recurrence, and its backward pass, for the kernels of csrc/recurrence.h."""

from typing import Any

from torch import Tensor

from megaroll.ops import abi
from megaroll.ops.program import Program, Rows
from megaroll.ops.recurrence import Recurrence, RecurrentShape, ScanInputs, StateMetadata, StateSlots, joined_grads


def record_scan(
    program: Program,
    rows: Rows,
    projected: Tensor,
    recurrence: Recurrence,
    slots: StateSlots,
    layer: int,
    metadata: StateMetadata,
    between: ScanInputs,
    out: Tensor,
) -> None:
    """See `Kernels.scan`. `between` is room for what the convolution hands to the recurrence."""
    shape, weights = recurrence.shape, recurrence.weights
    common = _shape(shape), _slots(program, slots, layer, metadata)
    inputs = _inputs(program, shape, between)
    program.append(
        abi.Convolve,
        rows,
        *common,
        program.floats(projected, shape.width),
        *(shape.width, shape.first_channel, shape.first_step, shape.first_strength),
        program.weight(weights.conv_weight[:, 0].T, shape.channels),
        program.weight(weights.conv_bias, shape.channels),
        *(program.weight(each, shape.heads) for each in (weights.log_rates, weights.step_bias)),
        *(inputs.convolved, inputs.decays, inputs.strengths),
    )
    skips = program.weight(weights.skips, shape.heads)
    program.append(abi.Scan, rows, *common, inputs, skips, program.floats(out, shape.values))


def record_gated_norm(program: Program, rows: Rows, scanned: Tensor, projected: Tensor, recurrence: Recurrence) -> None:
    """In place."""
    shape = recurrence.shape
    weight = program.weight(recurrence.weights.norm_weight, shape.value_size if shape.delta else shape.values)
    norm = abi.Norm(weight, None, True, False, recurrence.epsilon, recurrence.weight_offset)
    gates = (program.floats(projected, shape.width) or 0) + 4 * shape.first_gate
    sizes = shape.width, shape.values // shape.norm_size, shape.norm_size, not shape.delta
    program.append(abi.GatedNorm, rows, norm, program.floats(scanned, shape.values), gates, *sizes)


def scan_grads(
    grad: Tensor,
    inputs: ScanInputs,
    shape: RecurrentShape,
    slots: StateSlots,
    metadata: StateMetadata,
    edges: Tensor,
    state_grads: Tensor,
) -> ScanInputs:
    program = Program()
    of_queries, of_keys = grad.new_zeros(2, len(grad), shape.heads, shape.key_size)
    of_decays, of_strengths = grad.new_zeros(2, len(grad), shape.heads)
    of_values = grad.new_empty(grad.shape)
    tensors = grad.contiguous(), state_grads, of_queries, of_keys, of_values, of_decays, of_strengths
    program.append(
        abi.ScanGradient,
        Rows(len(edges) - 1),
        _shape(shape),
        _slots(program, slots, 0, metadata),
        _inputs(program, shape, inputs),
        program.ints(edges),
        *(program.floats(each, each.shape[-1]) for each in tensors),
    )
    program.run()
    return ScanInputs(joined_grads(shape, of_queries, of_keys, of_values), of_decays, of_strengths)


def _shape(shape: RecurrentShape) -> Any:
    return abi.RecurrentShape(*shape, shape.channels, *shape.firsts)


def _slots(program: Program, slots: StateSlots, layer: int, metadata: StateMetadata) -> Any:
    assert slots.floats is not None
    program.keep(slots.floats)
    first = slots.floats[0, layer].data_ptr()
    return abi.StateSlots(first, slots.stride, program.ints(metadata.reads), program.ints(metadata.writes))


def _inputs(program: Program, shape: RecurrentShape, inputs: ScanInputs) -> Any:
    return abi.ScanInputs(*map(program.floats, inputs, (shape.channels, shape.heads, shape.heads)))
