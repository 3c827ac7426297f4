"""Checks of the recurrent kernels that every device runs, against a float64 loop that shares no code with them."""

import random

import numpy as np
import torch
import torch.nn.functional as F

from megaroll.models.training.recurrence import ChunkTree
from megaroll.ops.backends import kernels_for
from megaroll.ops.recurrence import NO_STATE, ZERO_STATE, Recurrence, RecurrentShape, RecurrentWeights, StateMetadata

SHAPES = {
    "delta net": RecurrentShape(True, 2, 4, 20, 83, 4),
    "mamba": RecurrentShape(False, 2, 6, 9, 80, 4),
    "one tap": RecurrentShape(True, 1, 1, 1, 1, 1),
    "long taps": RecurrentShape(False, 1, 2, 16, 7, 6),
}
SMALL_SHAPES = {"delta net": RecurrentShape(True, 1, 2, 6, 5, 4), "mamba": RecurrentShape(False, 2, 2, 4, 3, 3)}


def random_case(shape, tokens, device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=generator).to(device)

    bias, skips = (None, None) if shape.delta else (normal(shape.channels), normal(shape.heads))
    norm = normal(shape.value_size if shape.delta else shape.values)
    rates = normal(shape.heads) - 2  # slow enough that early tokens matter to late ones
    weights = RecurrentWeights(normal(shape.channels, 1, shape.taps), bias, rates, normal(shape.heads), skips, norm)
    return normal(tokens, shape.width), Recurrence(shape, weights, 1e-3, float(shape.delta))


def plain(projected, recurrence):
    """One whole sequence."""
    shape, length = recurrence.shape, len(projected)
    conv, bias, log_rates, step_bias, skips, norm = (x if x is None else x.double() for x in recurrence.weights)
    keys, values = shape.groups * shape.key_size, shape.heads * shape.value_size
    if shape.delta:
        x, gates, strengths, steps = projected.double().split([2 * keys + values, values, shape.heads, shape.heads], 1)
    else:
        gates, x, steps = projected.double().split([values, 2 * keys + values, shape.heads], 1)
    x = F.silu(F.conv1d(F.pad(x.T, (shape.taps - 1, 0)), conv, bias, groups=len(conv)).T)
    q, k, v = x.split([keys, keys, values], 1) if shape.delta else x.split([values, keys, keys], 1)[::-1]
    q, k = (each.view(length, shape.groups, -1).repeat_interleave(shape.heads // shape.groups, 1) for each in (q, k))
    v = v.view(length, shape.heads, -1)
    steps = F.softplus(steps + step_bias)
    if shape.delta:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        q = q / shape.key_size**0.5
    state, outs = x.new_zeros(shape.heads, shape.key_size, shape.value_size), []
    for t in range(length):
        state = state * (-log_rates.exp() * steps[t]).exp()[:, None, None]
        if shape.delta:
            update = strengths[t, :, None].sigmoid() * (v[t] - torch.einsum("hkv,hk->hv", state, k[t]))
        else:
            update = steps[t, :, None] * v[t]
        state = state + k[t, :, :, None] * update[:, None]
        outs.append(torch.einsum("hkv,hk->hv", state, q[t]))
    out = torch.stack(outs)
    if shape.delta:
        return F.rms_norm(out, out.shape[-1:], norm + 1, recurrence.epsilon).flatten(1) * F.silu(gates)
    out = ((out + skips[:, None] * v).flatten(1) * F.silu(gates)).view(length, shape.groups, -1)
    return F.rms_norm(out, out.shape[-1:], eps=recurrence.epsilon).flatten(1) * norm


def whole(projected, recurrence):
    return ChunkTree([np.arange(len(projected))], [0], projected.device).recur(projected, recurrence)


def check_slots(shape, device, steps, dtype=torch.float32):
    """Random steps that start, continue, fork and overwrite states give the bits of whole sequences."""
    rng, kernels, num_slots = random.Random(0), kernels_for(device), 12
    inputs, recurrence = random_case(shape, 64, device)
    inputs = inputs.to(dtype)
    slots = kernels.state_slots(2, shape, num_slots)
    slots.floats.fill_(torch.nan)
    histories = {ZERO_STATE: []}  # the rows of `inputs` that each slot has seen
    for step in range(steps):
        sources = [rng.choice([*histories][-6:]) for _ in range(3)]
        free = [slot for slot in range(num_slots) if slot not in sources]
        rng.shuffle(free)
        chunks, reads, writes, written = [], [], [], {}
        for source in sources:
            rows = rng.choices(range(len(inputs)), k=rng.choice([1, 1, 2, 3, 5]))
            targets = [free.pop(), free.pop(), *[NO_STATE] * 3]
            targets += [source] * (source >= 0 and sources.count(source) == 1)
            targets = rng.sample(targets, len(rows))
            written |= {slot: histories[source] + rows[: at + 1] for at, slot in enumerate(targets) if slot >= 0}
            chunks.append((histories[source], rows))
            reads += [source] + [NO_STATE] * (len(rows) - 1)
            writes += targets
        starts = [[row for row, read in enumerate(reads) if read != NO_STATE]] * (step % 2)
        metadata = StateMetadata(*(torch.tensor(x, dtype=torch.int32, device=device) for x in (reads, writes, *starts)))
        projected = inputs[[row for _, rows in chunks for row in rows]]
        out = kernels.gated_norm(kernels.scan(projected, recurrence, slots, 1, metadata), projected, recurrence)
        expected = [whole(inputs[history + rows], recurrence)[len(history) :] for history, rows in chunks]
        assert torch.equal(out, torch.cat(expected))
        histories = {slot: rows for slot, rows in histories.items() if slot not in written} | written
    assert slots.floats[:, 0].isnan().all(), "the other layer's state is not ours to write"


def check_gradients(shape, device, length):
    """Of sequences that share prefixes: one ends inside another, and one branches off a branch."""
    first, half = np.arange(length), length // 2
    second = np.r_[first[:half], length : length + 5]
    sequences = [first, second, np.r_[second[:-3], length + 5], np.r_[first[:1], length + 6], np.r_[length + 7]]
    shared = [0, half, half + 2, 1, 0]
    projected, recurrence = random_case(shape, length + 8, device)
    leaves = [each.requires_grad_() for each in (projected, *recurrence.weights) if each is not None]
    out = ChunkTree(sequences, shared, device).recur(projected, recurrence)
    expected = torch.cat([plain(projected[rows], recurrence)[n:] for rows, n in zip(sequences, shared, strict=True)])
    torch.testing.assert_close(out, expected.float(), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert all(torch.equal(out[rows], whole(projected[rows], recurrence)) for rows in sequences[1:3])
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(device)
    pairs = zip(
        torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad.double()), strict=True
    )
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, atol=1e-4 * (1 + theirs.abs().max().item()), rtol=0)
