"""The backward pass of `cuda.recurrence`'s scan. It follows csrc/recurrence.h."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv
from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.recurrence import StateSlots, advanced, constants, if_stored, states_at, tile_of
from megaroll.ops.recurrence import RecurrentShape, ScanInputs, StateMetadata, joined_grads

_ELEMENTS = 8192  # of a tile; each tile has its own copy of the queries' and keys' gradients


def scan_grads(
    grad: Tensor,
    inputs: ScanInputs,
    shape: RecurrentShape,
    slots: StateSlots,
    metadata: StateMetadata,
    edges: Tensor,
    state_grads: Tensor,
) -> ScanInputs:
    tile = tile_of(shape, _ELEMENTS)
    tiles = cdiv(shape.value_size, tile["VALUES"])
    items = (len(edges) - 1) * shape.heads * tiles
    span = math.isqrt(int(edges.diff().max()) - 1) + 1
    # A program takes several items in turn, so that the states in memory do not grow with the number of sequences.
    programs = min(items, runtime.limits(grad.device).multiprocessors)
    scratch = grad.new_empty(programs, 2 * span, tile["VALUES"], tile["KEYS"])
    of_queries, of_keys = (grad.new_empty(len(grad), shape.heads, tiles, shape.key_size) for _ in range(2))
    of_decays, of_strengths = (grad.new_empty(len(grad), shape.heads, tiles) for _ in range(2))
    of_values = grad.new_empty(grad.shape)
    runtime.launch(
        _scan_grads,
        (programs,),
        *(grad.contiguous(), *inputs, metadata.reads, runtime.upload(edges.numpy(), grad.device), slots.addresses),
        *(state_grads, scratch, of_queries, of_keys, of_values, of_decays, of_strengths),
        *(slots.stride, shape.matrix_floats, items, span),
        **constants(shape) | tile,
        TILES=tiles,
        num_warps=8,
    )
    return ScanInputs(joined_grads(shape, of_queries, of_keys, of_values), of_decays.sum(2), of_strengths.sum(2))


@triton.jit
def _inputs_of(token: tensor, sources: tl.tuple, CHANNELS: constexpr, HEADS: constexpr) -> tuple[tensor, ...]:
    """Its key, value, decay and strength."""
    keys, is_key, values, is_value, decays, strengths = sources
    key = tl.load(keys + token * CHANNELS, is_key, 0.0)
    value = tl.load(values + token * CHANNELS, is_value, 0.0)
    return key, value, tl.load(decays + token * HEADS), tl.load(strengths + token * HEADS)


@triton.jit(do_not_specialize=["items", "span"])
def _scan_grads(
    grads: tensor,
    convolved: tensor,
    decays: tensor,
    strengths: tensor,
    reads: tensor,
    edges: tensor,
    addresses: tensor,
    state_grads: tensor,
    scratch: tensor,
    of_queries: tensor,
    of_keys: tensor,
    of_values: tensor,
    of_decays: tensor,
    of_strengths: tensor,
    slot_stride: tensor,
    state_stride: tensor,
    items: tensor,
    span: tensor,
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
    TILES: constexpr,
) -> None:
    """An item is a tile of one head in one chunk. `scratch` holds the state before each span, and those in one span."""
    SIZE: constexpr = KEYS * VALUES
    keys = tl.arange(0, KEYS)[None, :]
    is_key = keys < KEY_SIZE
    before_spans = (
        scratch + tl.program_id(0).to(tl.int64) * 2 * span * SIZE + tl.arange(0, VALUES)[:, None] * KEYS + keys
    )
    in_span = before_spans + span * SIZE
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        chunk = tl.cast(item // (HEADS * TILES), tl.int64)
        head = item // TILES % HEADS
        values = item % TILES * VALUES + tl.arange(0, VALUES)[:, None]
        is_value = values < VALUE_SIZE
        values += head * VALUE_SIZE
        of_group = convolved + head // (HEADS // GROUPS) * KEY_SIZE + keys
        sources = (
            of_group + FIRST_KEY,
            is_key,
            convolved + FIRST_VALUE + values,
            is_value,
            decays + head,
            strengths + head,
        )
        begin = tl.load(edges + chunk).to(tl.int64)
        length = tl.load(edges + chunk + 1) - tl.load(edges + chunk)
        num_spans = tl.cdiv(length, span)
        read = tl.load(reads + begin).to(tl.int64)
        places = values * KEY_SIZE + keys
        is_read = is_value & (keys < if_stored(read, KEY_SIZE))
        state = tl.load(states_at(addresses) + read * slot_stride + places, is_read, 0.0)
        tl.store(before_spans, state)
        for index in range(1, num_spans):
            for i in range(span):
                key, value, decay, strength = _inputs_of(begin + (index - 1) * span + i, sources, CHANNELS, HEADS)
                state = advanced(state, key, value, decay, strength, DELTA)[0]
            tl.store(before_spans + index * SIZE, state)

        grad = tl.load(state_grads + chunk * state_stride + places, is_key & is_value, 0.0)
        for spans_done in range(num_spans):
            first = (num_spans - 1 - spans_done) * span
            count = tl.minimum(span, length - first)
            tl.debug_barrier()
            state = tl.load(before_spans + (num_spans - 1 - spans_done) * SIZE)
            for i in range(count):
                tl.store(in_span + i * SIZE, state)
                key, value, decay, strength = _inputs_of(begin + first + i, sources, CHANNELS, HEADS)
                state = advanced(state, key, value, decay, strength, DELTA)[0]
            tl.debug_barrier()
            for done in range(count):
                token = begin + first + count - 1 - done
                before = tl.load(in_span + (count - 1 - done) * SIZE)
                key, value, decay, strength = _inputs_of(token, sources, CHANNELS, HEADS)
                after, error = advanced(before, key, value, decay, strength, DELTA)
                of_out = tl.load(grads + token * (HEADS * VALUE_SIZE) + values, is_value, 0.0)
                grad += of_out * tl.load(of_group + FIRST_QUERY + token * CHANNELS, is_key, 0.0)
                of_update = tl.sum(grad * key, 1)[:, None]
                of_value = strength * of_update
                of_key = grad * (strength * error)
                if DELTA:
                    of_key -= of_value * decay * before
                    grad -= of_value * key
                entry = token * (HEADS * TILES) + item % (HEADS * TILES)
                tl.store(of_queries + entry * KEY_SIZE + keys, tl.sum(after * of_out, 0)[None, :], is_key)
                tl.store(of_keys + entry * KEY_SIZE + keys, tl.sum(of_key, 0)[None, :], is_key)
                tl.store(of_values + token * (HEADS * VALUE_SIZE) + values, of_value, is_value)
                tl.store(of_decays + entry, tl.sum(grad * before))
                tl.store(of_strengths + entry, tl.sum(of_update * error))
                grad *= decay
        tl.store(state_grads + chunk * state_stride + places, grad, is_key & is_value)
        tl.debug_barrier()
