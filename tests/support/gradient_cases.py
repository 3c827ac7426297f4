"""The training kernels beside torch's autograd in float64. Each case returns what was found and what is expected."""

import numpy as np
import torch

from megaroll.ops import reference
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import CosSin, Norm, Softmax
from megaroll.ops.training import training_kernels_for


def _random(device, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _grads(function, grad, *inputs):
    inputs = [each.double().requires_grad_() for each in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*inputs), inputs, grad.double())


def dense(device, dtype, rows, outputs, inputs):
    kernels, random = training_kernels_for(device), _random(device, dtype)
    grad, x, weight, before = (
        random(rows, outputs),
        random(rows, inputs),
        random(outputs, inputs),
        random(outputs, inputs),
    )
    total = before.float().clone()
    assert kernels.weight_grad(grad, x, total) is None
    of_x, of_weight = _grads(lambda x, weight: x @ weight.T, grad, x, weight)
    found = [kernels.input_grad(grad, weight), kernels.weight_grad(grad, x, None), total]
    return found, [of_x, of_weight, of_weight + before]


def grouped(device, dtype, counts, outputs, inputs):
    kernels, random = training_kernels_for(device), _random(device, dtype)
    grad, x, weights = random(sum(counts), outputs), random(sum(counts), inputs), random(len(counts), outputs, inputs)
    matrices = [kernels_for(device).empty_matrix(outputs, inputs, dtype) for _ in counts]
    for matrix, weight in zip(matrices, weights, strict=True):
        matrix.write(0, weight)
    sizes, totals = torch.tensor(counts, device=device), weights.float().clone()
    kernels.grouped_weight_grads(grad, x, sizes, totals.unbind())
    found = [
        kernels.grouped_linear(x, matrices, sizes, 2, False),
        kernels.grouped_input_grad(grad, weights.unbind(), sizes),
        kernels.grouped_weight_grads(grad, x, sizes, None),
        totals,
    ]

    def plain(x, weights):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    of_x, of_weights = _grads(plain, grad, x, weights)
    return found, [plain(x.double(), weights.double()), of_x, of_weights, of_weights + weights]


def rowwise(device, dtype, rows, width, centered):
    kernels, random = training_kernels_for(device), _random(device, dtype)
    grad, x, weight, pairs = random(rows, width), random(rows, width) + 1, random(width), 3 * random(rows, 2 * width)
    norm = Norm(weight, None, 1e-5, centered, 1.0)
    expected = _grads(lambda x, weight: reference.normalize(x, norm._replace(weight=weight)), grad, x, weight)
    expected += _grads(lambda x: torch.nn.functional.silu(x[:, :width]) * x[:, width:], grad, pairs)
    return [*kernels.norm_grads(grad, x, norm), kernels.swiglu_grad(grad, pairs)], expected


def softmax(device, dtype, vocab_size, width):
    kernels, random = training_kernels_for(device), _random(device, torch.float32)
    logits, factors = 4 * random(3, width), random(3, 2)
    logits[0, 1] = -torch.inf
    statistics = kernels.softmax_statistics(logits, vocab_size, 1.5)
    log_probs = (1.5 * logits[:, :vocab_size].double()).log_softmax(-1).clamp(min=-1e3)
    grad = kernels.softmax_grad(logits, torch.cat([statistics[:, :2], factors], dim=1), vocab_size, 1.5)
    expected = log_probs.exp() * (factors[:, :1] + factors[:, 1:] * log_probs)
    entropy = -(log_probs.exp() * log_probs).sum(1)
    return [statistics[:, 2], grad], [entropy, torch.nn.functional.pad(expected, (0, width - vocab_size))]


def attention(device, dtype, length, heads, size, window, sinks, rope, causal=True, softcap=0.0):
    """A trunk, two branches of it, a branch of a branch, and a sequence of its own."""
    kernels, random = training_kernels_for(device), _random(device, dtype)
    forks = [(0, 0, length), (0, length // 2, 9), (1, length // 2 + 3, length // 3), (0, length, 2), (0, 0, 1)]
    sequences, shared, tokens = [], [], 0
    for parent, common, more in forks if causal else [(0, 0, length)] * 2:
        sequences.append(np.concatenate([sequences[parent][:common] if common else [], range(tokens, tokens + more)]))
        sequences[-1] = sequences[-1].astype(int)
        shared.append(common)
        tokens += more
    grad, queries = random(tokens, 2 * heads, size), random(tokens, 2 * heads, size)
    keys, values, offsets = random(tokens, 2, size), random(tokens, 2, size), random(2 * heads)
    angles = random(tokens, size // 4).float()
    cos_sin = rope and CosSin(torch.stack([angles.cos(), angles.sin()], dim=1), rope == "interleaved")

    def plain(queries, keys, values, offsets):
        queries, keys = reference.rotate(queries, cos_sin), reference.rotate(keys, cos_sin)
        outs = []
        for rows, first in zip(sequences, shared, strict=True):
            key, value = (each[rows].repeat_interleave(heads, 1) for each in (keys, values))
            scores = torch.einsum("qhd,khd->hqk", queries[rows], key) * 0.2
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if causal:
                seen = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (window or len(rows)))
                scores = scores.masked_fill(~seen, -torch.inf)
            sink = (offsets if sinks else offsets - 1e4)[:, None, None].expand(-1, len(rows), 1)
            outs.append(torch.einsum("hqk,khd->qhd", torch.cat([scores, sink], 2).softmax(2)[..., :-1], value)[first:])
        return torch.cat(outs)

    settings = Softmax(0.2, window, offsets if sinks else None, None if causal else length, softcap)
    plan = kernels.attention_plan(sequences, shared, device)
    found = kernels.attention_grads(grad, queries, keys, values, cos_sin, settings, plan)
    return found[: 3 + sinks], _grads(plain, grad, queries, keys, values, offsets)[: 3 + sinks]


def assert_close(found, expected, tolerance):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), index
