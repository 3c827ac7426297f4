"""The Triton kernels against plain torch, and against themselves in other batches, bit for bit."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.kernel_cases import CASES, normals
from support.triton_interpreter import INTERPRETING
from torch.utils._pytree import tree_map_only

from megaroll.ops import reference, sampler_types
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import Activation, AttentionMetadata, CosSin, Norm, Softmax
from megaroll.ops.reference import PlainMatrix

pytest.importorskip("triton")
from megaroll.ops.cuda import attention, cache, products, work_lists

pytestmark = pytest.mark.gpu
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}


class OnDevice:
    """Kernels that take their inputs from the host."""

    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        kernel = getattr(kernels_for(self.device), name)
        if not callable(kernel):
            return kernel
        return lambda *args: kernel(*tree_map_only(torch.Tensor, lambda x: x.to(self.device), args))


def assert_close(ours, theirs, dtype=torch.float32):
    ours, theirs = (torch.as_tensor(each).cpu().float() for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def on(device, dtype, seed=0):
    normal = normals(seed)
    return lambda *shape: normal(*shape).to(device, dtype)


@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(device, case):
    if INTERPRETING and case in ("grouped attention", "window", "many heads", "latent in odd blocks"):
        pytest.skip("slow to interpret; the tests below cover the same code")
    for ours, theirs in zip(CASES[case](OnDevice(device)), CASES[case](reference), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leaves", [1, 8])
def test_a_product_has_the_same_bits_in_any_batch(device, dtype, leaves):
    kernels, normal = kernels_for(device), on(device, dtype)
    rows, outputs, inputs = (130, 72, 320) if INTERPRETING else (4200, 6144, 4096)
    x, matrix = normal(rows, inputs), PlainMatrix(normal(outputs, inputs) / inputs**0.5)
    whole = kernels.linear(x, matrix, None, leaves, True)
    assert_close(whole, x.double() @ matrix.weight.double().T, torch.float16)
    for count in (1, 17, 40) if INTERPRETING else (1, 17, 40, 65, 200, 1000):
        assert torch.equal(kernels.linear(x[-count:], matrix, None, leaves, True), whole[-count:])
    assert torch.equal(kernels.linear(x[:1], matrix, None, leaves), whole[:1].to(dtype))


@pytest.mark.parametrize("inputs", [8 * 40, 8 * 128])
def test_shards_of_a_product_give_the_same_bits(device, inputs):
    kernels, normal = kernels_for(device), on(device, torch.bfloat16)
    x, weight = normal(3, inputs), normal(48, inputs)
    whole = kernels.linear(x, PlainMatrix(weight), None, 8, True)
    for ranks in (2, 4, 8):
        shards = zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
        parts = [kernels.linear(part, PlainMatrix(own.contiguous()), None, 8 // ranks, True) for part, own in shards]
        while len(parts) > 1:
            parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
        assert torch.equal(parts[0], whole)
    assert torch.equal(kernels.linear(x, PlainMatrix(weight[24:])), kernels.linear(x, PlainMatrix(weight))[:, 24:])


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [(torch.bfloat16, Activation("quick_gelu", True, 3.0, 1.0)), (torch.float16, Activation("gelu"))],
)
def test_grouped_experts_have_the_bits_of_each_alone(device, dtype, activation):
    kernels, normal, counts = kernels_for(device), on(device, dtype), [0, 37, 1, 0, 2]
    x, scales = normal(sum(counts), 48), normal(sum(counts)).float()
    weights, biases = [normal(80, 48) / 4 for _ in counts], [normal(80) for _ in counts]
    routed = products.Routed(torch.tensor(counts, device=device), scales)
    stacks = products.Stack(weights), products.Stack(biases)
    grouped = products.multiply(x, *stacks, dtype=dtype, activation=activation, routed=routed)[0]
    each = zip(x.split(counts), weights, biases, strict=True)
    alone = torch.cat([kernels.linear(rows, PlainMatrix(weight)) + bias for rows, weight, bias in each])
    assert torch.equal(grouped, (kernels.activate(alone, activation) * scales[:, None]).to(dtype))
    assert_close(kernels.activate(alone, activation), reference.activate(alone.float(), activation), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_has_the_same_bits_in_any_batch(device, dtype):
    kernels, normal = kernels_for(device), on(device, dtype)
    for width in (24, 4096):
        x, norm = normal(5, width), Norm(normal(width), normal(width), 1e-5, True)
        whole = kernels.normalize(x, norm)
        assert_close(whole, reference.normalize(x.float(), norm), dtype)
        assert torch.equal(kernels.normalize(x[3:4], norm), whole[3:4])


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "window", "sinks"),
    [(torch.bfloat16, 3, 128, None, False), (torch.float16, 1, 40, 100, True), (torch.float32, 18, 8, 5, True)]
    + [(torch.bfloat16, 8, 64, 128, True), (torch.bfloat16, 2, 256, None, False)] * (not INTERPRETING),
)
def test_attention_has_the_same_bits_however_it_is_cut(device, dtype, heads, size, window, sinks):
    normal, block_size = on(device, dtype), 16
    length = 2100 if not INTERPRETING else 12 if dtype == torch.float32 else work_lists.SHORT_SPLIT + 9
    groups, blocks = 1 if INTERPRETING else 2, -(-length // block_size)
    queries, keys, values = (
        normal(length, groups, heads, size),
        normal(length, groups, size),
        normal(length, groups, size),
    )
    angles = normal(length, size // 4).float() * 3
    cos_sin = CosSin(torch.stack([angles.cos(), angles.sin()], 1))
    softmax = Softmax(size**-0.5, window, normal(groups * heads) if sinks else None)
    table = torch.tensor(random.Random(0).sample(range(blocks), blocks), dtype=torch.int32, device=device)

    def metadata(positions):
        positions = torch.tensor(positions, dtype=torch.int32, device=device)
        return AttentionMetadata(positions, torch.zeros_like(positions), table)

    stored, everything = (
        kernels_for(device).kv_cache(1, groups, size, blocks, block_size, dtype),
        metadata(range(length)),
    )
    stored.blocks.fill_(torch.nan)  # as unwritten memory may be
    rotated = cache.store(queries, keys, values, cos_sin, stored, 0, everything)

    def attend(positions, programs=None):
        step = work_lists.Step(np.array(positions), np.zeros(len(positions), int), table.cpu().numpy(), block_size)
        lists = (
            {} if programs is None else planned(work_lists.Shape(groups, heads, size, window, dtype), step, programs)
        )
        return attention.attend_stored(rotated[positions], stored, 0, metadata(positions), softmax, lists)

    def planned(shape, step, programs):
        return {shape: work_list(shape, step, programs, device)[0]}

    whole = attend(list(range(length)))
    inputs = (queries.flatten(1, 2), keys, values, cos_sin, everything, softmax)
    *heads_in, rotations_in, places_in, softmax_in = tree_map_only(
        torch.Tensor, lambda x: x.cpu().float() if x.is_floating_point() else x.cpu(), inputs
    )
    plain = reference.kv_cache(1, groups, size, blocks, block_size, torch.float32)
    assert_close(whole.flatten(1, 2), reference.attend(*heads_in, rotations_in, plain, 0, places_in, softmax_in), dtype)
    mixed = [length - 1, 0, *range(length // 2 - 6, length // 2 + 3), length - 3]
    for programs in (1, 1000):
        assert torch.equal(attend(mixed, programs), whole[mixed])


@pytest.mark.parametrize(("window", "block_size"), [(None, 16), (700, 24)])
def test_samples_that_share_long_splits_have_the_bits_of_each_alone(device, window, block_size):
    normal, shape = on(device, torch.bfloat16), work_lists.Shape(1, 2, 16, window, torch.bfloat16)
    prompt_blocks = (work_lists.LONG_FROM + work_lists.LONG_SPLIT) // block_size
    tables = np.array([[*range(prompt_blocks), prompt_blocks + sample] for sample in range(2)], np.int32)
    positions = np.array([prompt_blocks * block_size + 9, prompt_blocks * block_size], np.int32)
    step = work_lists.Step(positions, np.array([0, tables.shape[1]], np.int32), tables.ravel(), block_size)
    stored = kernels_for(device).kv_cache(1, 1, 16, prompt_blocks + 2, block_size, torch.bfloat16)
    stored.blocks.copy_(normal(*stored.blocks.shape))
    queries, softmax = normal(2, 1, 2, 16), Softmax(0.5, window)
    metadata = AttentionMetadata(*(torch.from_numpy(each).to(device) for each in step[:3]))
    work, plan = work_list(shape, step, 1, device)
    together = attention.attend_stored(queries, stored, 0, metadata, softmax, {shape: work})
    assert sorted(plan.items[:, 1])[:3] == [1, 1, 2]
    assert torch.equal(together, attention.attend_stored(queries, stored, 0, metadata, softmax, {}))
    for query, ours, table, position in zip(queries.float(), together, tables, positions, strict=True):
        seen = stored.blocks[0, table.tolist(), 0].transpose(0, 1).flatten(1, 2)[:, : position + 1].float()
        keys, values = seen[:, -(window or 0) :]
        assert_close(ours, (query @ keys.T * softmax.scale).softmax(-1) @ values, torch.bfloat16)


def test_latent_attention_of_deepseeks_size_has_the_same_bits_however_it_is_cut(device):
    normal, heads, length = on(device, torch.bfloat16), 16, 3 if INTERPRETING else 2100
    table = np.arange(-(-length // 16), dtype=np.int32)[::-1].copy()
    stored = kernels_for(device).kv_cache(1, 1, 576, len(table), 16, torch.bfloat16, 512)
    queries, keys, softmax = normal(length, heads, 576), normal(length, 1, 576), Softmax(192**-0.5)

    def step_of(positions):
        step = work_lists.Step(np.array(positions, np.int32), np.zeros(len(positions), np.int32), table, 16)
        return step, AttentionMetadata(*(torch.from_numpy(each).to(device) for each in step[:3]))

    whole = attention.attend(queries, keys, keys, None, stored, 0, step_of(range(length))[1], softmax)
    scores = queries.float().transpose(0, 1) @ keys[:, 0].float().T * softmax.scale
    weights = (scores + torch.full_like(scores[0], -torch.inf).triu(1)).softmax(-1)
    assert_close(whole, (weights @ keys[:, 0, :512].float()).transpose(0, 1), torch.bfloat16)
    mixed, shape = [length - 1, 0, length // 2], work_lists.Shape(1, heads, 512, None, torch.bfloat16, 64)
    step, metadata = step_of(mixed)
    lists = {shape: work_list(shape, step, 1000, device)[0]}
    assert torch.equal(
        attention.attend_stored(queries[mixed, None], stored, 0, metadata, softmax, lists)[:, 0], whole[mixed]
    )


@pytest.mark.parametrize("latent_size", [0, 16])
def test_blocks_past_two_billion_values_are_found(device, latent_size, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)  # a CPU then commits none of it
    normal, num_blocks = on(device, torch.bfloat16), (1 << 31) // (16 * 32 * (1 if latent_size else 2)) + 1
    stored = kernels_for(device).kv_cache(1, 1, 32, num_blocks, 16, torch.bfloat16, latent_size)
    queries, keys, values = (normal(3, 1, 32) for _ in range(3))

    def attend(block):
        fields = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, 1, 2], [0, 0, 0], [block]))
        return attention.attend(queries, keys, values, None, stored, 0, AttentionMetadata(*fields), Softmax(0.2))

    assert torch.equal(attend(num_blocks - 1), attend(0))
    assert torch.equal(stored.blocks[0, -1, 0, 0, :3], keys[:, 0])


def work_list(shape, step, programs, device):
    """Planned for so many programs, and run on three."""
    rows = shape.tile_rows(is_prefill=False)
    plan = work_lists.plan(shape, step, rows, programs, 1000)
    return work_lists.WorkList(torch.from_numpy(plan.table()).to(device), rows, 3, 1000, len(plan.folds) + 1), plan


def test_blocks_are_copied_in_order(device):
    stored = kernels_for(device).kv_cache(2, 1, 6, 5, 3, torch.bfloat16)
    stored.blocks.copy_(torch.arange(5).view(5, 1, 1, 1, 1))
    stored.copy_blocks([(0, 1), (1, 2), (4, 0)])
    stored.copy_blocks([(2, 3)])
    assert stored.blocks[1, :, 0, 1, 2, 5].tolist() == [4, 0, 0, 0, 4]


def make_draws(*each):
    rows = np.zeros(len(each), sampler_types.SAMPLING_METADATA)
    rows["seed"], rows["temperature"], rows["top_p"] = np.arange(len(each)), 1, 1
    rows["edited_row"] = rows["target"] = sampler_types.NONE
    for row, fields in zip(rows, each, strict=True):
        for name, value in fields.items():
            row[name] = value
    return rows


def test_a_large_vocabulary_with_ties_is_sampled_as_by_the_reference(device):
    size = 17_000 if INTERPRETING else 128_256
    logits = (normals(0)(2, size) * 12).round() / 4
    logits[1, ::2] = -torch.inf
    filters = [{}, {"top_k": 300}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.5}, {"min_p": 0.01}, {"top_k": size - 1}]
    kinds = itertools.product([*filters, {"temperature": 0}, {"temperature": 1e-20, "mode": 0}], range(2))
    rows = make_draws(*({"row": row, "mode": 2, "num_top": 2} | fields for fields, row in kinds))
    kernels = OnDevice(device)
    together = kernels.sample(logits, rows, size, size)
    for ours, theirs in zip(together, reference.sample(logits, rows, size, size), strict=True):
        assert_close(ours, theirs)
    assert kernels.sample(logits, rows[5:6], size, size).log_probs[0] == together.log_probs[5]


def test_bad_logits_fail_their_own_draw(device):
    logits = normals(0)(4, 100)
    logits[0, 97], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    failures = [sampler_types.NOT_FINITE, sampler_types.NOT_FINITE, sampler_types.NOTHING_ALLOWED]
    for fields in ({"temperature": 0}, {"top_p": 0.5}, {"target": 5}):
        rows = make_draws(*(fields | {"row": row, "num_top": 1} for row in range(4)))
        *bad, good = OnDevice(device).sample(logits, rows, 100, 100).tokens.tolist()
        assert good >= 0 and bad == ([sampler_types.NOT_FINITE] * 3 if "target" in fields else failures)
