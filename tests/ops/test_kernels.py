"""The native kernels against plain torch, and every instruction set against the others, bit for bit."""

import random

import numpy as np
import pytest
import torch
from support.kernel_cases import CASES

from megaroll.base.errors import InvalidInputError
from megaroll.ops import cpu, native, reference, sampler_types
from megaroll.ops.interface import Activation
from megaroll.ops.program import Program, Rows


def as_bits(values):
    return [np.nan_to_num(np.asarray(value), nan=-7).tobytes() for value in values]


@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case):
    for ours, theirs in zip(CASES[case](cpu), CASES[case](reference), strict=True):
        torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(theirs), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_bits_depend_on_neither_instruction_set_nor_threads(case, monkeypatch):
    found = []
    for name, threads in [*((name, 2) for name in native.available()), ("", 1), ("", 3)]:
        monkeypatch.setenv(native.VARIABLE, name)
        with native.using_threads(threads):
            found.append(as_bits(CASES[case](cpu)))
    assert all(other == found[0] for other in found[1:])


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(native.VARIABLE, "mmx")
    with pytest.raises(InvalidInputError, match="portable"):
        native.chosen()


def packed(weight, gated=False):
    matrix = cpu.empty_matrix(*weight.shape, weight.dtype, gated)
    matrix.write(0, weight)
    return matrix


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_has_the_same_bits_in_any_batch(dtype):
    torch.manual_seed(0)
    x, matrix = torch.randn(600, 1096), packed(torch.randn(75, 1096).to(dtype))
    for leaves in (1, 8):
        whole = cpu.linear(x, matrix, leaves=leaves)
        for rows in (*range(1, 15), 25, 64, 265):
            assert torch.equal(cpu.linear(x[-rows:], matrix, leaves=leaves), whole[-rows:])


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_partial_sums_of_ranks_add_up_to_the_same_bits(ranks):
    torch.manual_seed(0)
    x, weight = torch.randn(9, 8 * 37), torch.randn(20, 8 * 37)
    shards = zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
    parts = [cpu.linear(part, packed(columns), leaves=8 // ranks) for part, columns in shards]
    while len(parts) > 1:
        parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    assert torch.equal(parts[0], cpu.linear(x, packed(weight), leaves=8))


@pytest.mark.parametrize("gated", [False, True])
def test_a_fused_product_has_the_bits_of_its_parts(gated):
    torch.manual_seed(0)
    x, matrix, bias = torch.randn(31, 50), packed(torch.randn(74, 50), gated), torch.randn(74)
    activation = Activation("gelu", gated)
    out = torch.randn(31, 37 if gated else 74)
    expected = out + cpu.activate(cpu.linear(x, matrix, bias), activation)
    program = Program()
    program.linear(Rows(31), x, matrix, out, bias=bias, activation=activation, residual=out)
    program.run()
    assert torch.equal(out, expected)


def test_philox_matches_its_published_vector():
    assert reference.uniform(0, 0, 0) == (0x6627E8D5E169C58D >> 11) / 2**53


def draws_over_seeds(count, **fields):
    rows = np.zeros(count, sampler_types.SAMPLING_METADATA)
    rows["seed"], rows["temperature"], rows["top_p"] = np.arange(count), 1, 1
    rows["edited_row"] = rows["target"] = sampler_types.NONE
    for name, value in fields.items():
        rows[name] = value
    return rows


@pytest.mark.parametrize("varying", ["seed", "sample", "position"])
def test_each_part_of_the_key_gives_independent_draws(varying):
    rows = draws_over_seeds(20_000, **{"seed": 5, varying: np.arange(20_000)})
    tokens = cpu.sample(torch.zeros(1, 4), rows, 4, 4).tokens
    pairs = np.bincount(tokens[:-1] * 4 + tokens[1:], minlength=16) / len(tokens)
    assert np.abs(pairs - 1 / 16).max() < 0.008


def test_bad_logits_fail_their_own_draw():
    logits = torch.randn(4, 100, generator=torch.Generator().manual_seed(0))
    logits[0, 97], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    for temperature in (0, 1):
        tokens = cpu.sample(logits, draws_over_seeds(4, row=np.arange(4), temperature=temperature), 100, 100).tokens
        assert (
            tokens[:3].tolist() == [sampler_types.NOT_FINITE, sampler_types.NOT_FINITE, sampler_types.NOTHING_ALLOWED]
            and tokens[3] >= 0
        )


def test_greedy_takes_the_lowest_id_of_a_tie():
    rng = random.Random(0)
    for size in (5, 700, 5000):
        logits, tied = torch.zeros(1, size), rng.sample(range(size), 3)
        logits[0, tied] = 1
        assert cpu.sample(logits, draws_over_seeds(1, temperature=0), size, size).tokens[0] == min(tied)


@pytest.mark.parametrize("count", [9, 500, 3000])  # from a heap, by sorting, and more than are allowed
def test_the_likeliest_tokens_rank_by_logit_and_then_by_id(count):
    logits = (torch.randn(1, 3000, generator=torch.Generator().manual_seed(0)) * 4).round() / 3  # with both zeros
    logits[0, ::7] = -torch.inf
    expected = logits[0].argsort(descending=True, stable=True)[: min(count, int(logits.isfinite().sum()))].tolist()
    found = cpu.sample(logits, draws_over_seeds(1, num_top=count), 3000, 3000).top_tokens[0].tolist()
    assert found == expected + [-1] * (count - len(expected))
