"""`compute_dtype` and `quantization`. test_combinations.py holds their bits under traffic and on several ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import forked, precision_ranks, stock_megatron, training
from support.tiny_speech import bits, lasting, save_tiny_speech
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import LoRARequest, MegarollError, rl

BFLOAT16, INT8 = {"compute_dtype": "bfloat16"}, {"quantization": "int8"}
PROMPTS = [[5, 9, 33, 2, 71, 8, 40], [11, 3]]
CONTINUATIONS = [list(range(20, 60)), [7, 7, 90]]


def scores(engine, **more):
    return [result.generated_log_probs for result in engine.score(PROMPTS, CONTINUATIONS, **more)]


def loaded_scores(folder, **options):
    with megaroll.load(folder, **options) as engine:
        return scores(engine)


def trained_scores(model, **more):
    return [values.tolist() for values in rl.log_probs(model, PROMPTS, CONTINUATIONS, **more)]


def gap(ours, theirs):
    return float((torch.tensor(ours[0]) - torch.as_tensor(theirs[0])).abs().mean())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_precision_is_near_transformers_and_has_bits_of_its_own(tiny, family):
    folder = tiny(family)
    tokens = torch.tensor(PROMPTS[0] + CONTINUATIONS[0])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None]).logits[0]
    expected = [logits[:-1].log_softmax(-1).gather(1, tokens[1:, None])[len(PROMPTS[0]) - 1 :, 0]]
    gaps = [gap(loaded_scores(folder, **options), expected) for options in (BFLOAT16, INT8, BFLOAT16 | INT8)]
    assert len(set(gaps)) == 3 and all(1e-4 < each < 0.08 for each in gaps), gaps
    assert loaded_scores(folder, compute_dtype="float32") == loaded_scores(folder)


def test_a_bfloat16_cache_takes_half_the_memory(tiny):
    with megaroll.load(tiny()) as wide, megaroll.load(tiny(), compute_dtype=torch.bfloat16) as narrow:
        assert wide.model.cache_bytes_per_token == 2 * narrow.model.cache_bytes_per_token


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_training_pass_has_the_bits_of_bfloat16_rollouts(tiny, family):
    model, exact = rl.training_model(tiny(family), **BFLOAT16), rl.training_model(tiny(family))
    assert trained_scores(model) == loaded_scores(tiny(family), **BFLOAT16) != trained_scores(exact)
    for each in (model, exact):
        rl.log_probs(each, PROMPTS, CONTINUATIONS)[0].sum().backward()
    grads = [torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, exact)]
    assert float((grads[0] - grads[1]).norm() / grads[1].norm()) < 0.1
    with megaroll.attach(model) as engine:
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        assert scores(engine) == trained_scores(model) != loaded_scores(tiny(family), **BFLOAT16)


def test_granites_frugal_training_pass_has_the_bits_of_bfloat16_on_two_ranks(tiny, tmp_path):
    folder = tiny("granitemoe")
    with megaroll.load(folder, **BFLOAT16) as engine:
        scored = engine.score(precision_ranks.PROMPTS, precision_ranks.CONTINUATIONS)
    alone, expected = precision_ranks.frugal_pass(folder, {})
    jobs = {
        name: (2, precision_ranks.frugal_pass, folder, {name: 2}) for name in ("tensor_parallel", "expert_parallel")
    }
    for name, ranks in forked.run(tmp_path, jobs).items():
        for values, grads in ranks:
            assert values == alone == [result.generated_log_probs for result in scored], name
            for path, grad in expected.items():
                assert training.relative_error(torch.tensor(grads[path]), torch.tensor(grad)) < 1e-4, (name, path)


def test_an_adapter_in_training_has_the_bits_of_bfloat16_rollouts(tiny):
    model = rl.training_model(tiny("granitemoe"), **BFLOAT16)
    base = trained_scores(model)
    optimizer = torch.optim.SGD(rl.add_lora(model).parameters(), lr=0.1)
    with megaroll.attach(model) as engine:
        rl.log_probs(model, PROMPTS, CONTINUATIONS, recompute=True)[0].sum().backward()
        optimizer.step()
        assert scores(engine) == trained_scores(model) != base


def test_the_training_pass_follows_the_engine_but_for_its_quantization():
    sizes = {"vocab_size": training.VOCAB_SIZE}
    with stock_megatron.on_cpu():
        model = stock_megatron.build(training.MODELS["llama"])
    wide = trained_scores(model, **sizes)
    with megaroll.attach(model, **sizes, **BFLOAT16) as engine:
        narrow = scores(engine)
        assert narrow == trained_scores(model, **sizes) != wide
    with megaroll.attach(model, **sizes, **INT8) as engine:
        assert scores(engine) != trained_scores(model, **sizes) == narrow
    with megaroll.attach(model, **sizes, compute_dtype="float32") as engine:
        assert scores(engine) == trained_scores(model, **sizes) == wide


def test_sleep_keeps_the_precision(tiny):
    model = rl.training_model(tiny())
    with megaroll.load(tiny(), **BFLOAT16, **INT8) as loaded, megaroll.attach(model, **BFLOAT16, **INT8) as attached:
        expected = scores(loaded)
        for engine in (loaded, attached):
            engine.sleep(level=2)
            engine.wake()
        loaded.update_weights(model)
        assert scores(loaded) == scores(attached) == expected != trained_scores(model)


def test_new_weights_are_quantized_again(tiny):
    expected = loaded_scores(tiny(seed=1), **INT8)
    with megaroll.load(tiny(), **INT8) as engine:
        engine.update_weights(tiny(seed=1))
        assert scores(engine) == expected
    model = rl.training_model(tiny())
    with megaroll.attach(model, **INT8) as engine:
        assert scores(engine) != expected
        model.load_state_dict(rl.training_model(tiny(seed=1)).state_dict())
        assert scores(engine) == expected


@pytest.mark.parametrize("options", [BFLOAT16, INT8])
def test_an_adapter_that_holds_the_models_own_embeddings_runs_on_top(tiny, tmp_path, options):
    torch.manual_seed(0)
    folder = tiny(tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    name = "model.layers.0.self_attn.o_proj"
    outputs, inputs = weights[f"{name}.weight"].shape
    tensors = {f"{name}.lora_A.weight": torch.randn(4, inputs) / 3, f"{name}.lora_B.weight": torch.randn(outputs, 4)}
    tensors["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    lora = LoRARequest("one", 1, tmp_path)
    with megaroll.load(folder) as exact, megaroll.load(folder, **options) as rounded:
        adapted = scores(exact, lora=lora)
        assert gap(scores(rounded, lora=lora), adapted) < 0.2 * gap(scores(exact), adapted)


def test_speech_keeps_its_bits_in_a_batch(tmp_path):
    with megaroll.load(save_tiny_speech(tmp_path), **BFLOAT16, **INT8) as engine:
        together = engine.generate(["One.", "Two words."], sampling_params=lasting(4))
        assert together[1].error is None
        assert bits(together[1:]) == bits(engine.generate(["Two words."], sampling_params=lasting(4)))


def test_wrong_choices_are_refused(tiny, model):
    with pytest.raises(MegarollError, match=r"compute_dtype.*bfloat16"):
        megaroll.load(tiny(), compute_dtype="float16")
    with pytest.raises(MegarollError, match=r"quantization.*int8"):
        megaroll.load(tiny(), quantization="awq")
    with pytest.raises(MegarollError, match="not loaded with quantization='int8'"):
        megaroll.TextEngine(megaroll.TextGenerationController(*model), **INT8)
    megaroll.TextEngine(megaroll.TextGenerationController(*model), compute_dtype="float32").close()
    with megaroll.load(tiny(), **INT8) as engine, pytest.raises(MegarollError, match="only as rounded to int8"):
        engine.model.state_dict()
