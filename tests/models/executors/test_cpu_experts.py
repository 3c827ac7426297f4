"""The native experts have the bits of `ExpertLayer.forward`, which the checkpoints' tests hold to Megatron's."""

import random
from dataclasses import replace

import pytest
import torch
from support import forked, shared_memory_ranks
from support.new_blocks import build, engine_of, with_random_tensors
from support.results import bits

from megaroll import SamplingParams
from megaroll.models.architecture import Experts
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.stages import factory

ROUTER = "decoder.layers.0.mlp.router.weight"


def random_changes(rng):
    num_groups = rng.choice([None, None, 3, 4])
    num_experts = (num_groups or 1) * rng.randint(1, 5 if num_groups else 37)
    group_topk = num_groups and rng.randint(1, num_groups)
    topk = group_topk * rng.randint(1, num_experts // num_groups) if num_groups else rng.randint(1, min(num_experts, 9))
    score_function = rng.choice(["softmax", "sigmoid"])
    has_biases = rng.random() < 0.3
    shared = rng.choice([None, 24])
    experts = Experts(
        num_experts=num_experts,
        topk=topk,
        ffn_hidden_size=rng.choice([5, 16, 44, 200]),
        layers=(0, 1),
        score_function=score_function,
        pre_softmax=rng.random() < 0.5,
        expert_bias=score_function == "sigmoid" and rng.random() < 0.7,
        scaling_factor=rng.choice([None, 2.3]),
        num_groups=num_groups,
        group_topk=group_topk,
        shared_ffn_hidden_size=None if has_biases else shared,
        shared_gate=bool(shared) and not has_biases and rng.random() < 0.6,
    )
    return {
        "experts": experts,
        "add_bias_linear": has_biases,
        "activation": rng.choice(["silu", "quick_gelu", "squared_relu"]),
        "gated_linear_unit": rng.random() < 0.7,
        "dtype": rng.choice([torch.float32, torch.bfloat16, torch.float16]),
    }


def results(model, prompts, **options):
    params = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, prompt_logprobs=True, routed_experts=True)
    with engine_of(model, **options) as engine:
        found = engine.generate(prompts, sampling_params=params)
    return bits(found), [result.routed_experts for result in found], [result.error for result in found]


@pytest.mark.parametrize("seed", range(24))
def test_random_routers_and_experts(tiny, monkeypatch, seed):
    rng = random.Random(seed)
    checkpoint, tensors = with_random_tensors(tiny(), seed, **random_changes(rng))
    if seed % 3 == 0:  # equal scores, of which the lower expert wins
        tensors[ROUTER][1::2] = tensors[ROUTER][0].clone()
    model = build(checkpoint, dtype=None)
    prompts = [rng.choices(range(300), k=length) for length in (1, 9, rng.choice([30, 240]))]
    with monkeypatch.context() as patch:
        patch.setattr(ExpertLayer, "forward", None)
        native = results(model, prompts, num_threads=rng.choice([1, 2, 3]))
    monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
    assert native == results(model, prompts) and native[2] == [None] * 3


@pytest.mark.parametrize(
    ("tp", "ep", "seeds"),
    [(1, 2, 4), pytest.param(2, 2, 4, marks=pytest.mark.heavy), pytest.param(1, 3, 4, marks=pytest.mark.heavy)],
)
def test_random_experts_on_several_ranks(tiny, tmp_path, tp, ep, seeds):
    jobs = {}
    expected = {}
    for seed in range(seeds):
        changes = random_changes(random.Random(seed + 10 * ep)) | {"add_bias_linear": seed % 2 == 1}
        experts = changes["experts"]
        sizes = {"num_experts": ep * experts.num_experts, "ffn_hidden_size": tp * experts.ffn_hidden_size}
        unshared = {"shared_ffn_hidden_size": None, "shared_gate": False} if changes["add_bias_linear"] else {}
        changes["experts"] = replace(experts, **sizes, **unshared)
        job = shared_memory_ranks.random_experts, tiny(), seed, changes
        jobs[seed] = tp * ep, *job, {"tensor_parallel": tp, "expert_parallel": ep}
        expected[seed] = [job[0](*job[1:], {})] * (tp * ep)
    assert forked.run(tmp_path, jobs) == expected


@pytest.mark.parametrize("scoring", [{}, {"pre_softmax": True}, {"score_function": "sigmoid"}])
def test_a_router_with_one_nan_fails_the_request(tiny, scoring):
    experts = Experts(num_experts=8, topk=2, ffn_hidden_size=16, layers=(0,), **scoring)
    checkpoint, tensors = with_random_tensors(tiny(), experts=experts)
    tensors[ROUTER][5, 0] = torch.nan
    (error,) = results(build(checkpoint), [[1, 2, 3]])[2]
    assert "NaN" in error
