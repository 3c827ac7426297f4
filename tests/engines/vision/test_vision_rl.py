"""Rollouts with images, and the trainer's pass over them."""

import pickle

import pytest
import torch
from peft import PeftModel
from support.tiny_qwen_vl import IMAGE_TOKEN, Reference
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import LoRARequest, SamplingParams, rl
from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.lazy import in_memory

heavy = pytest.mark.heavy
PARAMS = SamplingParams(n=2, max_tokens=4, ignore_eos=True, seed=0)
PROMPTS = [chat("Why?", picture(0, 57, 35), picture(1, 9, 20)), chat("Why not?")]


def trained_log_probs(trainer, rollouts, **options):
    """Those of the model's own tokens, which must have the rollouts' bits."""
    values = rl.log_probs(trainer, rollouts.prompt_tokens, rollouts.tokens, images=rollouts.images, **options)
    own = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)[rollouts.mask]
    assert torch.equal(own, rollouts.log_probs[rollouts.mask]) and len(own) >= 4 * len(values)
    return own


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", pytest.param("qwen3_5_moe", marks=heavy)])
def test_the_towers_gradients_are_transformers(qwen, kind):
    trainer, reference = rl.training_model(qwen(kind)), Reference(qwen(kind))
    with megaroll.attach(trainer, max_batch_tokens=11) as engine:
        rollouts = rl.rollout(engine, PROMPTS[:1], sampling_params=PARAMS)
        trained_log_probs(trainer, rollouts, recompute=kind == "qwen3_vl").sum().backward()
        for sample in rollouts.samples:
            reference.log_probs(
                sample.prompt_tokens, sample.tokens, reference.inputs(sample.prompt)[1]
            ).sum().backward()
        theirs = {
            f"vision_tower.{name}": in_memory(each.grad)
            for name, each in reference.model.model.visual.named_parameters()
        }
        for rule in hf_names.vision_rules(trainer.architecture.vision, 64):
            expected = rule.join(theirs).read()
            torch.testing.assert_close(
                trainer.get_parameter(rule.name).grad, expected, rtol=0, atol=1e-3 * expected.abs().max()
            )

        # The engine follows a step that changes only the tower.
        torch.optim.SGD(trainer.vision_model.parameters(), 0.01).step()
        later = rl.rollout(engine, PROMPTS[:1], sampling_params=PARAMS)
        trainer.zero_grad()
        trainer.vision_model.requires_grad_(False)
        trained_log_probs(trainer, later).sum().backward()
    assert all(
        (each.grad is None) == name.startswith("vision_")
        for name, each in trainer.named_parameters()
        if "experts" not in name
    )


@pytest.mark.parametrize(
    ("kind", "compute_dtype"),
    [
        ("qwen3_vl", "auto"),
        *(pytest.param(*each, marks=heavy) for each in [("qwen2_5_vl", "bfloat16"), ("idefics3", "auto")]),
    ],
)
def test_an_environment_returns_images(qwen, tiny_vlm_folder, tmp_path, kind, compute_dtype):
    trainer = rl.training_model(qwen(kind) if "qwen" in kind else tiny_vlm_folder(kind), compute_dtype=compute_dtype)
    path = tmp_path / "screen.png"

    def environment(sample):
        screen = picture(sample.tokens[-1], 30, 17)
        screen.save(path)  # each call writes over the last one's
        return [screen, chat("And now?", path), None][len(sample.turns) - 1]

    with megaroll.attach(trainer, block_size=4) as engine:
        rollouts = rl.rollout(engine, PROMPTS, sampling_params=PARAMS, environment=environment)
        damaged = rl.rollout(engine, PROMPTS[1:], sampling_params=PARAMS, environment=lambda _: chat("Look.", b"noise"))
    assert [len(each) for each in rollouts.images] == [4, 4, 2, 2] and all(
        each.num_cached_tokens for each in rollouts.samples
    )
    assert all("not an image" in sample.error for sample in damaged.samples)
    trained_log_probs(trainer, pickle.loads(pickle.dumps(rollouts)), max_batch_tokens=200)
    with pytest.raises(InvalidInputError, match="placeholders for 2 images"):
        rl.log_probs(trainer, rollouts.prompt_tokens[:1], rollouts.tokens[:1], images=[rollouts.images[0][:2]])

    if kind == "qwen3_vl":
        sample, reference = rollouts.samples[0], Reference(qwen(kind))
        screens = [
            picture(sample.tokens[at - 1], 30, 17)
            for at in range(1, len(sample.mask))
            if sample.mask[at - 1] > sample.mask[at]
        ]
        pixels = reference.inputs(chat("", *sample.images[:2], *screens))[1]
        expected = reference.log_probs(sample.prompt_tokens, sample.tokens, pixels)[sample.mask]
        assert IMAGE_TOKEN in sample.tokens
        torch.testing.assert_close(torch.tensor(sample.log_probs)[sample.mask], expected, atol=1e-4, rtol=0)


@heavy
def test_a_trained_adapter_is_one_that_peft_reads(qwen, tmp_path):
    folder = qwen("qwen2_5_vl")
    trainer = rl.training_model(folder)
    adapter = rl.add_lora(trainer, rank=2)
    with megaroll.attach(trainer) as engine:
        trained_log_probs(trainer, rl.rollout(engine, PROMPTS, sampling_params=PARAMS)).sum().backward()
        torch.optim.SGD(adapter.parameters(), 0.02).step()
        rollouts = rl.rollout(engine, PROMPTS, sampling_params=PARAMS)
        trained_log_probs(trainer, rollouts)
    saved, sample, reference = rl.save_checkpoint(trainer, tmp_path, 1), rollouts.samples[0], Reference(folder)
    arguments = sample.prompt_tokens, sample.tokens, reference.inputs(sample.prompt)[1]
    assert sample.log_probs != pytest.approx(reference.log_probs(*arguments).tolist(), abs=1e-2)
    reference.model = PeftModel.from_pretrained(reference.model, saved)
    assert sample.log_probs == pytest.approx(reference.log_probs(*arguments).tolist(), abs=1e-4)
    with megaroll.load(folder) as engine:
        (scored,) = engine.score([sample.prompt], [sample.tokens], lora=LoRARequest("tuned", 1, saved))
    assert scored.generated_log_probs == pytest.approx(sample.log_probs, abs=1e-4)
