"""Products and attention in bfloat16 and int8: against torch in float64, and bit for bit across everything else."""

import random

import pytest
import torch

from megaroll.ops import cpu, native, reference
from megaroll.ops.interface import Activation, AttentionMetadata, Operands, Softmax
from megaroll.ops.program import Program, Rows

PRECISIONS = pytest.mark.parametrize("precision", ["bfloat16", "int8"])


def packed(weight, precision, leaves=1, gated=False):
    matrix = cpu.empty_matrix(*weight.shape, weight.dtype, gated, Operands(precision, leaves))
    cut = len(weight) // 3
    matrix.write(cut, weight[cut:])
    matrix.write(0, weight[:cut])
    return matrix


def everywhere(monkeypatch, compute):
    """The one result of every instruction set and thread count."""
    found = []
    for name, threads in [*((name, 2) for name in native.available()), ("", 1), ("", 5)]:
        monkeypatch.setenv(native.VARIABLE, name)
        with native.using_threads(threads):
            found.append(compute())
    assert all(torch.equal(other.nan_to_num(-7), found[0].nan_to_num(-7)) for other in found[1:])
    return found[0]


def relative_error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@PRECISIONS
@pytest.mark.parametrize("seed", range(12))
def test_products_of_odd_shapes(precision, seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leaves, gated = rng.choice([1, 2, 8]), seed % 2 == 1
    leaf = [1, 3, 18, 33, 64, 72, 96, 257, 320, 576, 7, 130][seed]
    x, weight = torch.randn(rng.choice([1, 5, 13, 30]), leaves * leaf), torch.randn(74, leaves * leaf)
    ours = everywhere(monkeypatch, lambda: cpu.linear(x, packed(weight, precision, leaves, gated), leaves=leaves))
    stored = packed(weight, precision, leaves, gated).unpack()
    if precision == "bfloat16":
        assert torch.equal(stored, weight.bfloat16().float())
        assert relative_error(ours, x.bfloat16().double() @ stored.double().T) < 1e-6
    else:
        assert relative_error(stored, weight) < 0.009
        assert relative_error(ours, x.double() @ weight.double().T) < 0.013


@PRECISIONS
def test_a_row_has_the_same_bits_in_any_batch(precision):
    torch.manual_seed(0)
    x, weight = torch.randn(600, 1096), torch.randn(275, 1096)
    for leaves in (1, 8):
        matrix = packed(weight, precision, leaves)
        whole = cpu.linear(x, matrix, leaves=leaves)
        for rows in (*range(1, 15), 25, 64, 265):
            assert torch.equal(cpu.linear(x[-rows:], matrix, leaves=leaves), whole[-rows:])


@PRECISIONS
@pytest.mark.parametrize("leaf", [37, 72, 320])
def test_partial_sums_of_ranks_add_up_to_the_same_bits(precision, leaf):
    torch.manual_seed(0)
    x, weight = torch.randn(9, 8 * leaf), torch.randn(20, 8 * leaf)
    for ranks in (2, 4, 8):
        shards = zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
        leaves = 8 // ranks
        parts = [cpu.linear(part, packed(columns, precision, leaves), leaves=leaves) for part, columns in shards]
        while len(parts) > 1:
            parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
        assert torch.equal(parts[0], cpu.linear(x, packed(weight, precision, 8), leaves=8))


@PRECISIONS
def test_a_fused_product_has_the_bits_of_its_parts(precision):
    torch.manual_seed(0)
    x, matrix, bias = torch.randn(31, 50), packed(torch.randn(74, 50), precision, gated=True), torch.randn(74)
    activation = Activation("gelu", gated=True)
    out = torch.randn(31, 37)
    expected = out + cpu.activate(cpu.linear(x, matrix, bias), activation)
    program = Program()
    program.linear(Rows(31), x, matrix, out, bias=bias, activation=activation, residual=out)
    program.run()
    assert torch.equal(out, expected)


@PRECISIONS
def test_values_of_every_size_give_the_same_bits_and_bad_ones_stay_bad(precision, monkeypatch):
    """The bfloat16 instruction flushes subnormals, and its imitation does not."""
    torch.manual_seed(0)
    sizes = 2.0 ** torch.arange(-140, 30, 5)[:, None]
    x, weight = torch.randn(len(sizes), 96) * sizes, torch.randn(len(sizes), 96) * sizes
    x[-1, 5], x[-2, 90], x[-3] = torch.nan, torch.inf, 0
    ours = everywhere(monkeypatch, lambda: cpu.linear(x, packed(weight, precision)))
    assert ours[-1].isnan().all() and not ours[-2, -1].isfinite() and not ours[-3].any() and ours[:-3].isfinite().all()


def test_one_huge_channel_leaves_int8_the_others():
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(40, 256)
    x[:, 9], weight[:, 9] = 100, 0  # with one scale and no transform, the others would round to -3 to 3
    assert relative_error(cpu.linear(x, packed(weight, "int8")), x @ weight.T) < 0.07


class Sequence:
    """Random heads of one sequence, in shuffled blocks of a cache that is full of NaN."""

    def __init__(self, seed, length, dtype):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.groups, self.size = rng.choice([1, 3]), rng.choice([7, 24, 64])
        self.block_size, self.dtype = [16, 5, 32][seed % 3], dtype
        heads = self.groups * rng.choice([1, 3])
        self.heads = [torch.randn(length, count, self.size) for count in (heads, self.groups, self.groups)]
        self.table = torch.randperm(-(-length // self.block_size), dtype=torch.int32)
        self.softmax = Softmax(0.3, [None, 37, None, 700][seed % 4], torch.randn(heads) if seed % 2 else None)

    def attend(self, ends, kernels=cpu):
        """In chunks that end at `ends`."""
        cache = kernels.kv_cache(1, self.groups, self.size, len(self.table), self.block_size, self.dtype)
        if kernels is cpu:
            cache.pages.fill_(torch.nan)
        outs = []
        for start, end in zip([0, *ends], ends, strict=False):
            positions = torch.arange(start, end, dtype=torch.int32)
            metadata = AttentionMetadata(positions, torch.zeros_like(positions), self.table)
            outs.append(kernels.attend(*(x[start:end] for x in self.heads), None, cache, 0, metadata, self.softmax))
        return torch.cat(outs)


@pytest.mark.parametrize("seed", range(6))
def test_attention_in_bfloat16_has_the_same_bits_in_any_chunks(seed, monkeypatch):
    sequence = Sequence(seed, 270, torch.bfloat16)
    whole = everywhere(monkeypatch, lambda: sequence.attend([270]))
    assert torch.equal(sequence.attend([1, 2, 5, 36, 37, 38, 255, 256, 257, 269, 270]), whole)
    assert 1e-4 < relative_error(whole, sequence.attend([270], reference)) < 0.006


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4])
def test_threads_that_share_a_long_sequence_give_the_bits_of_one(seed, dtype, monkeypatch):
    sequence = Sequence(seed, 1030, dtype)
    caches = []
    monkeypatch.setattr(cpu, "kv_cache", lambda *shape, new=cpu.kv_cache: caches.append(new(*shape)) or caches[-1])
    with native.using_threads(1):
        whole = sequence.attend([1030])
    for threads in (2, 4, 7):
        with native.using_threads(threads):
            assert torch.equal(sequence.attend([1023, 1024, 1025, 1028, 1029, 1030]), whole)
    is_long = sequence.softmax.window != 37
    assert [bool(cache.scores[:999].any()) for cache in caches] == [False, is_long, is_long, is_long]


@pytest.mark.parametrize("block_size", [5, 16])
def test_copied_blocks_of_a_bfloat16_cache_are_attended_alike(block_size):
    torch.manual_seed(0)
    cache = cpu.kv_cache(2, 2, 10, 6, block_size, torch.bfloat16)
    length = 2 * block_size + 1
    heads = [torch.randn(length, 2, 10) for _ in range(3)]

    def attend(rows, table):
        positions = torch.arange(length, dtype=torch.int32)[rows]
        metadata = AttentionMetadata(positions, torch.zeros_like(positions), torch.tensor(table, dtype=torch.int32))
        return cpu.attend(*(x[rows] for x in heads), None, cache, 1, metadata, Softmax(1))

    whole = attend(slice(None), [0, 1, 2])
    cache.copy_blocks([(0, 5), (1, 4)])
    assert torch.equal(attend(slice(-1, None), [5, 4, 3]), whole[-1:])
