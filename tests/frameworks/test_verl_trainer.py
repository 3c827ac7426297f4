"""verl's own `main_ppo`, on a Ray cluster of two nodes."""

import json
import math
import subprocess
import sys

import pytest
from support import verl_jobs
from support.paths import ROOT
from support.tiny_hf import VOCAB_SIZE
from support.tiny_qwen_vl import save_tiny_qwen_vl
from support.tiny_vlm import picture
from support.verl_jobs import MEGATRON, ROLLOUT, train

import megaroll

TWO_NODES = {"trainer.nnodes": 2}
TOOLS = {
    f"{ROLLOUT}.agent.default_agent_loop": "tool_agent",
    f"{ROLLOUT}.multi_turn.enable": True,
    f"{ROLLOUT}.multi_turn.function_tool_path": ROOT / "tests/support/verl_tools.py",
    f"{ROLLOUT}.multi_turn.format": "any_text",
    f"{ROLLOUT}.multi_turn.max_assistant_turns": 3,
    "data.max_response_length": 128,
}


def assert_exact(steps, numbers=(1, 2)):
    assert list(steps) == list(numbers)
    for metrics in steps.values():
        assert metrics["training/rollout_probs_diff_valid"] == 1
        assert metrics["training/rollout_probs_diff_max"] == metrics["actor/ppo_kl"] == 0
        assert 0 < metrics["actor/grad_norm"] < math.inf
        assert 0 < metrics["actor/entropy"] < math.log(VOCAB_SIZE)
        assert metrics["training/off_policy/trajectory_staleness_worst/max"] == 0


def test_one_rank_with_a_reference_policy_saves_and_resumes(cluster, tiny, tmp_path):
    settings = {
        "actor_rollout_ref.actor.use_kl_loss": True,
        "actor_rollout_ref.actor.entropy_coeff": 0.01,
        "actor_rollout_ref.actor.optim.lr_warmup_steps": 4,
        "actor_rollout_ref.actor.optim.lr_warmup_init": 0.001,
        "actor_rollout_ref.actor.optim.lr_decay_steps": 8,
        "trainer.save_freq": 1,
        "trainer.max_actor_ckpt_to_keep": 1,
        "trainer.test_freq": 2,
    }
    steps = train(cluster, tmp_path, tiny(), settings)
    assert_exact(steps)
    assert steps[1]["actor/kl_loss"] == 0 < steps[2]["actor/kl_loss"]
    (saved,) = (tmp_path / "checkpoints").glob("*/actor")
    assert saved.parent.name == "global_step_2"

    # verl's greedy validation of the attached engine is that of the checkpoint, which any engine loads.
    with megaroll.load(saved) as engine:
        prompts = [verl_jobs.row(number)["prompt"] for number in range(6)]
        results = engine.generate(prompts, sampling_params=megaroll.SamplingParams.greedy(max_tokens=12))
    rewards = [verl_jobs.compute_score(result.generated_text) for result in results]
    (validated,) = (value for name, value in steps[2].items() if name.startswith("val-core"))
    assert validated == pytest.approx(sum(rewards) / 6)

    resumed = train(cluster, tmp_path, tiny(), settings | {"trainer.total_training_steps": 3})
    assert_exact(resumed, [3])
    assert resumed[3]["actor/kl_loss"] > 0
    assert [each["actor/lr"] for each in (steps | resumed).values()] == pytest.approx([0.0015, 0.002, 0.0025])


def test_dp_2_with_the_tool_loop(cluster, tiny, tmp_path):
    steps = train(cluster, tmp_path, tiny(), TWO_NODES | TOOLS)
    assert_exact(steps)
    assert all(metrics["training/num_turns/max"] == 6 for metrics in steps.values())


@pytest.mark.slow
def test_images_in_prompts_and_from_a_tool(cluster, tmp_path):
    for package in ("torchvision", "qwen_vl_utils"):  # verl's processor and its data set need them
        pytest.importorskip(package)
    model = save_tiny_qwen_vl("qwen3_vl", tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):  # verl looks for Qwen's end token
        (model / name).write_text((model / name).read_text().replace("<|end|>", "<|im_end|>"))
    rows = []
    for number in range(6):
        picture(number, 33 + 4 * number, 21).save(path := tmp_path / f"{number}.png")
        rows.append(verl_jobs.row(number, "<image>Why?", images=[{"bytes": path.read_bytes()}]))
    settings = TOOLS | {
        f"{ROLLOUT}.multi_turn.function_tool_path": ROOT / "tests/support/verl_image_tools.py",
        f"{ROLLOUT}.multi_turn.format": "always_look",
        "data.max_response_length": 192,
    }
    steps = train(cluster, tmp_path, model, settings, rows)
    assert_exact(steps)
    assert all(metrics["training/num_turns/max"] == 6 for metrics in steps.values())


def test_tp_2_with_dynamic_batches(cluster, tiny, tmp_path):
    settings = {
        f"{MEGATRON}.tensor_model_parallel_size": 2,
        f"{ROLLOUT}.tensor_model_parallel_size": 2,
        f"{ROLLOUT}.free_cache_engine": False,
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu": 128,
    }
    assert_exact(train(cluster, tmp_path, tiny(), TWO_NODES | settings))


def test_ep_2_with_routing_replay(cluster, tiny, tmp_path):
    settings = {
        f"{MEGATRON}.expert_model_parallel_size": 2,
        f"{MEGATRON}.router_replay.mode": "R3",
        f"{ROLLOUT}.enable_rollout_routing_replay": True,
    }
    assert_exact(train(cluster, tmp_path, tiny("qwen3_moe"), TWO_NODES | settings))


@pytest.mark.slow
def test_pp_2_with_an_adapter(cluster, tiny, tmp_path):
    settings = {
        f"{MEGATRON}.pipeline_model_parallel_size": 2,
        f"{ROLLOUT}.pipeline_model_parallel_size": 2,
        "actor_rollout_ref.model.lora.rank": 4,
        "actor_rollout_ref.actor.use_kl_loss": True,
    }
    steps = train(cluster, tmp_path, tiny(), TWO_NODES | settings)
    assert_exact(steps)
    assert steps[1]["actor/kl_loss"] == 0 < steps[2]["actor/kl_loss"]


@pytest.mark.slow
def test_a_copy_of_the_weights_in_another_layout(cluster, tiny, tmp_path):
    settings = {f"+{ROLLOUT}.engine_kwargs.megaroll.attach": False, f"{ROLLOUT}.tensor_model_parallel_size": 2}
    assert_exact(train(cluster, tmp_path, tiny(), TWO_NODES | settings))


def test_verls_megatron_engine_at_dp_2(cluster, tiny, tmp_path):
    settings = {"model_engine": "megaroll_megatron", "actor_rollout_ref.model.external_lib": "support.verl_megatron"}
    assert_exact(train(cluster, tmp_path, tiny(), TWO_NODES | settings))


@pytest.mark.slow
def test_the_colocated_async_trainer(cluster, tiny, tmp_path):
    settings = {"trainer.v1.trainer_mode": "colocate_async", "trainer.total_training_steps": 3}
    steps = train(cluster, tmp_path, tiny(), settings)
    # It samples a batch ahead, so its own measure shows a mismatch exactly where the versions say so.
    stale = [metrics["training/off_policy/trajectory_staleness_worst/max"] > 0 for metrics in steps.values()]
    assert [metrics["training/rollout_probs_diff_max"] > 0 for metrics in steps.values()] == stale
    assert any(stale) and not stale[0]


def test_the_separate_async_trainer_sends_shards_to_a_standalone_replica(cluster, tiny, tmp_path):
    settings = {
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": 1,
        "trainer.v1.separate_async.num_warmup_batches": 0,  # on policy, so that the replica must have every bit
        "trainer.total_training_steps": 3,
        "algorithm.rollout_correction.bypass_mode": True,
        f"{ROLLOUT}.nnodes": 1,
        f"{ROLLOUT}.checkpoint_engine.backend": "megaroll",
    }
    steps = train(cluster, tmp_path, tiny(), settings)
    assert list(steps) == [1, 2, 3]
    for metrics in steps.values():
        assert metrics["actor/ppo_kl"] == metrics["training/off_policy/trajectory_staleness_worst/max"] == 0
        assert metrics["actor/grad_norm"] > 0


@pytest.mark.slow
def test_the_examples_reward_rises(loopback_alone, tmp_path):
    """With fresh interpreters, its own Ray, and SmolLM2 from the hub's cache."""
    subprocess.run([sys.executable, ROOT / "scripts/examples/verl_grpo.py", "--output", tmp_path / "run"], check=True)
    steps = [json.loads(line)["data"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    rewards = [value for metrics in steps for name, value in metrics.items() if name.startswith("val-core")]
    assert rewards[-1] > rewards[0] + 0.3
    assert {metrics["training/rollout_probs_diff_max"] for metrics in steps[1:]} == {0}
