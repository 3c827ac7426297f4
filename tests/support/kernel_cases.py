"""Seeded inputs of awkward shapes for every kernel. `CASES[name](kernels)` is a list of results."""

import functools
import itertools
import random

import numpy as np
import torch

from megaroll.ops import abi, sampler_types
from megaroll.ops.adapters import Bank, Groups, LowRank, Part
from megaroll.ops.interface import Activation, AttentionMetadata, CosSin, HeadRows, Norm, Softmax


def normals(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(*shape, generator=generator)


def matrices(kernels, dtype):
    normal, results = normals(0), []
    shapes = [(1, 1, 1, 1), (1, 130, 64, 8), (3, 33, 7, 1), (7, 50, 1100, 4), (13, 96, 40, 2), (290, 18, 600, 8)]
    for (rows, outputs, inputs, leaves), gated in itertools.product(shapes, (False, True)):
        outputs += outputs % 2 * gated
        weight = (normal(outputs, inputs) / inputs**0.5).to(dtype)
        matrix = kernels.empty_matrix(outputs, inputs, dtype, gated)
        matrix.write(outputs // 3, weight[outputs // 3 :])
        matrix.write(0, weight[: outputs // 3])
        results += [
            kernels.linear(normal(rows, inputs), matrix, normal(outputs) if gated else None, leaves),
            kernels.embed(matrix, torch.arange(outputs + 4, dtype=torch.int32), 2),
            matrix.unpack().float(),
        ]
    return results


def head_matrices(kernels):
    normal, results = normals(7), []
    for tokens, heads, inputs, keys, values, dtype in [
        (1, 3, 70, 5, 33, torch.float32),
        (40, 2, 20, 66, 8, torch.bfloat16),
    ]:
        matrix = kernels.empty_matrix(heads * (keys + values), inputs, dtype)
        for _ in range(2):  # the second product must see the second write
            matrix.write(0, (normal(heads * (keys + values), inputs) / 8).to(dtype))
            results += [
                kernels.head_linear(normal(tokens, heads, keys + 6), matrix, HeadRows(heads, range(keys), True, 6)),
                kernels.head_linear(normal(tokens, heads, inputs), matrix, HeadRows(heads, range(keys, keys + values))),
            ]
    return results


def norms(kernels):
    normal, results = normals(1), []
    for width in (1, 7, 16, 100, 577):
        x, weight, bias = normal(5, width) * 3 + 1, normal(width), normal(width)
        kinds = [Norm(weight, None, 1e-5), Norm(weight, bias, 1e-3, True, 1.0), Norm(None, None, 1e-6)]
        results += [kernels.normalize(x, norm) for norm in kinds]
    return results


def activations(kernels):
    x = normals(2)(3, 74) * 4
    x[0, :6] = torch.tensor([0, -0.0, 80, -200, 1e-30, -30])
    kinds = [Activation(function, gated) for function in abi.FUNCTIONS for gated in (False, True)]
    return [kernels.activate(x, kind) for kind in [*kinds, Activation("quick_gelu", True, 3.0, 1.0)]]


def attention(
    kernels,
    heads,
    groups,
    size,
    block_size,
    *,
    pairs=0,
    interleaved=False,
    window=None,
    sinks=False,
    softcap=0.0,
    latent=0,
    dtype=torch.float32,
):
    """Chunks of prefill mixed with decode, in shuffled blocks. Three sequences go on from the first one's blocks."""
    normal, rng, longest = normals(3), random.Random(3), 330
    per_sequence = -(-longest // block_size)
    blocks = rng.sample(range(5 * per_sequence), 5 * per_sequence)
    tables = [blocks[index * per_sequence :][:per_sequence] for index in range(5)]
    shared = 280 // block_size
    for table in tables[2:]:
        table[:shared] = tables[0][:shared]
    fork = shared * block_size
    steps = [
        [(0, 0, 1), (1, 0, 37)],
        [(0, 1, 290), (1, 37, 38), (2, fork, fork + 9)],
        [(3, fork, fork + 1), (0, 290, 291), (1, 38, 41), (2, fork + 9, fork + 10), (4, fork, fork + 2)],
        [(0, 291, 292)],
    ]
    cache = kernels.kv_cache(2, groups, size, len(blocks) + 1, block_size, dtype, latent)
    angles = normal(longest, pairs) * 3
    table = torch.stack([angles.cos(), angles.sin()], 1)
    softmax, results = Softmax(size**-0.5, window, normal(heads) if sinks else None, softcap=softcap), []
    for step in steps:
        tokens = [(at, sequence * per_sequence) for sequence, start, end in step for at in range(start, end)]
        ints = functools.partial(torch.tensor, dtype=torch.int32)
        metadata = AttentionMetadata(*(ints(column) for column in zip(*tokens, strict=True)), ints(tables).flatten())
        queries, keys, values = (normal(len(tokens), count, size) for count in (heads, groups, groups))
        cos_sin = CosSin(table[metadata.positions], interleaved) if pairs else None
        results.append(kernels.attend(queries, keys, values, cos_sin, cache, 1, metadata, softmax))
        if step is steps[1]:  # the rest must read the copy
            cache.copy_blocks([(tables[1][0], len(blocks))])
            tables[1][0] = len(blocks)
    return results


def sampling(kernels):
    normal, results = normals(4), []
    filters = [
        {},
        {"top_k": 1},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.05},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.1},
    ]
    for vocab_size, softmax_size in [(3, 3), (301, 320), (1500, 1500)]:
        logits, edited = normal(3, softmax_size + 5) * 3, normal(1, vocab_size) * 2
        edited[0, ::3] = -torch.inf
        kinds = list(itertools.product([*filters, {"target": 2}, {"edited_row": 0}], (0, 0.6, 1), range(3)))
        rows = np.zeros(len(kinds), sampler_types.SAMPLING_METADATA)
        for index, (fields, temperature, mode) in enumerate(kinds):
            base = {
                "top_p": 1,
                "edited_row": sampler_types.NONE,
                "target": sampler_types.NONE,
                "temperature": temperature,
            }
            key = {"seed": 2**63 + index, "sample": index % 5, "position": index, "row": index * 3 // len(kinds)}
            for name, value in (base | key | {"mode": mode, "num_top": index % 4} | fields).items():
                rows[name][index] = value
        results += kernels.sample(logits, rows, vocab_size, softmax_size, edited)
    return results


def masked_sampling(kernels):
    normal, vocab_size, results = normals(5), 301, []
    logits, edited = normal(2, 320) * 3, normal(1, vocab_size)
    masks = np.random.default_rng(5).integers(0, 2**32, (4, 10), dtype=np.uint32)
    masks[2:] = 0
    masks[3, 9] = 1 << 12 | 1 << 13  # the last token, and one past it
    rows = np.zeros(30, sampler_types.SAMPLING_METADATA)
    for index, (mask_row, edited_row, mode) in enumerate(itertools.product([0, 1, 3, -1, 2], (-1, 0), range(3))):
        rows[index] = (index, 0.8, 1 - index % 2 * 0.3, 0, index % 2, edited_row, 0, index, 0, mode, -1, 2, mask_row)
    results += kernels.sample(logits, rows[:24], vocab_size, 320, edited, masks)
    return [*results, kernels.sample(logits, rows[24:], vocab_size, 320, edited, masks).tokens]


def adapters(kernels):
    """A fused layer of three parts. The slots have separate ranks, one missing part, shared ranks, and nothing."""
    normal, device, results = normals(6), getattr(kernels, "device", torch.device("cpu")), []
    of_outputs = np.tile(np.repeat([0, 1, 2], [70, 5, 16]), 2)
    kinds = [[(0, 19, 0.5), (19, 1, 2.0), (20, 8, 1.0)], [(0, 3, 1.0), (0, 0, 0.0), (3, 4, 1.0)], [(0, 16, 0.3)] * 3]
    for inputs, leaves, rows in [(7, 1, 3), (152, 8, 60)]:
        bank, groups = Bank(of_outputs, inputs, 4, 57, kernels.ADAPTER_TILE, device), Groups(rows, 4, device)
        x, out = normal(rows, inputs), normal(rows, len(of_outputs))
        slots, expected = np.array([0, 1, 0, 2, -1, 0, 3] * 9, np.int32)[:rows], out.clone()
        for slot, parts in enumerate(kinds):
            a = normal(max(first + rank for first, rank, _ in parts), inputs) / inputs**0.5
            b = normal(len(of_outputs), max(rank for _, rank, _ in parts))
            factors = LowRank(a, b, tuple(itertools.starmap(Part, parts)))
            bank.write(slot, factors, torch.empty(bank.num_floats(factors), device=device))
            for part, (first, rank, scale) in enumerate(parts):
                weight = scale * (b[:, :rank] @ a[first : first + rank]) * torch.tensor(of_outputs == part)[:, None]
                expected += x @ weight.T * torch.tensor(slots == slot)[:, None]
        groups.assign(slots)
        shrunk, out = kernels.shrink(x, bank, groups, leaves), out.to(device)
        kernels.expand(shrunk, bank, groups, out)
        torch.testing.assert_close(out.cpu(), expected, rtol=2e-5, atol=2e-5)
        results += [shrunk, out]
    return results


CASES = {
    "bfloat16": lambda kernels: matrices(kernels, torch.bfloat16),
    "float16": lambda kernels: matrices(kernels, torch.float16),
    "float32": lambda kernels: matrices(kernels, torch.float32),
    "norms": norms,
    "activations": activations,
    "grouped attention": lambda kernels: attention(kernels, 6, 2, 64, 16, pairs=32),
    "odd heads and blocks": lambda kernels: attention(kernels, 2, 2, 22, 5, pairs=7, interleaved=True, sinks=True),
    "window": lambda kernels: attention(kernels, 4, 1, 80, 32, pairs=10, window=21),
    "capped scores": lambda kernels: attention(kernels, 2, 1, 16, 16, window=40, sinks=True, softcap=1.5),
    "latent attention": lambda kernels: attention(kernels, 2, 1, 92, 16, pairs=4, interleaved=True, latent=84),
    "latent in odd blocks": lambda kernels: attention(kernels, 1, 1, 13, 5, pairs=2, window=9, latent=7),
    "head matrices": head_matrices,
    "many heads": lambda kernels: attention(kernels, 50, 1, 8, 16, window=270),
    "sampling": sampling,
    "masked sampling": masked_sampling,
    "adapters": adapters,
}
