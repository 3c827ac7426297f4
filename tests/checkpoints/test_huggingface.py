"""Hugging Face folders against transformers, and converting both ways."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import command
from support import stock_megatron as stock
from support.checkpoint_runs import assert_matches, greedy
from support.tiny_hf import save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from megaroll.base.errors import CheckpointError, InvalidInputError, MegarollError, UnsupportedError
from megaroll.checkpoints.convert import check_copy, convert
from megaroll.checkpoints.huggingface import writer as hf_writer
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import list_iterations, open_checkpoint

SCALED = {"rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-attention-bias": ("llama", {"attention_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
    "llama3": (
        "llama",
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "yarn": ("llama", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rms_norm_eps": 0.01}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {}),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "granite": ("granite", {"tie_word_embeddings": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", {}),
    "granite-moe-biased": ("granitemoe", {"attention_bias": True}),
}


def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


@pytest.fixture
def llama(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "llama")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_family_and_its_round_trip(name, tmp_path):
    family, config = MODELS[name]
    original = save_tiny(family, tmp_path / "original", **config)
    model, log_probs = reference(original)
    output = greedy(original)
    assert_matches(output, log_probs, 5e-4)

    run = convert(original, tmp_path / "run", to="megatron")
    assert greedy(run) == output
    common = torch.load(run / "iter_0000000" / "common.pt", weights_only=False)
    if not common["megaroll"]["config"]:  # else Megatron-LM has no argument for some setting
        with stock.on_cpu():
            theirs = stock.build(vars(common["args"]))
            stock.load_dist(theirs, run / "iter_0000000")
            assert_matches(output, partial(stock.log_probs, theirs), 5e-4)
    else:
        assert name in ("llama3", "llama-attention-bias") or family.startswith("granite")

    back, log_probs = reference(convert(run, tmp_path / "back", to="hf"))
    assert_matches(output, log_probs, 5e-4)
    assert back.config.model_type == family and back.generation_config.eos_token_id == 0
    weights = back.state_dict()
    assert all(torch.equal(weights[key], tensor) for key, tensor in model.state_dict().items())
    tokenizers = [AutoTokenizer.from_pretrained(folder) for folder in (original, tmp_path / "back")]
    assert tokenizers[0].encode("the sky") == tokenizers[1].encode("the sky")


def test_shards_pickled_weights_and_older_configs(llama, tmp_path):
    output, (model, _) = greedy(llama), reference(llama)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2 and greedy(tmp_path / "shards") == output

    (llama / "model.safetensors").unlink()
    torch.save(model.state_dict(), llama / "pytorch_model.bin")
    assert greedy(llama) == output

    config = json.loads((llama / "config.json").read_text())
    del config["rope_parameters"]
    text = json.dumps(config | {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}, indent=2)
    (llama / "config.json").write_text(text)
    assert_matches(older := greedy(llama), reference(llama)[1], 5e-4)
    assert older != output == greedy(llama, config_overrides={"rope_theta": 10000.0, "rope_scaling": None})
    (llama / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert greedy(llama) == older


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "falcon"}, "falcon"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
    ],
)
def test_refusals(change, cause, llama):
    edit_config(llama, **change)
    with pytest.raises(UnsupportedError, match=cause):
        greedy(llama)


def test_end_tokens_come_from_the_generation_config(llama):
    (llama / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert open_checkpoint(llama).end_tokens == (5, 6)
    (llama / "generation_config.json").write_text('{"eos_token_id": "5"}')
    with pytest.raises(InvalidInputError, match="eos_token_id"):
        open_checkpoint(llama)


def test_missing_unused_and_misshapen_tensors_are_all_named(llama):
    weights = load_file(llama / "model.safetensors")
    weights["model.extra"] = weights.pop("model.norm.weight")
    weights["lm_head.weight"] = weights["lm_head.weight"][:7].clone()
    save_file(weights, llama / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"missing: model.norm.weight; unused: model.extra; wrong shape: lm_head"):
        greedy(llama)


def test_megatron_to_hf_drops_padding_and_shards(legacy, tiny, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(hf_writer, "_SHARD_BYTES", 40_000)
    run, prompt = legacy(), [5, 17, 3]
    flags = ["--to", "hf", "--config-override", "vocab_size=100", "--tokenizer", tiny("llama")]
    assert command.run_here(capfd, "convert", run, tmp_path / "hf", *flags).returncode == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").eos_token == "<|end|>"
    model, log_probs = reference(tmp_path / "hf")
    assert model.lm_head.out_features == 100 and (tmp_path / "hf" / "model.safetensors.index.json").exists()
    assert_matches(greedy(run, prompt, config_overrides={"vocab_size": 100}), log_probs, 5e-4, prompt)


def test_a_failed_conversion_leaves_nothing_and_loses_nothing(legacy, llama, tmp_path):
    run = legacy(rotary_percent=0.5)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UnsupportedError, match=r"No Hugging Face family.*percent=0\.5"):
        convert(run, tmp_path / "out", to="hf")
    with pytest.raises(InvalidInputError, match="already exists"):
        convert(run, llama, to="megatron")
    with pytest.raises(MegarollError, match="Cannot write"):
        convert(run, llama / "config.json" / "out", to="megatron")
    assert sorted(tmp_path.rglob("*")) == before


def test_reading_back_notices_one_wrong_bit(llama, tiny):
    data = bytearray((llama / "model.safetensors").read_bytes())
    data[-4] ^= 1
    (llama / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"differs in decoder\.final_layernorm\.weight"):
        check_copy(open_checkpoint(tiny("llama")), open_checkpoint(llama))


def test_the_writer_adds_iterations_to_a_run(run, trained):
    checkpoint = open_checkpoint(run)
    save = partial(save_iteration, checkpoint.architecture, checkpoint.read, run, 7, checkpoint.load_tokenizer())
    save()
    assert list_iterations(run) == [1, 7] and open_checkpoint(run).iteration == 7
    assert greedy(run) == trained().output
    with pytest.raises(InvalidInputError, match="already exists"):
        save()
