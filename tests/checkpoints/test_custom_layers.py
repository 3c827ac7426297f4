"""Gemma, GLM-4, OLMoE and MiniMax-M2 as Megatron-Bridge and slime save them, and as their published configs read.

Their layer specs need Transformer Engine, so the files are rebuilt from the trainers' sources around the weights of
a model that transformers runs.
"""

import argparse
import json
import re
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file, save_file
from support.checkpoint_runs import greedy, offered_overrides
from support.lora import peft_log_probs, save_peft
from support.tiny_hf import VOCAB_SIZE

import megaroll
from megaroll import LoRARequest, SamplingParams
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.architectures import differences
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint

MODELS = "megatron.bridge.models"
SHAPE = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 96,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 16,
    "vocab_size": VOCAB_SIZE,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
}
PROVIDER = SHAPE | {
    "_target_": f"{MODELS}.gpt_provider.GPTModelProvider",
    "seq_length": 256,
    "gated_linear_unit": True,
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "share_embeddings_and_output_weights": False,
    "hf_model_revision": None,
    "yarn_beta_fast": None,
}
GEMMA = PROVIDER | {
    "activation_func": {"_call_": False, "_target_": "megatron.core.activations.fast_gelu"},
    "share_embeddings_and_output_weights": True,
    "layernorm_zero_centered_gamma": True,
}
MINIMAX = {
    "kv_channels": 32,
    "rotary_base": 5000000,
    "rotary_percent": 0.5,
    "qk_layernorm": True,
    "moe_router_topk": 3,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}


def spec(path):
    return {"transformer_layer_spec": {"_call_": False, "_target_": f"{MODELS}.{path}"}}


BRIDGE = {
    "gemma2": GEMMA
    | spec("gemma.gemma2_provider.gemma2_layer_spec")
    | {"_target_": f"{MODELS}.gemma.gemma2_provider.Gemma2ModelProvider", "window_size": [7, 0]}
    | {"query_pre_attn_scalar": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | spec("gemma.gemma3_provider.gemma3_layer_spec")
    | {"_target_": f"{MODELS}.gemma.gemma3_provider.Gemma3ModelProvider", "window_size": 8, "qk_layernorm": True}
    | {"rotary_base": [50, 1000000], "rope_scaling_factor": 4.0, "interleaved_attn_pattern": [1, 1]}
    | {"softmax_scale": 12**-0.5, "is_vision_language": False},
    "olmoe": PROVIDER
    | spec("olmoe.olmoe_provider.olmoe_layer_spec")
    | {"qk_layernorm": True, "num_moe_experts": 4, "moe_router_pre_softmax": True, "layernorm_epsilon": 1e-5},
    "minimax_m2": PROVIDER
    | spec("minimax_m2.minimax_m2_provider.minimax_m2_layer_spec")
    | MINIMAX
    | {"num_moe_experts": 4},
}
ARGS = SHAPE | {
    "max_position_embeddings": 256,
    "group_query_attention": True,
    "swiglu": True,
    "untie_embeddings_and_output_weights": True,
}
SLIME = {
    "glm4": ARGS
    | {"spec": ["slime_plugins.models.glm4", "get_glm_spec"], "layernorm_epsilon": 1.5625e-07, "add_qkv_bias": True}
    | {"post_self_attn_layernorm": True, "post_mlp_layernorm": True, "rotary_interleaved": True, "rotary_percent": 0.5},
    "minimax_m2": ARGS
    | MINIMAX
    | {"spec": ["slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec"], "num_experts": 4},
}
TE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
BRIDGE_NAMES = TE_NAMES | {
    "post_self_attn_layernorm": "self_attention.linear_proj.post_layernorm",
    "post_mlp_layernorm": "mlp.linear_fc2.post_layernorm",
}
SLIME_NAMES = TE_NAMES | {"q_layernorm": "q_norm", "k_layernorm": "k_norm"}


def save(source, folder, names, config=None, args=None):
    tensors = {}
    for name, tensor in open_checkpoint(source).tensors.items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        tensors[name] = tensor.read()
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    torch.save({"args": argparse.Namespace(**args)} if args else {}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    if config:
        (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": config}))
    return folder


def assert_same_model(folder, source):
    """But for the epsilon that Bridge's sandwich norms have."""
    is_bridges_gemma = (folder / "run_config.yaml").exists() and "gemma" in source.name
    overrides = {"post_norm_epsilon": 1e-5} if is_bridges_gemma else {}
    ours, theirs = open_checkpoint(folder), open_checkpoint(source, config_overrides=overrides)
    assert differences(ours.architecture, theirs.architecture) == [] and ours.unknown_settings == {}
    assert all(torch.equal(ours.read(name), theirs.read(name)) for name in theirs.tensors)


@pytest.mark.parametrize("name", BRIDGE)
def test_bridges_classes(tiny, tmp_path, name):
    folder = save(tiny(name), tmp_path, BRIDGE_NAMES, config=BRIDGE[name])
    assert_same_model(folder, tiny(name))
    assert open_checkpoint(folder).warnings == ()


@pytest.mark.parametrize("name", SLIME)
def test_slimes_specs(tiny, tmp_path, name):
    assert_same_model(save(tiny(name), tmp_path, SLIME_NAMES, args=SLIME[name]), tiny(name))


@pytest.mark.parametrize(
    ("name", "as_trained"), [("gemma2", (8, (1,))), ("gemma3_text", (9, (0,)))], ids=["gemma2", "gemma3"]
)
def test_older_releases_of_bridge_had_other_windows(tiny, tmp_path, name, as_trained):
    config = {key: value for key, value in BRIDGE[name].items() if key not in ("hf_model_revision", "yarn_beta_fast")}
    folder = save(tiny(name), tmp_path, BRIDGE_NAMES, config=config | {"qk_layernorm": False})
    assert_same_model(folder, tiny(name))
    (warning,) = open_checkpoint(folder).warnings
    older, silenced = (open_checkpoint(folder, config_overrides=each) for each in offered_overrides(warning))
    assert (older.architecture.window, older.architecture.window_layers) == as_trained
    assert silenced.architecture == open_checkpoint(folder).architecture
    assert older.warnings == silenced.warnings == ()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma3_text", {"is_vision_language": True}, "is_vision_language"),
        ("gemma3_text", {"final_logit_softcapping": 3.0}, "final_logit_softcapping"),  # only Gemma 2's class reads it
        ("gemma2", {"add_bias_linear": True}, "add_bias_linear"),
        ("gemma2", {"apply_query_key_layer_scaling": True}, "apply_query_key_layer_scaling"),
        ("gemma2", spec("other_layer_spec"), "final_logit_softcapping"),
    ],
)
def test_what_the_classes_do_otherwise_is_refused(tiny, tmp_path, name, change, cause):
    with pytest.raises(UnsupportedError, match=cause):
        open_checkpoint(save(tiny(name), tmp_path, BRIDGE_NAMES, config=BRIDGE[name] | change))


@pytest.mark.heavy
def test_bridges_sandwich_norms_keep_their_own_epsilon(tiny, tmp_path, caplog):
    source = tiny("gemma2")
    folder = save(source, tmp_path / "bridge", BRIDGE_NAMES, config=BRIDGE["gemma2"])
    as_trained = greedy(folder)
    assert as_trained != greedy(source) == greedy(folder, config_overrides={"post_norm_epsilon": 1e-6})
    run = convert(folder, tmp_path / "run", to="megatron")
    assert greedy(run) == greedy(convert(run, tmp_path / "hf", to="hf")) == as_trained
    assert "transformers gives them rms_norm_eps" in caplog.text
    with megaroll.load(source, device="cpu") as engine, pytest.raises(megaroll.MegarollError, match="post_norm_eps"):
        engine.update_weights(folder)
    with megaroll.load(source, device="cpu", config_overrides={"post_norm_epsilon": 1e-5}) as engine:
        engine.update_weights(folder)


def edited(source, folder, settings):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def test_gemma_3_as_transformers_4_spelled_it(tiny, tmp_path):
    source = tiny("gemma3_text")
    settings = json.loads((source / "config.json").read_text())
    del settings["rope_parameters"], settings["layer_types"]
    scaling = {"rope_type": "linear", "factor": 4.0}
    settings |= {"rope_theta": 1e6, "rope_local_base_freq": 50.0, "rope_scaling": scaling, "sliding_window_pattern": 2}
    assert_same_model(edited(source, tmp_path / "older", settings), source)

    overrides = {"rope_theta": 500.0, "rope_local_base_freq": 20.0, "rope_scaling": None}
    for folder in (source, tmp_path / "older"):
        model = open_checkpoint(folder, config_overrides=overrides).architecture
        assert (model.rope.base, model.rope.interpolation_factor, model.window_rope.base) == (500, None, 20)


def test_the_language_model_of_a_gemma_3_that_sees(tiny, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM, Gemma3ForConditionalGeneration

    source = tiny("gemma3_text")
    text = AutoModelForCausalLM.from_pretrained(source)
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower = sizes | {"image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text.config, vision_config=tower, mm_tokens_per_image=4)
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_same_model(tmp_path, source)
    assert "only its language model" in open_checkpoint(tmp_path).warnings[0]
    with megaroll.load(source, device="cpu") as engine:
        engine.update_weights(whole)


def test_the_prediction_layer_of_glm_45_leaves_the_model_as_it_is(tiny, tmp_path):
    folder = shutil.copytree(tiny("glm4_moe"), tmp_path / "glm")
    tensors = load_file(folder / "model.safetensors")
    more = {name.replace("layers.1.", "layers.2."): tensors[name].clone() for name in tensors if "layers.1." in name}
    save_file(tensors | more, folder / "model.safetensors")
    with pytest.raises(megaroll.MegarollError, match=re.escape("unused: model.layers.2.")):
        open_checkpoint(folder)
    more |= {f"model.layers.2.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    save_file(tensors | more | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}, folder / "model.safetensors")
    assert greedy(folder) == greedy(tiny("glm4_moe"))


def test_an_override_that_our_notes_would_undo_is_refused(tiny, tmp_path):
    run = convert(tiny("gemma3_text"), tmp_path / "run", to="megatron")
    assert open_checkpoint(run, config_overrides={"rotary_base": 500}).architecture.rope.base == 500
    run = convert(tiny("glm4"), tmp_path / "glm", to="megatron")
    with pytest.raises(UnsupportedError, match="post_norms"):
        open_checkpoint(run, config_overrides={"post_self_attn_layernorm": True, "post_mlp_layernorm": True})


@pytest.mark.heavy
def test_the_logits_of_an_adapters_own_tokens_are_capped_too(tiny, tmp_path):
    pytest.importorskip("peft")
    theirs = save_peft(tiny("gemma2"), tmp_path, new_tokens=["<a>", "<b>"])
    params = SamplingParams.greedy(max_tokens=4, ignore_eos=True, lora=LoRARequest("more", 1, tmp_path))
    with megaroll.load(tiny("gemma2"), device="cpu") as engine:
        (result,) = engine.generate([[5, VOCAB_SIZE, 3]], sampling_params=params)
    assert result.generated_log_probs == pytest.approx(peft_log_probs(theirs, result)[2:], abs=1e-4)
