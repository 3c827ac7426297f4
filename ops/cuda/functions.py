"""What several kernels share. Arithmetic is float32, rounded to the activations' type where Megatron rounds."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def rounded(x: tensor, DTYPE: constexpr) -> tensor:
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def row_sums(x: tensor) -> tensor:
    """[rows, columns] to [rows, 1], in a balanced tree. The order of `tl.sum` depends on how threads share a row."""
    for _ in tl.static_range(20):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def tree_sum(first: tensor, stride: tensor, inside: tensor, PARTS: constexpr) -> tensor:
    """The balanced sum of PARTS tiles in memory, `stride` apart. Each addition is rounded to their type."""
    if PARTS == 1:
        total = tl.load(first, inside, 0.0).to(tl.float32)
    else:
        total = tree_sum(first, stride, inside, PARTS // 2)
        total += tree_sum(first + PARTS // 2 * stride, stride, inside, PARTS - PARTS // 2)
        total = rounded(total, first.dtype.element_ty)
    return total


@triton.jit
def normalized(
    x: tensor, size: tensor, weight: tensor, bias: tensor, epsilon: tensor, offset: tensor, CENTERED: constexpr
) -> tensor:
    """The norm of each row of `x`, whose columns from `size` on are zero."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if CENTERED:
        x = tl.where(columns < size, x - row_sums(x) / size, 0.0)
    x = x * tl.rsqrt(row_sums(x * x) / size + epsilon)
    if weight is not None:
        x = x * (tl.load(weight + columns, columns < size, 0.0).to(tl.float32) + offset)
    if bias is not None:
        x = x + tl.load(bias + columns, columns < size, 0.0).to(tl.float32)
    return x


@triton.jit
def tanh(x: tensor) -> tensor:
    """As in csrc/functions.h. The hardware's own is good to only 11 bits."""
    square = x * x
    series = ((-5.70498872745e-3 * square + 2.06390887954e-2) * square - 5.37397155531e-2) * square + 1.33314422036e-1
    series = (series * square - 3.33332819422e-1) * square
    return tl.where(square < 0.390625, series * x + x, 1 - 2 / (tl.exp(x + x) + 1))


@triton.jit
def applied(x: tensor, FUNCTION: constexpr) -> tensor:
    if FUNCTION == "silu":
        x = x / (1 + tl.exp(-x))
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x / (1 + tl.exp(-x * (1.5957691216057308 + 0.07135481627260025 * x * x)))
    elif FUNCTION == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "squared_relu":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION == "exp":
        x = tl.exp(x)
    elif FUNCTION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def gated(gate: tensor, up: tensor, clamp: tensor, offset: tensor, FUNCTION: constexpr, DTYPE: constexpr) -> tensor:
    if clamp is not None:
        gate = rounded(tl.where(gate > clamp, clamp, gate), DTYPE)
        up = rounded(tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up)), DTYPE)
    return rounded(applied(gate, FUNCTION), DTYPE) * rounded(up + offset, DTYPE)
