"""The training engines under verl's worker, beside transformers. None of this starts Ray."""

import json
import os
import queue
import socket
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import ray_cluster, tiny_qwen_vl, verl_ranks
from support.tiny_vlm import picture
from support.verl_jobs import MEGATRON, ROLLOUT, TIMEOUT, configured
from transformers import AutoModelForCausalLM, AutoProcessor, Qwen3VLProcessor
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tokenizer import build_multimodal_processor_inputs
from verl.workers.utils.losses import ppo_loss

import megaroll
from megaroll.frameworks.verl import rollout
from megaroll.frameworks.verl.messages import Generate

STOCK = {"model_engine": "megaroll_megatron", "actor_rollout_ref.model.external_lib": "support.verl_megatron"}


def job_environment(size):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(size)}


@pytest.fixture
def one_rank(monkeypatch):
    for name, value in (job_environment(1) | {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def reference_step(folder):
    """verl's loss on transformers' logits, over the whole batch at once."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = list(verl_ranks.samples())
    data = verl_ranks.batch(rows, dp_size=1, batch_num_tokens=sum(row["response_mask"].sum().item() for row in rows))
    outputs = {"log_probs": [], "entropy": []}
    for tokens in data["input_ids"].unbind():
        choices = torch.distributions.Categorical(logits=model(tokens[None]).logits[0] / verl_ranks.TEMPERATURE)
        outputs["log_probs"].append(choices.log_prob(tokens.roll(-1)))
        outputs["entropy"].append(choices.entropy())
    actor, _ = verl_ranks.actor_config(folder, {})
    loss, _ = ppo_loss(actor, {name: torch.cat(values) for name, values in outputs.items()}, data)
    loss.backward()
    return {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()}


def test_loss_and_gradient_are_those_of_transformers_on_two_ranks(forks, tiny):
    cases = [
        {},
        {f"{MEGATRON}.tensor_model_parallel_size": 2},
        {f"{MEGATRON}.pipeline_model_parallel_size": 2},
        {f"{MEGATRON}.override_transformer_config.recompute_granularity": "full"},
        STOCK,
        STOCK | {f"+{MEGATRON}.override_ddp_config.overlap_grad_reduce": True},
        STOCK | {f"+{MEGATRON}.override_transformer_config.calculate_per_token_loss": True},
    ]
    command = [*forks, verl_ranks.__file__, tiny(), json.dumps(cases)]
    environment = os.environ | ray_cluster.ENVIRONMENT | job_environment(2)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    other = subprocess.Popen(command, env=environment | {"RANK": "1"}, stdout=subprocess.DEVNULL)
    try:
        done = subprocess.run(command, env=environment | {"RANK": "0"}, timeout=TIMEOUT, **pipes)
    finally:
        other.kill()
        other.wait()
    assert done.returncode == 0, done.stdout[-6000:]
    results = json.loads(done.stdout.rpartition("results ")[2].splitlines()[0])
    assert results == [pytest.approx(reference_step(tiny()), rel=1e-4)] * len(cases)


def test_the_trainer_replays_the_routing_that_it_is_given(one_rank, tiny):
    folder = tiny("qwen3_moe")
    worker = verl_ranks.new_worker(folder, {})
    row = next(verl_ranks.samples())
    length = len(row["prompts"]) + len(row["responses"])

    def scores(routes, replay=True):
        data = verl_ranks.batch([row | routes] * 2, enable_routing_replay=replay, compute_loss=False)
        return worker.infer_batch(data)["log_probs"][0][len(row["prompts"]) - 1 : -1]

    fixed = torch.tensor([1, 4, 6], dtype=torch.int16).expand(length, 2, 3)
    pair = [row["prompts"].tolist()], [row["responses"].tolist()]
    expected = megaroll.rl.log_probs(worker.engine.module, *pair, temperature=0.7, routed_experts=[fixed])[0]
    own = scores({"routed_experts": fixed}, replay=False)
    assert scores({"routed_experts": fixed}).equal(expected) and not expected.equal(own)
    assert scores({"routed_experts": fixed * 0}).equal(own)  # as in the samples with which verl pads a batch
    with pytest.raises(megaroll.MegarollError, match="enable_rollout_routing_replay"):
        scores({})


def test_whole_tensors_for_verls_own_checkpoint_engines(one_rank, tiny):
    pairs, _ = verl_ranks.new_worker(tiny(), {}).engine.get_per_tensor_param()
    with megaroll.load(tiny()) as same, megaroll.load(tiny(seed=1)) as other:
        other.update_weights(pair for pair in pairs)
        expected, found = (engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs for engine in (same, other))
    assert found == expected


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (f"{MEGATRON}.param_offload", True, "param_offload"),
        (f"{MEGATRON}.context_parallel_size", 2, "context parallelism"),
        (f"{MEGATRON}.router_replay.mode", "R2", "R3"),
        (f"{MEGATRON}.tensor_model_parallel_size", 2, "world size"),
        ("actor_rollout_ref.actor.optim.optimizer", "muon", "muon"),
        ("actor_rollout_ref.actor.checkpoint.save_contents", "[model,hf_model]", "hf_model"),
        (f"{ROLLOUT}.full_determinism", True, "full_determinism"),
        (f"{ROLLOUT}.logprobs_mode", "raw_logits", "logprobs_mode"),
        (f"{ROLLOUT}.quantization", "fp8", "quantization"),
        (f"{ROLLOUT}.tensor_model_parallel_size", 2, "set it to 1"),
        (f"+{ROLLOUT}.engine_kwargs.megaroll.swap_space", 4, "swap_space"),
    ],
)
def test_settings_are_refused_by_name(one_rank, tiny, key, value, cause):
    config = configured(tiny(), {key: value}).actor_rollout_ref
    with pytest.raises(Exception, match=cause) as caught:
        trainer = verl_ranks.new_worker(tiny(), {key: value}).engine
        adapter = rollout.Rollout(omega_conf_to_dataclass(config.rollout), trainer.model_config, None)
        adapter.trainer = trainer
        adapter.start()
    assert isinstance(caught.value, megaroll.MegarollError) or isinstance(
        caught.value.__cause__, megaroll.MegarollError
    )


def test_images_reach_the_engine_and_the_training_pass(one_rank, tmp_path):
    folder = tiny_qwen_vl.save_tiny_qwen_vl("qwen3_vl", tmp_path)
    reference = tiny_qwen_vl.Reference(folder)
    worker = verl_ranks.new_worker(folder, {})
    model_config = worker.engine.model_config
    # The whole processor needs torchvision. This option shows that the engine follows verl's processor, not its own.
    model_config.processor = SimpleNamespace(image_processor=reference.images, image_token_id=tiny_qwen_vl.IMAGE_TOKEN)
    options = {"image_std": [0.5, 0.5, 0.5]}
    adapter = rollout.Rollout(configured(folder, {}).actor_rollout_ref.rollout, model_config, None)
    adapter.trainer = worker.engine
    adapter.start()
    results = queue.SimpleQueue()
    adapter.connect(SimpleNamespace(deliver=SimpleNamespace(remote=results.put)))
    rows, outputs, inputs = [], [], []
    # In the last sample the response holds the image, as when a tool returns one.
    for images, start in (([picture(0), picture(1)], None), ([], None), ([picture(2)], None), ([picture(2)], 1)):
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": "The sky is"}]
        prompt, pixels = reference.inputs([{"role": "user", "content": parts}], **options)
        params = {"temperature": verl_ranks.TEMPERATURE, "logprobs": True}
        assert adapter.submit([Generate(0, prompt, params, images or None, options)]) == []
        ((_, output),) = results.get(timeout=TIMEOUT)
        head, response = torch.tensor(prompt + output.token_ids).tensor_split([start or len(prompt)])
        rows.append({"prompts": head, "responses": response, "response_mask": response >= 0})
        outputs.append(output)
        inputs.append(pixels)
    adapter.sleep()
    data = verl_ranks.batch(rows, compute_loss=False)
    tu.assign_non_tensor_stack(data, "multi_modal_inputs", inputs)
    for scores, output in zip(worker.infer_batch(data)["log_probs"].unbind(), outputs, strict=True):
        assert scores[-len(output.token_ids) - 1 : -1].tolist() == output.log_probs


def test_verls_processor_takes_the_text_that_its_agent_loop_gives_it(tmp_path, monkeypatch):
    """That text has no placeholders. The processor has no part for video here, since that needs torchvision."""
    folder = tiny_qwen_vl.save_tiny_qwen_vl("qwen3_vl", tmp_path)
    reference = tiny_qwen_vl.Reference(folder)
    monkeypatch.setattr(Qwen3VLProcessor, "check_argument_for_proper_class", lambda *_: None)
    theirs = Qwen3VLProcessor(reference.images, reference.tokenizer)
    monkeypatch.setattr(AutoProcessor, "from_pretrained", lambda *_, **__: theirs)
    processor = omega_conf_to_dataclass(configured(folder, {}).actor_rollout_ref.model).processor
    inputs = build_multimodal_processor_inputs(processor, text=["Why?"], images=[picture(0)])
    assert inputs["pixel_values"].equal(reference.images(picture(0), return_tensors="pt").pixel_values)
