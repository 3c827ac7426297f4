"""Granite's multipliers reach every way to run a model. test_huggingface.py compares the families with transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import forked, new_blocks
from support.checkpoint_runs import greedy, our_warnings
from support.lora import peft_log_probs, save_peft
from support.new_blocks import sample, training_log_probs
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import LoRARequest, SamplingParams, rl
from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.stages import factory


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("granitemoe")


@pytest.fixture(scope="module")
def samples(folder):
    with megaroll.load(folder, device="cpu") as engine:
        return sample(engine)


def test_the_autograd_executor_and_the_training_pass_have_the_same_bits(folder, samples, monkeypatch):
    model = rl.training_model(folder, device="cpu")
    assert [each.tolist() for each in training_log_probs(model, samples)] == [values for _, _, values in samples]
    with megaroll.attach(model, kv_cache_tokens=512) as attached:
        assert sample(attached) == samples
        rollouts = rl.rollout(attached, new_blocks.PROMPTS, sampling_params=SamplingParams(max_tokens=3, seed=1))
    mismatch = rl.explain_mismatch(model, rollouts)
    assert mismatch.max_gap < 1e-4 and mismatch.first_layer is None
    monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
    with megaroll.load(folder, device="cpu") as general:
        assert sample(general) == samples


def test_every_layout_has_the_same_bits(folder, samples, tmp_path):
    layouts = [{"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"expert_parallel": 2}]
    jobs = {str(layout): (2, new_blocks.folder_on_ranks, folder, layout) for layout in layouts}
    for name, ranks in forked.run(tmp_path, jobs).items():
        assert ranks == [(samples, [values for _, _, values in samples])] * 2, name


def test_megatrons_entry_point_and_the_gradients_match_transformers(folder, samples):
    prompt, tokens, _ = samples[0]
    ids = torch.tensor([prompt + tokens])
    theirs, ours = AutoModelForCausalLM.from_pretrained(folder), rl.training_model(folder, device="cpu")
    logits = theirs(ids).logits
    torch.testing.assert_close(ours(ids, torch.arange(ids.shape[1])[None], None), logits, atol=1e-4, rtol=0)

    logits[0, len(prompt) - 1 : -1].log_softmax(-1).gather(1, ids[0, len(prompt) :, None]).sum().backward()
    rl.log_probs(ours, [prompt], [tokens])[0].sum().backward()
    expected = theirs.get_input_embeddings().weight.grad
    torch.testing.assert_close(ours.embedding.word_embeddings.weight.grad, expected, atol=1e-4, rtol=1e-3)


def test_adapters_on_both_ends_match_peft(tiny, tmp_path):
    pytest.importorskip("peft")
    theirs = save_peft(tiny("granite"), tmp_path, target_modules=["embed_tokens", "o_proj", "down_proj", "lm_head"])
    params = SamplingParams.greedy(max_tokens=4, ignore_eos=True, lora=LoRARequest("ends", 1, tmp_path))
    with megaroll.load(tiny("granite"), device="cpu") as engine:
        (result,) = engine.generate([[5, 17, 3]], sampling_params=params)
    assert result.generated_log_probs == pytest.approx(peft_log_probs(theirs, result)[2:], abs=1e-4)


def test_updates_take_the_stored_names_and_those_in_memory(tiny):
    old, new = (tiny("granitemoe", seed=seed, attention_bias=True) for seed in (0, 1))
    with megaroll.load(new, device="cpu") as engine:
        expected = sample(engine)
        for source in (load_file(new / "model.safetensors"), AutoModelForCausalLM.from_pretrained(new)):
            engine.update_weights(old)
            assert sample(engine) != expected
            engine.update_weights(source)
            assert sample(engine) == expected
        with pytest.raises(CheckpointError, match="residual_multiplier"):
            engine.update_weights(tiny("granitemoe", attention_bias=True, residual_multiplier=0.5))


def test_a_saved_checkpoint_keeps_them_and_converts_to_the_published_names(folder, tmp_path, caplog):
    iteration = rl.save_checkpoint(rl.training_model(folder, device="cpu"), tmp_path / "run", 1)
    assert any("residual_multiplier" in warning and "Megatron-LM" in warning for warning in our_warnings(caplog))
    assert torch.load(iteration / "common.pt", weights_only=False)["megaroll"]["version"] == 2
    assert greedy(iteration) == greedy(folder)
    back = convert(iteration, tmp_path / "back", to="hf")
    ours, theirs = (load_file(each / "model.safetensors") for each in (back, folder))
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in ours
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["attention_multiplier", "embedding_multiplier", "logits_scaling"])
@pytest.mark.parametrize("value", [0, None])
def test_a_factor_that_is_no_positive_number_is_named(folder, name, value):
    with pytest.raises(MegarollError, match=name):
        open_checkpoint(folder, config_overrides={name: value})


def test_what_could_have_applied_them_otherwise_is_refused(folder, tmp_path):
    actor = tmp_path / "global_step_1" / "actor"
    shutil.copytree(convert(folder, tmp_path / "run", to="megatron") / "iter_0000000", actor / "dist_ckpt")
    torch.save({}, actor / "dist_ckpt" / "common.pt")
    shutil.copytree(folder, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UnsupportedError, match="residual_multiplier"):
        open_checkpoint(actor / "dist_ckpt")

    llava = shutil.copytree(folder, tmp_path / "llava")
    text = json.loads((folder / "config.json").read_text())
    (llava / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text}))
    with pytest.raises(UnsupportedError, match="language model is Granite"):
        open_checkpoint(llava)
