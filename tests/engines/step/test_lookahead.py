"""Launching steps early under heavy traffic. The CPU's kernels do the GPU's work, so that there can be many steps."""

import random

import pytest
from support import forked, running_ahead
from support.results import bits, mixed_requests, random_prompt
from support.running_ahead import AheadStage

import megaroll
from megaroll import Regex, SamplingParams
from megaroll.engines.step import runner


@pytest.fixture
def run(new_engine, monkeypatch):
    """The results' bits, the batches that the stage got, and the engine."""

    def run(prompts, params, ahead=True, **options):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "new_stage", AheadStage)
            patch.setattr(AheadStage, "runs_ahead", ahead)
            engine = new_engine(**{"speculation": False} | options)
        results = engine.generate(prompts, sampling_params=params)
        assert not engine._driver.loop.runner._outputs
        return bits(results), engine._driver.loop.runner.stage.batches, engine

    return run


def sizes(batches):
    return [len(batch.tokens) for batch in batches]


@pytest.mark.parametrize(
    "options",
    [{}, {"max_batch_size": 4, "block_size": 1}, {"kv_cache_tokens": 160, "block_size": 4}, {"policy": "lpm"}],
    ids=str,
)
def test_it_changes_no_bit_and_leaks_no_block(new_engine, run, options):
    prompts, params = mixed_requests(31, max_tokens=40, repetition_penalty=1.0, presence_penalty=0.0)
    found, batches, engine = run(prompts, params, **options)
    assert found == bits(new_engine().generate(prompts, sampling_params=params))
    assert sum(bool(batch.feed) for batch in batches) > len(batches) / 2
    assert engine.scheduler.num_preemptions or "kv_cache_tokens" not in options


@pytest.mark.parametrize("speculation", [False, True])
def test_steps_that_need_the_host_mix_with_those_that_do_not(new_engine, run, speculation):
    prompts, params = mixed_requests(19)
    params[7] = SamplingParams(seed=1, max_tokens=9, structured_output=Regex("[a-f]+"))
    params[9] = SamplingParams(seed=1, max_tokens=5, logits_processor=lambda _, logits: logits.neg_())
    found, _, _ = run(prompts, params, max_batch_size=12, max_batch_tokens=40, speculation=speculation)
    assert found == bits(new_engine().generate(prompts, sampling_params=params))


def test_prompts_that_fill_a_step_exactly_do_not_starve_the_batch(run):
    rng = random.Random(0)
    prompts = [random_prompt(rng, 16, 16) for _ in range(32)]
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=0)
    _, batches, _ = run(prompts, params, max_batch_tokens=64)
    assert sizes(batches) == sizes(run(prompts, params, ahead=False, max_batch_tokens=64)[1])
    assert max(len(batch.feed) for batch in batches) == 32


@pytest.mark.parametrize("seed", range(8))
def test_the_steps_are_those_of_the_scheduler_alone(run, seed):
    """Every length is known beforehand here. A stop token is seen a step late, and so is the slot that it frees."""
    rng = random.Random(seed)
    options = {
        "max_batch_size": rng.choice([3, 8, 64]),
        "max_batch_tokens": rng.choice([8, 16, 32]),
        "kv_cache_tokens": rng.choice([96, 2048]),
        "block_size": rng.choice([1, 4, 16]),
        "policy": rng.choice(["fcfs", "lpm"]),
        "speculation": seed == 0,
    }
    prompts = [random_prompt(rng, *rng.choice([(8, 8), (16, 16), (1, 30)])) for _ in range(12)]
    params = [
        SamplingParams(max_tokens=rng.randint(1, 30), n=rng.choice([1, 1, 3]), ignore_eos=True, seed=0) for _ in prompts
    ]
    (found, batches, _), (expected, plain, _) = (run(prompts, params, ahead, **options) for ahead in (True, False))
    assert found == expected and sizes(batches) == sizes(plain)
    assert any(batch.feed for batch in batches) or options["speculation"]


def test_each_entry_of_a_block_table_is_sent_once(run):
    prompts = [[index] * 9 for index in range(5)]
    _, batches, _ = run(prompts, SamplingParams(max_tokens=32, ignore_eos=True), block_size=4)
    assert sum(len(batch.tables) for batch in batches) == 5 * (9 + 31) // 4


def test_routed_experts_run_ahead(tiny, monkeypatch):
    prompts = [[1, 2, 3], [4]]
    params = [SamplingParams(seed=0, max_tokens=count, routed_experts=True, ignore_eos=True) for count in (3, 8)]
    found = []
    for new_stage in (runner.new_stage, AheadStage):
        monkeypatch.setattr(runner, "new_stage", new_stage)
        with megaroll.load(tiny("qwen3_moe"), kv_cache_tokens=256) as engine:
            found.append([result.routed_experts for result in engine.generate(prompts, sampling_params=params)])
            stage = engine._driver.loop.runner.stage
    assert found[0] == found[1] and found[0][1]
    assert sum(bool(batch.feed) for batch in stage.batches) == 6  # all but the prefill and the step after it


@pytest.mark.heavy
def test_replicas_that_share_experts_run_ahead_together(tiny, tmp_path):
    folder = str(tiny("qwen3_moe"))
    layouts = {2: {"expert_parallel": 2}, 4: {"expert_parallel": 2, "tensor_parallel": 2}}
    jobs = {world: (world, running_ahead.on_layout, folder, layout) for world, layout in layouts.items()}
    *expected, _ = running_ahead.on_layout(folder, {})
    for ranks in forked.run(tmp_path, jobs).values():
        assert all(found == expected and share_ahead > 0.6 for *found, share_ahead in ranks)
