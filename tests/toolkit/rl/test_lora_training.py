import dataclasses

import pytest
import torch
from support import lora, rl_loop, stock_megatron, training
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import LoRARequest, MegarollError, SamplingParams, rl

PROMPTS = [list(range(1, 20)), [3]]
PARAMS = SamplingParams(n=2, max_tokens=5, seed=0, prompt_logprobs=True)


def bits(results):
    return [(result.generated_tokens, result.generated_log_probs) for result in results]


def test_it_trains_exactly_and_without_it_the_model_is_the_reference(runs):
    model = rl.training_model(runs / "gpt", dtype="bfloat16")
    pairs = training.batch()[:2]
    with megaroll.attach(model, max_lora_rank=2) as engine:
        base, base_results = rl.log_probs(model, *pairs), bits(engine.generate(PROMPTS, sampling_params=PARAMS))
        adapter = rl.add_lora(model, rank=20)
        assert {id(each) for each in model.parameters() if each.requires_grad} == set(map(id, adapter.parameters()))
        result = training.train(model, engine, 3)
        assert result["mismatch"] == 0 and result["versions"] == [1, 2, 3]
        tuned = bits(engine.generate(PROMPTS, sampling_params=PARAMS))
        with adapter.disabled():
            assert all(map(torch.equal, rl.log_probs(model, *pairs), base))
            assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) == base_results != tuned
            with torch.enable_grad(), pytest.raises(MegarollError, match="outside disabled"):
                rl.log_probs(model, *pairs)
        engine.sleep(2)
        engine.wake()
        assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) == tuned


@pytest.mark.parametrize("family", ["llama", "gpt2", pytest.param("qwen3_moe", marks=pytest.mark.heavy)])
def test_peft_and_a_lora_request_read_what_was_saved(tiny, tmp_path, family):
    import peft

    model = rl.training_model(tiny(family))
    rl_loop.randomize(rl.add_lora(model, rank=3, alpha=5))
    folder = rl.save_checkpoint(model, tmp_path, 7)
    requested = dataclasses.replace(PARAMS, lora=LoRARequest("trained", 1, tmp_path))
    with megaroll.attach(model) as engine:
        results = engine.generate(PROMPTS, sampling_params=PARAMS)
        # A request's own adapter takes the place of the trained one, also within a batch.
        assert bits(engine.generate(PROMPTS, sampling_params=[requested, PARAMS])) == bits(results)
    with megaroll.load(tiny(family)) as engine:
        assert bits(engine.generate(PROMPTS, sampling_params=requested)) == bits(results)
        assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) != bits(results)
        with pytest.raises(MegarollError, match="use it as a LoRARequest"):
            engine.update_weights(model)
    reference = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny(family)), folder).eval()
    for result in results:
        expected = lora.peft_log_probs(reference, result)
        assert result.prompt_log_probs + result.generated_log_probs == pytest.approx(expected, abs=1e-4)


def test_on_a_stock_model_the_gradients_are_those_of_merged_weights(runs):
    with stock_megatron.on_cpu(), torch.enable_grad():
        model = stock_megatron.build(training.MODELS["gpt"])
        adapter = rl.add_lora(model, rank=3, alpha=5)
        wholes = rl_loop.randomize(adapter)
        rl_loop.backward(model)
        with pytest.raises(MegarollError, match="leaves out the adapter"):
            training.stock_logits(model, [1, 2])
        with torch.no_grad():
            expected = rl_loop.merged_gradients(stock_megatron.build(training.MODELS["gpt"]), wholes, 5 / 3)
    assert len(expected) == 16
    assert max(training.relative_error(shard.tensor.grad, expected[shard.name]) for shard in adapter.shards()) < 1e-4


def test_a_recomputation_refuses_an_adapter_that_has_changed_or_is_off(runs):
    model = rl.training_model(runs / "gpt")
    adapter = rl.add_lora(model)
    first, second = (rl.log_probs(model, [[1]], [[2]], recompute=True)[0].sum() for _ in range(2))
    with adapter.disabled(), pytest.raises(MegarollError, match="outside disabled"):
        first.backward()
    rl_loop.randomize(adapter)
    with pytest.raises(MegarollError, match="weights changed"):
        second.backward()


def test_mistakes_are_named(runs, tmp_path):
    model, other = rl.training_model(runs / "moe"), rl.training_model(runs / "moe")
    for cause, arguments in {
        "rank": {"rank": 0},
        "linear_qkv": {"targets": ["q_proj"]},
        "outside its experts": {"targets": "linear_fc1"},
    }.items():
        with pytest.raises(MegarollError, match=cause):
            rl.add_lora(model, **arguments)
    rl.add_lora(model)
    rl.save_checkpoint(model, tmp_path, 0)
    with pytest.raises(MegarollError, match="already"):
        rl.add_lora(model)
    with pytest.raises(MegarollError, match="holds no adapter"):
        rl.load_checkpoint(model, runs / "moe")
    with pytest.raises(MegarollError, match="add_lora first"):
        rl.load_checkpoint(other, tmp_path)
    rl.add_lora(other, alpha=3)
    with pytest.raises(MegarollError, match="another rank or alpha"):
        rl.load_checkpoint(other, tmp_path)
    with pytest.raises(MegarollError, match="adapter"):
        megaroll.load(tmp_path)
    model.decoder.final_layernorm.requires_grad_()
    with pytest.raises(MegarollError, match="weight is trained beside"):
        rl.save_checkpoint(model, tmp_path, 1)
