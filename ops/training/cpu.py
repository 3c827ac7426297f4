"""`interface.TrainingKernels` on a CPU (csrc/gradients.h)."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base.rounding import cdiv
from megaroll.ops import abi, recurrent_program
from megaroll.ops.interface import Activation, CosSin, Norm, Softmax
from megaroll.ops.program import Program, Rows, activation_struct
from megaroll.ops.storage import PackedMatrix
from megaroll.ops.training.interface import AttentionGrads

scan_grads = recurrent_program.scan_grads

_PRODUCT = np.dtype([(name, np.int64) for name, _ in abi.MatrixProduct._fields_])
_MAX_ATTENTION_PARTS = 16  # each has its own copy of the keys' and values' gradients
_NORM_PART_ROWS = 64


class AttentionPlan(NamedTuple):
    tokens: Tensor
    starts: Tensor
    shared: Tensor


def input_grad(grad: Tensor, weight: Tensor) -> Tensor:
    return _times_weights(grad, [weight], np.array([len(grad)]))


def weight_grad(grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor | None:
    if total is not None and total.dtype == torch.float32 and total.is_contiguous():
        _times_inputs(grad, x, np.array([len(x)]), [total], accumulate=True)
        return None
    out = x.new_empty(grad.shape[1], x.shape[1])
    _times_inputs(grad, x, np.array([len(x)]), [out], accumulate=False)
    if total is None:
        return out
    total.add_(out)
    return None


def grouped_linear(x: Tensor, matrices: Sequence[PackedMatrix], counts: Tensor, leaves: int, wide: bool) -> Tensor:
    first = matrices[0]
    program = Program(first.instruction_set)
    table = (abi.Matrix * len(matrices))(*map(program.matrix, matrices))
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    assert len(counts) == len(matrices) and starts[-1] == len(x)
    out = x.new_empty(len(x), first.outputs)
    experts = ctypes.addressof(table), program.ints(starts), len(matrices)
    inputs = program.floats(x.contiguous(), first.inputs), None, None, None
    rest = leaves, activation_struct(Activation()), program.floats(out, first.outputs)
    _run(program, abi.ExpertLinear, len(x), *experts, *inputs, *rest)
    return out


def grouped_input_grad(grad: Tensor, weights: Sequence[Tensor], counts: Tensor) -> Tensor:
    return _times_weights(grad, weights, counts.numpy())


def grouped_weight_grads(grad: Tensor, x: Tensor, counts: Tensor, totals: Sequence[Tensor] | None) -> Tensor | None:
    if totals is not None:
        _times_inputs(grad, x, counts.numpy(), totals, accumulate=True)
        return None
    out = x.new_empty(len(counts), grad.shape[1], x.shape[1])
    _times_inputs(grad, x, counts.numpy(), out.unbind(), accumulate=False)
    return out


def norm_grads(grad: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
    program = Program()
    width = x.shape[-1]
    rows = x.numel() // width
    parts = cdiv(rows, _NORM_PART_ROWS)
    out = x.new_empty(x.shape)
    of_weight = None if norm.weight is None else x.new_zeros(parts, width)
    settings = abi.Norm(program.weight(norm.weight, width), None, True, norm.centered, norm.epsilon, norm.weight_offset)
    inputs = (program.floats(each.contiguous(), width) for each in (x, grad))
    outputs = (program.floats(each, width) for each in (out, of_weight))
    _run(program, abi.NormGradient, rows, settings, *inputs, width, parts, *outputs)
    return out, None if of_weight is None else of_weight.sum(0)


def swiglu_grad(grad: Tensor, x: Tensor) -> Tensor:
    program = Program()
    width = grad.shape[-1]
    out = x.new_empty(x.shape)
    inputs = program.floats(x.contiguous(), 2 * width), program.floats(grad.contiguous(), width)
    _run(program, abi.SwigluGradient, grad.numel() // width, *inputs, width, program.floats(out, 2 * width))
    return out


def attention_plan(sequences: Sequence[np.ndarray], shared: Sequence[int], device: torch.device) -> AttentionPlan:
    fields = np.concatenate(sequences), np.cumsum([0, *map(len, sequences)]), shared
    return AttentionPlan(*(torch.tensor(field, dtype=torch.int32, device=device) for field in fields))


def attention_grads(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    softmax: Softmax,
    plan: AttentionPlan,
) -> AttentionGrads:
    program = Program()
    tokens, heads, size = queries.shape
    groups = keys.shape[1]
    threads = torch.get_num_threads()
    parts = min(_MAX_ATTENTION_PARTS, threads // math.gcd(threads, groups))
    pairs = 0 if cos_sin is None else cos_sin.rows.shape[-1]
    of_queries = queries.new_empty(queries.shape)
    of_sinks = None if softmax.sinks is None else queries.new_empty(tokens, heads)
    of_keys, of_values = queries.new_zeros(2, tokens, groups, parts, size)
    _run(
        program,
        abi.AttentionGradient,
        len(plan.shared),
        *map(program.ints, plan),
        *(program.floats(each.contiguous(), size) for each in (queries, keys, values, grad)),
        None if cos_sin is None else program.floats(cos_sin.rows, pairs),
        program.weight(softmax.sinks, heads),
        *(groups, heads // groups, size, pairs, cos_sin is not None and cos_sin.interleaved),
        *(softmax.length is None, softmax.window or 0, parts, softmax.scale),
        *(program.floats(of_queries, size), program.floats(of_sinks, heads)),
        *(program.floats(of_keys, size), program.floats(of_values, size)),
        softmax.softcap,
    )
    return AttentionGrads(of_queries, of_keys.sum(2), of_values.sum(2), None if of_sinks is None else of_sinks.sum(0))


def softmax_statistics(logits: Tensor, vocab_size: int, scale: float) -> Tensor:
    program = Program()
    rows, width = logits.shape
    assert 0 < vocab_size <= width
    out = logits.new_empty(rows, 3)
    source = program.floats(logits.contiguous(), width)
    _run(program, abi.SoftmaxStatistics, rows, source, width, vocab_size, scale, program.floats(out, 3))
    return out


def softmax_grad(logits: Tensor, terms: Tensor, vocab_size: int, scale: float) -> Tensor:
    program = Program()
    rows, width = logits.shape
    assert 0 <= vocab_size <= width and len(terms) == rows
    out = logits.new_empty(rows, width)
    inputs = program.floats(logits.contiguous(), width), program.floats(terms.contiguous(), 4)
    _run(program, abi.SoftmaxGradient, rows, *inputs, width, vocab_size, scale, program.floats(out, width))
    return out


def _times_weights(grad: Tensor, weights: Sequence[Tensor], counts: np.ndarray) -> Tensor:
    grad = grad.contiguous()
    weights = [weight.float().contiguous() for weight in weights]
    outputs, inputs = weights[0].shape
    assert grad.shape == (counts.sum(), outputs)
    out = grad.new_empty(len(grad), inputs)
    operands = {"a": _firsts(grad, counts), "b": _addresses(weights, outputs, inputs), "c": _firsts(out, counts)}
    _multiply(len(counts), inputs, **operands, rows=counts, depth=outputs, a_row=outputs, a_step=1)
    return out


def _times_inputs(grad: Tensor, x: Tensor, counts: np.ndarray, outs: Sequence[Tensor], accumulate: bool) -> None:
    grad = grad.contiguous()
    x = x.contiguous()
    assert len(grad) == len(x) == counts.sum()
    outputs, inputs = grad.shape[1], x.shape[1]
    operands = {"a": _firsts(grad, counts), "b": _firsts(x, counts), "c": _addresses(outs, outputs, inputs)}
    shape = {"rows": outputs, "depth": counts, "a_row": 1, "a_step": outputs}
    _multiply(len(counts), inputs, **operands, **shape, accumulate=accumulate)


def _firsts(rows: Tensor, counts: np.ndarray) -> np.ndarray:
    """The address of each expert's first row."""
    assert rows.dtype == torch.float32
    return rows.data_ptr() + (counts.cumsum() - counts) * rows.shape[1] * rows.itemsize


def _addresses(matrices: Sequence[Tensor], *shape: int) -> list[int]:
    assert all(each.shape == shape and each.dtype == torch.float32 and each.is_contiguous() for each in matrices)
    return [each.data_ptr() for each in matrices]


def _multiply(count: int, columns: int, **fields: Any) -> None:
    """`fields` are those of `abi.MatrixProduct`, for all products or for each."""
    products = np.zeros(count, _PRODUCT)
    for name, value in (fields | {"columns": columns, "b_step": columns, "c_row": columns}).items():
        products[name] = value
    _run(Program(), abi.MatrixProducts, count, products.ctypes.data)


def _run(program: Program, struct: Any, rows: int, *fields: Any) -> None:
    program.append(struct, Rows(rows), *fields)
    program.run()
