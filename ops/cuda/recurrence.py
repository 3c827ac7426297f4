"""The gated delta net and Mamba-2 on a GPU (see `ops.recurrence`): token by token, with the state in registers.

A head's matrix lies as [value, key] here. A chunk's programs find its end for themselves, so one graph serves any step.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops import recurrence as common
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.functions import applied, normalized, row_sums
from megaroll.ops.recurrence import Recurrence, RecurrentShape, StateMetadata

_NO_STATE = tl.constexpr(common.NO_STATE)
_L2_EPSILON = tl.constexpr(common.L2_EPSILON)
_ELEMENTS = 2048  # a program


class StateSlots(common.StateSlots):
    """Kernels find them through `addresses`, as they do a `PagedCache`."""

    def __init__(self, layers: int, shape: RecurrentShape, slots: int, device: torch.device) -> None:
        self.addresses = torch.empty(layers, dtype=torch.int64, device=device)
        super().__init__(layers, shape, slots)

    def allocate(self) -> None:
        if self.floats is None:
            device = self.addresses.device
            self.floats = runtime.allocate(self.sizes, torch.float32, device, "recurrent state", "lower max_batch_size")
            starts = self.floats.data_ptr() + 4 * self.sizes[2] * np.arange(self.sizes[1], dtype=np.int64)
            runtime.upload(starts, device, self.addresses)


def scan(projected: Tensor, recurrence: Recurrence, slots: StateSlots, layer: int, metadata: StateMetadata) -> Tensor:
    shape, weights = recurrence.shape, recurrence.weights
    projected = projected.contiguous()
    tokens = len(projected)
    num_chunks = tokens if metadata.starts is None else len(metadata.starts)
    widths = shape.channels, shape.heads, shape.heads, shape.values
    convolved, decays, strengths, out = (projected.new_empty(tokens, each, dtype=torch.float32) for each in widths)
    state = slots.addresses[layer:], slots.stride
    history = {"WIDTH": shape.width, "FIRST_CHANNEL": shape.first_channel, "HISTORY": shape.matrix_floats}
    history |= {"CHANNELS": shape.channels, "TAPS": shape.taps}
    columns = power_of_two(max(shape.key_size, shape.value_size))
    rows = max(1, _ELEMENTS // columns)
    runtime.launch(
        _convolve,
        (cdiv(tokens, rows), 2 * shape.groups + shape.heads),
        *(projected, weights.conv_weight.contiguous(), weights.conv_bias, weights.log_rates, weights.step_bias),
        *(convolved, decays, strengths, metadata.reads, *state, tokens),
        **history | constants(shape),
        QUERY_LENGTH=shape.key_size**-0.5,
        ROWS=rows,
        COLUMNS=columns,
    )
    if shape.taps > 1:
        grid = num_chunks, cdiv(shape.channels, 512)
        sizes = {"ROWS": power_of_two(shape.taps - 1), "COLUMNS": 512}
        runtime.launch(_keep_inputs, grid, projected, *metadata, *state, tokens, **history, **sizes)
    tile = tile_of(shape, _ELEMENTS)
    runtime.launch(
        _scan,
        (num_chunks, shape.heads, cdiv(shape.value_size, tile["VALUES"])),
        *(convolved, decays, strengths, weights.skips, out, *metadata, *state, tokens),
        **constants(shape) | tile,
    )
    return out


def gated_norm(scanned: Tensor, projected: Tensor, recurrence: Recurrence) -> Tensor:
    shape = recurrence.shape
    out = projected.new_empty(scanned.shape)
    count = scanned.numel() // shape.norm_size
    columns = power_of_two(shape.norm_size)
    rows = max(1, _ELEMENTS // columns)
    runtime.launch(
        _gated_norm,
        (cdiv(count, rows),),
        *(scanned, projected.contiguous(), recurrence.weights.norm_weight, out, count),
        *(float(recurrence.epsilon), float(recurrence.weight_offset)),
        *(shape.width, shape.first_gate, shape.values // shape.norm_size, shape.norm_size, shape.delta, rows, columns),
    )
    return out


def constants(shape: RecurrentShape) -> dict[str, int]:
    names = "DELTA", "GROUPS", "HEADS", "KEY_SIZE", "VALUE_SIZE", "CHANNELS", "FIRST_QUERY", "FIRST_KEY", "FIRST_VALUE"
    return dict(zip(names, (*shape[:5], shape.channels, *shape.firsts), strict=True))


def tile_of(shape: RecurrentShape, elements: int) -> dict[str, int]:
    keys = power_of_two(shape.key_size)
    return {"KEYS": keys, "VALUES": min(power_of_two(shape.value_size), max(1, elements // keys))}


@triton.jit
def states_at(addresses: tensor) -> tensor:
    return tl.load(addresses).to(tl.pointer_type(tl.float32))


@triton.jit
def if_stored(read: tensor, count: constexpr) -> tensor:
    """How many entries to load from the slot `read`: none for a state of zeros."""
    return tl.where(read >= 0, count, 0)


@triton.jit
def _softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))  # where 1 + small would lose its digits
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["reads", "addresses"])
def _convolve(
    x: tensor,
    weights: tensor,
    bias: tensor,
    log_rates: tensor,
    step_bias: tensor,
    out: tensor,
    decays: tensor,
    strengths: tensor,
    reads: tensor,
    addresses: tensor,
    slot_stride: tensor,
    count: tensor,
    WIDTH: constexpr,
    FIRST_CHANNEL: constexpr,
    HISTORY: constexpr,
    TAPS: constexpr,
    DELTA: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    VALUE_SIZE: constexpr,
    CHANNELS: constexpr,
    FIRST_QUERY: constexpr,
    FIRST_KEY: constexpr,
    FIRST_VALUE: constexpr,
    QUERY_LENGTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """Some tokens of one head of queries, keys or values."""
    block = tl.program_id(1)
    head = block - 2 * GROUPS
    first = tl.where(block < GROUPS, FIRST_QUERY + block * KEY_SIZE, FIRST_KEY + (block - GROUPS) * KEY_SIZE)
    first = tl.where(head < 0, first, FIRST_VALUE + head * VALUE_SIZE)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_head = tl.arange(0, COLUMNS)[None, :] < tl.where(head < 0, KEY_SIZE, VALUE_SIZE)
    channels = first + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & in_head

    # How far back the chunk starts, if the convolution reaches there, and the slot with the inputs before it.
    reach = tl.full((ROWS, 1), TAPS, tl.int32)
    slot = tl.full((ROWS, 1), _NO_STATE, tl.int32)
    for back in tl.static_range(TAPS - 1):
        read = tl.load(reads + rows - back, (rows < count) & (slot == _NO_STATE), _NO_STATE)
        reach = tl.where(read == _NO_STATE, reach, back)
        slot = tl.where(read == _NO_STATE, slot, read)
    history = states_at(addresses) + slot.to(tl.int64) * slot_stride + HISTORY + channels
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, in_head, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        is_new = reach >= TAPS - 1 - tap
        new = tl.load(x + (rows - (TAPS - 1 - tap)) * WIDTH + FIRST_CHANNEL + channels, inside & is_new, 0.0)
        old = tl.load(history + (tap + reach) * CHANNELS, inside & ~is_new & (slot >= 0), 0.0)
        weight = tl.load(weights + channels * TAPS + tap, in_head, 0.0).to(tl.float32)
        total += weight * tl.where(is_new, new.to(tl.float32), old)
    total = applied(total, "silu")
    if DELTA:
        scale = tl.rsqrt(row_sums(total * total) + _L2_EPSILON) * tl.where(block < GROUPS, QUERY_LENGTH, 1.0)
        total = tl.where(head < 0, total * scale, total)
    tl.store(out + rows * CHANNELS + channels, total, inside)

    if head >= 0:
        steps = x + rows * WIDTH + WIDTH - HEADS + head
        step = _softplus(tl.load(steps, rows < count, 0.0).to(tl.float32) + tl.load(step_bias + head).to(tl.float32))
        rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
        tl.store(decays + rows * HEADS + head, tl.exp(-rate * step), rows < count)
        if DELTA:
            step = applied(tl.load(steps - HEADS, rows < count, 0.0).to(tl.float32), "sigmoid")
        tl.store(strengths + rows * HEADS + head, step, rows < count)


@triton.jit
def _first_token(starts: tensor) -> tensor:
    """Of this program's chunk. Without `starts` every token has a program, and most have nothing to do."""
    token = tl.program_id(0)
    if starts is not None:
        token = tl.load(starts + token)
    return token.to(tl.int64)


@triton.jit
def _goes_on(reads: tensor, token: tensor, count: tensor) -> tensor:
    return tl.load(reads + token, token < count, 0) == _NO_STATE


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["reads", "writes", "starts", "addresses"])
def _keep_inputs(
    x: tensor,
    reads: tensor,
    writes: tensor,
    starts: tensor,
    addresses: tensor,
    slot_stride: tensor,
    count: tensor,
    WIDTH: constexpr,
    FIRST_CHANNEL: constexpr,
    HISTORY: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """Store the convolution's last inputs. It runs after `_convolve`, as a chunk may write the slot that it read."""
    begin = _first_token(starts)
    read = tl.load(reads + begin)
    if read != _NO_STATE:
        kept = tl.arange(0, ROWS)[:, None]
        channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (kept < TAPS - 1) & (channels < CHANNELS)
        history = states_at(addresses) + HISTORY + kept * CHANNELS + channels
        old = tl.load(history + read.to(tl.int64) * slot_stride, inside & (kept < if_stored(read, ROWS)), 0.0)
        tl.debug_barrier()
        token = begin
        goes_on = read != _NO_STATE
        while goes_on:
            write = tl.load(writes + token)
            if write >= 0:
                rows = token - (TAPS - 2) + kept
                values = tl.load(x + rows * WIDTH + FIRST_CHANNEL + channels, inside & (rows >= begin), 0.0)
                values = values.to(tl.float32)
                for index in tl.static_range(1, TAPS - 1):
                    row = tl.sum(tl.where(kept == index, old, 0.0), 0)[None, :]
                    values = tl.where(rows - begin + TAPS - 1 == index, row, values)
                tl.store(history + write.to(tl.int64) * slot_stride, values, inside)
            token += 1
            goes_on = _goes_on(reads, token, count)


@triton.jit
def advanced(
    state: tensor, key: tensor, value: tensor, decay: tensor, strength: tensor, DELTA: constexpr
) -> tuple[tensor, tensor]:
    """The next state [values, keys], and what the value had that the old one did not."""
    state = state * decay
    if DELTA:
        value = value - row_sums(state * key)
    return state + strength * value * key, value


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["reads", "writes", "starts", "addresses"])
def _scan(
    convolved: tensor,
    decays: tensor,
    strengths: tensor,
    skips: tensor,
    out: tensor,
    reads: tensor,
    writes: tensor,
    starts: tensor,
    addresses: tensor,
    slot_stride: tensor,
    count: tensor,
    DELTA: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    VALUE_SIZE: constexpr,
    CHANNELS: constexpr,
    FIRST_QUERY: constexpr,
    FIRST_KEY: constexpr,
    FIRST_VALUE: constexpr,
    KEYS: constexpr,
    VALUES: constexpr,
) -> None:
    token = _first_token(starts)
    read = tl.load(reads + token)
    if read != _NO_STATE:
        head = tl.program_id(1)
        keys = tl.arange(0, KEYS)[None, :]
        values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[:, None]
        is_key = keys < KEY_SIZE
        is_read = keys < if_stored(read, KEY_SIZE)
        is_value = values < VALUE_SIZE
        values += head * VALUE_SIZE
        stored = states_at(addresses) + values * KEY_SIZE + keys
        keys += head // (HEADS // GROUPS) * KEY_SIZE
        state = tl.load(stored + read.to(tl.int64) * slot_stride, is_value & is_read, 0.0)
        tl.debug_barrier()
        goes_on = read != _NO_STATE
        while goes_on:
            row = convolved + token * CHANNELS
            key = tl.load(row + FIRST_KEY + keys, is_key, 0.0)
            value = tl.load(row + FIRST_VALUE + values, is_value, 0.0)
            entry = token * HEADS + head
            state = advanced(state, key, value, tl.load(decays + entry), tl.load(strengths + entry), DELTA)[0]
            result = row_sums(state * tl.load(row + FIRST_QUERY + keys, is_key, 0.0))
            if skips is not None:
                result += tl.load(skips + head).to(tl.float32) * value
            tl.store(out + token * (HEADS * VALUE_SIZE) + values, result, is_value)
            write = tl.load(writes + token)
            if write >= 0:
                tl.store(stored + write.to(tl.int64) * slot_stride, state, is_key & is_value)
            token += 1
            goes_on = _goes_on(reads, token, count)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    scanned: tensor,
    projected: tensor,
    weight: tensor,
    out: tensor,
    count: tensor,
    epsilon: tensor,
    offset: tensor,
    WIDTH: constexpr,
    FIRST_GATE: constexpr,
    PARTS: constexpr,
    SIZE: constexpr,
    DELTA: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """A row is one of the PARTS of a token that are normalized alone."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < SIZE)
    channels = rows % PARTS * SIZE + columns
    gates = applied(
        tl.load(projected + rows // PARTS * WIDTH + FIRST_GATE + channels, inside, 0.0).to(tl.float32), "silu"
    )
    x = tl.load(scanned + rows * SIZE + columns, inside, 0.0)
    if DELTA:
        x = normalized(x, SIZE, weight, None, epsilon, offset, False) * gates
    else:
        x = normalized(x * gates, SIZE, None, None, epsilon, offset, False)
        x *= tl.load(weight + channels, inside, 0.0).to(tl.float32) + offset
    tl.store(out + rows * SIZE + columns, x, inside)
