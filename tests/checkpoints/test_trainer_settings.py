"""Checkpoints whose settings do not say what their trainer built. Stock megatron-core builds what it did."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from megatron.core import dist_checkpointing
from support import stock_megatron as stock
from support.checkpoint_runs import assert_matches, greedy, offered_overrides, our_warnings
from support.stock_megatron import GPT_ARGS, LLAMA_ARGS, MOE_ARGS
from support.tiny_hf import tiny_tokenizer
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import megaroll
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint

# Arguments that tell the release of Megatron-LM's parser.
PARSER_016 = {"lr_decay_style": "linear"}
PARSER_019 = PARSER_016 | {"yarn_beta_fast": None, "stream_ckpt_dequant": True}
PARSER_020 = PARSER_019 | {"logit_dtype": None, "attn_logit_softcapping": None}
SLIME = {"hf_checkpoint": "/models/llama", "rollout_batch_size": 8}
SWIFT_35 = PARSER_016 | {"rope_scaling": None, "torch_dtype": "float32"}
SWIFT = SWIFT_35 | {"partial_rotary_factor": None, "use_rope_scaling": False}
SCALED = LLAMA_ARGS | {"use_rope_scaling": True}
FACTOR = {"rope_scaling_factor": 32.0}
INTERPOLATION = {"rotary_seq_len_interpolation_factor": 4}
GPT_OSS = MOE_ARGS | {
    "swiglu": False,
    "quick_geglu": True,
    "activation_func_clamp_value": 7.0,
    "glu_linear_offset": 1.0,
    "softmax_type": "learnable",
    "window_size": (8, 0),
    "window_attn_skip_freq": 2,
}
YARN_32 = {
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 32.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": False,
}
# LLAMA_ARGS as config fields: those of TransformerConfig, and those of GPTModel.
TRANSFORMER = {name: value for name, value in LLAMA_ARGS.items() if name in stock.FIELDS} | {
    "activation_func": "silu",
    "gated_linear_unit": True,
    "layernorm_epsilon": 1e-5,
}
MODEL = {
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "seq_length": 131072,
    "share_embeddings_and_output_weights": False,
    "transformer_layer_spec": None,
    "vocab_size": 128,
}
PROVIDER = TRANSFORMER | MODEL | {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"}
BRIDGE_08 = MODEL | {
    "_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig",
    "_builder_": "megatron.bridge.models.gpt.gpt_builder.GPTModelBuilder",
    "transformer": TRANSFORMER,
}
GPT_OSS_FIELDS = {name: value for name, value in GPT_OSS.items() if name in stock.FIELDS} | {
    "activation_func": "quick_gelu",
    "num_moe_experts": 8,
    "position_embedding_type": "yarn",
    "window_size": [8, 0],
}


@pytest.fixture(scope="module", autouse=True)
def megatron_on_cpu():
    with stock.on_cpu():
        yield


@pytest.fixture
def saved(tmp_path):
    """`saved(built, said)` is a run with the model that stock builds from `built`, and `said` as its arguments."""

    def save(built, said):
        stock.save_legacy([stock.weights(stock.build(built))], said, tmp_path / "run")
        return tmp_path / "run"

    return save


@pytest.fixture
def bridge(tmp_path):
    def save(model, built=LLAMA_ARGS, **sections):
        folder = tmp_path / "bridge" / "iter_0000001"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        dist_checkpointing.save(stock.sharded(stock.build(built)), str(folder))
        (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": model} | sections))
        return folder

    return save


@pytest.fixture
def nemo(tmp_path):
    def save(config, built=LLAMA_ARGS, **sections):
        for name in ("weights", "context"):
            (tmp_path / "nemo" / name).mkdir(parents=True)
        dist_checkpointing.save(stock.sharded(stock.build(built), "module."), str(tmp_path / "nemo" / "weights"))
        (tmp_path / "nemo" / "context" / "model.yaml").write_text(yaml.safe_dump({"config": config} | sections))
        return tmp_path / "nemo"

    return save


def assert_runs_as(source, built, **options):
    model = stock.build(built) if isinstance(built, dict) else built
    assert_matches(greedy(source, **options), partial(stock.log_probs, model), tolerance=2e-5)


def without(settings, name):
    return {key: value for key, value in settings.items() if key != name}


@pytest.mark.parametrize(
    ("factor", "evidence", "is_applied"),
    [
        (FACTOR, PARSER_016, False),
        (FACTOR, PARSER_019, False),
        (FACTOR, PARSER_020, True),
        (FACTOR, PARSER_020 | SLIME, False),
        (INTERPOLATION, PARSER_016, False),
        (INTERPOLATION, PARSER_019, True),
        (INTERPOLATION, PARSER_019 | SLIME, False),
        (INTERPOLATION, PARSER_016 | SWIFT_35, True),
        (FACTOR, PARSER_016 | SWIFT_35, True),
    ],
)
def test_a_factor_that_only_some_trainers_apply(factor, evidence, is_applied, saved, tmp_path, caplog):
    run = saved(SCALED, SCALED | factor | evidence | {"seq_length": 32})
    as_saved = greedy(run, config_overrides=factor)
    assert_matches(as_saved, partial(stock.log_probs, stock.build(SCALED | factor)), tolerance=2e-5)
    assert not our_warnings(caplog)
    output = greedy(run)
    assert_matches(output, partial(stock.log_probs, stock.build(SCALED | factor if is_applied else SCALED)), 2e-5)
    assert (output == as_saved) == is_applied
    assert len(our_warnings(caplog)) == len(describe(run)["warnings"]) == (0 if is_applied else 1)
    assert greedy(convert(run, tmp_path / "copy", to="megatron")) == output


@pytest.mark.parametrize(
    ("factor", "evidence"),
    [
        (FACTOR, PARSER_016 | {"our_own_trick": True}),
        (FACTOR, PARSER_016 | {"train_type": "sft"}),  # one name in common with ms-swift or slime shows neither
        (FACTOR, PARSER_016 | {"rollout_batch_size": 8}),
        (FACTOR, PARSER_019 | {"logit_dtype": None}),
        (FACTOR, PARSER_020 | {"perform_rl_step": True}),
        (FACTOR, PARSER_016 | SLIME | {"megatron_to_hf_mode": "bridge"}),
        (INTERPOLATION, PARSER_016 | {"yarn_beta_fast": None}),
        (INTERPOLATION, PARSER_019 | {"modelopt_enabled": True}),
    ],
)
def test_a_factor_without_evidence_is_refused_with_both_overrides(factor, evidence, saved):
    run = saved(SCALED, SCALED | factor | evidence)
    with pytest.raises(CheckpointError, match="does not show which trained it") as error:
        greedy(run)
    applied, ignored = offered_overrides(error.value)
    assert_runs_as(run, SCALED | factor, config_overrides=applied)
    assert_runs_as(run, SCALED, config_overrides=ignored)


def test_a_factor_without_effect_needs_no_evidence(saved):
    unclear = PARSER_016 | {"yarn_beta_fast": None, "logit_dtype": None, "rotary_seq_len_interpolation_factor": 1}
    assert_runs_as(saved(LLAMA_ARGS, LLAMA_ARGS | FACTOR | unclear), LLAMA_ARGS)


@pytest.mark.parametrize(
    ("scaling", "percent"),
    [
        ({"rope_type": "linear", "factor": 1.0}, 0.5),
        ({"type": "linear", "rope_type": "linear", "factor": 4.0}, None),
        ({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0}, None),
        ({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 0.5),
        ({"rope_type": "yarn", "factor": 4.0}, None),
    ],
)
def test_ms_swift_takes_its_frequencies_from_transformers(scaling, percent, saved, tmp_path):
    if scaling["rope_type"] != "linear":
        scaling = scaling | {"original_max_position_embeddings": 16}
    parameters = scaling | {"rope_theta": 10000.0, "partial_rotary_factor": percent or 1.0}
    config = LlamaConfig(head_dim=16, max_position_embeddings=64, rope_parameters=parameters)
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu")
    # Stock's attention scales the cosines and sines only in a model that was built for YaRN.
    model = stock.build(LLAMA_ARGS if attention_factor == 1 else LLAMA_ARGS | YARN_32 | {"rotary_scaling_factor": 4.0})
    model.position_embedding_type, model.rotary_pos_emb = "rope", stock.build(LLAMA_ARGS).rotary_pos_emb
    model.rotary_pos_emb.inv_freq = frequencies
    run = saved(LLAMA_ARGS, LLAMA_ARGS | SWIFT | {"rope_scaling": scaling, "partial_rotary_factor": percent})
    assert_runs_as(run, model)
    assert greedy(convert(run, tmp_path / "copy", to="megatron")) == greedy(run)


def test_only_ms_swift_from_36_drops_megatrons_rope_settings(saved):
    built = SCALED | {"rotary_percent": 0.5}
    assert_runs_as(saved(built, built | PARSER_016 | {"partial_rotary_factor": None}), built)
    built = LLAMA_ARGS | {"rotary_percent": 0.5}
    linear = {"rope_scaling": {"type": "linear", "factor": 4}}
    assert_runs_as(saved(built, built | SWIFT_35 | linear), built | INTERPOLATION)
    assert_runs_as(saved(built, built | SWIFT), LLAMA_ARGS)


def test_other_settings_of_ms_swift(saved):
    shared = MOE_ARGS | {"moe_shared_expert_intermediate_size": 24}
    built = shared | {"moe_shared_expert_gate": True, "rotary_percent": 0.5}
    assert_runs_as(saved(built, shared | SWIFT | {"use_shared_expert_gate": True, "partial_rotary_factor": 0.5}), built)
    with pytest.raises(UnsupportedError, match="dynamic"):
        greedy(saved(LLAMA_ARGS, LLAMA_ARGS | SWIFT | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}))


@pytest.mark.parametrize("positions", ["rope", "learned_absolute"])
def test_modelopt_gpt_oss(positions, saved, tmp_path):
    """Its builder sets YaRN on the config, which GPTModel prefers to its argument except in the embedding."""
    args = GPT_OSS | {"position_embedding_type": positions}
    model = stock.build(GPT_OSS | YARN_32 | {"yarn_original_max_position_embeddings": 131072})
    model.embedding = stock.build(args).embedding
    off = {"export_model_type": "GPTModel", "export_real_quant_cfg": "None", "export_kv_cache_quant": "none"}
    run = stock.save_legacy([stock.weights(model)], args | off | {"enable_gpt_oss": True}, tmp_path / "run")
    assert_runs_as(run, model)
    assert greedy(convert(run, tmp_path / "copy", to="megatron")) == greedy(run)


def test_modelopt_l2_norm(saved):
    built = LLAMA_ARGS | {"qk_l2_norm": True}
    assert_runs_as(saved(built, LLAMA_ARGS | {"qk_l2_norm": False, "export_qk_l2_norm": True}), built)


def test_transformer_engines_fused_mlp_approximates_gelu(saved):
    fused = GPT_ARGS | {"bias_gelu_fusion": True}
    assert_runs_as(saved(fused, GPT_ARGS | {"use_transformer_engine_op_fuser": True}), fused)


@pytest.mark.parametrize("save", ["dist", "legacy"])
def test_multi_token_prediction_runs_the_main_model(save, tmp_path):
    model, args = stock.build(LLAMA_ARGS), LLAMA_ARGS | {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.1}
    name, weight = "mtp.layers.0.eh_proj.weight", torch.ones(32, 64)
    if save == "dist":
        extra = {"mtp": dist_checkpointing.ShardedTensor.from_rank_offsets(name, weight), "args": args}
        dist_checkpointing.save(stock.sharded(model) | extra, str(tmp_path))
    else:
        stock.save_legacy([stock.weights(model) | {name: weight}], args, tmp_path)
    assert_runs_as(tmp_path, model)
    assert_runs_as(tmp_path, model, config_overrides={"mtp_num_layers": None})


@pytest.mark.parametrize(
    "kind",
    [
        "GLMMoEModelProvider",
        "GLM45AirModelProvider106B",
        "GLM45ModelProvider355B",
        "Llama31Nemotron70BConfig",
        "Llama31NemotronNano8BProvider",
        "ChatGLM3Config6B",
    ],
)
def test_plain_classes(kind, bridge):
    assert_runs_as(bridge(PROVIDER | {"_target_": f"models.{kind}", "scale_factor": None}), LLAMA_ARGS)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (BRIDGE_08 | {"transformer_layer_spec": {"_target_": "models.llada15_layer_spec"}}, "transformer_layer_spec"),
        (without(BRIDGE_08, "transformer_layer_spec"), "transformer_layer_spec"),
        (BRIDGE_08 | {"_builder_": "models.DiffusionModelBuilder"}, "_builder_"),
        (PROVIDER | {"_target_": "models.GLM45VModelProvider"}, "_target_"),
        (PROVIDER | {"_target_": "models.Llama31NemotronUltra253BConfig"}, "_target_"),
        (PROVIDER | {"yarn_rotary_scaling_factor": 4.0}, "yarn_rotary_scaling_factor"),
    ],
)
def test_what_may_change_the_model_in_code_is_refused_with_its_override(model, name, bridge):
    folder = bridge(model)
    with pytest.raises(UnsupportedError) as error:
        greedy(folder)
    assert offered_overrides(error.value) == [{name: None}]
    assert_runs_as(folder, LLAMA_ARGS, config_overrides={name: None})


def test_a_config_that_saves_no_activation(bridge):
    folder = bridge(BRIDGE_08 | {"transformer": without(TRANSFORMER, "activation_func")})
    with pytest.raises(CheckpointError) as error:
        greedy(folder)
    assert offered_overrides(error.value) == [{"activation_func": name} for name in ("silu", "gelu", "quick_gelu")]
    assert_runs_as(folder, LLAMA_ARGS, config_overrides={"activation_func": "silu"})

    built = LLAMA_ARGS | {"swiglu": False, "add_bias_linear": True, "bias_gelu_fusion": True}
    ungated = without(TRANSFORMER, "activation_func") | {"gated_linear_unit": False, "add_bias_linear": True}
    assert_runs_as(bridge(BRIDGE_08 | {"transformer": ungated | {"bias_activation_fusion": True}}, built), built)
    with pytest.raises(CheckpointError, match="activation_func=squared_relu"):
        greedy(bridge(BRIDGE_08 | {"transformer": ungated}, built))


def test_bridge_03_saves_no_yarn_settings(bridge):
    provider = PROVIDER | {"hf_model_id": None, "rotary_scaling_factor": None}
    assert_runs_as(bridge(provider | GPT_OSS_FIELDS, GPT_OSS), GPT_OSS | YARN_32)

    folder = bridge(provider | {"position_embedding_type": "yarn"})
    with pytest.raises(CheckpointError) as error:
        greedy(folder)
    overrides = {"yarn_rotary_scaling_factor": 32, "yarn_original_max_position_embeddings": 4096}
    assert [name for offered in offered_overrides(error.value) for name in offered] == list(overrides)
    built = LLAMA_ARGS | YARN_32 | {"yarn_correction_range_round_to_int": True}
    assert_runs_as(folder, built, config_overrides=overrides)


def test_bridge_does_not_round_yarns_range_by_default(bridge):
    yarn = {name: value for name, value in YARN_32.items() if "scal" not in name}
    yarn |= {"yarn_rotary_scaling_factor": 32.0, "yarn_correction_range_round_to_int": None}
    assert_runs_as(bridge(PROVIDER | yarn), LLAMA_ARGS | YARN_32 | {"yarn_correction_range_round_to_int": None})


def test_nemo_spells_yarns_factor_differently(nemo):
    yarn = {name: value for name, value in YARN_32.items() if not name.startswith("mscale")}
    config = PROVIDER | GPT_OSS_FIELDS | yarn | {"_target_": "nemo.collections.llm.GPTOSSConfig20B"}
    assert_runs_as(nemo(config, GPT_OSS), GPT_OSS | YARN_32)


def test_hub_names_of_tokenizers(bridge, nemo, hub_names):
    artifact = {"_target_": "nemo.lightning.io.artifact.file.DirOrStringArtifact", "attr": "org/of-nemo"}
    placeholder = {"tokenizer_type": "NullTokenizer", "vocab_size": 32}
    assert open_checkpoint(nemo(PROVIDER, tokenizer={"pretrained_model_name": artifact})).load_tokenizer()
    assert open_checkpoint(bridge(PROVIDER | {"hf_model_id": "org/old"}, tokenizer=placeholder)).load_tokenizer()
    folder = bridge(BRIDGE_08 | {"extra_checkpoint_metadata": {"hf_model_id": "org/new"}})
    assert open_checkpoint(folder).load_tokenizer()
    assert hub_names == ["org/of-nemo", "org/old", "org/new"]
    assert_runs_as(folder, LLAMA_ARGS)


def test_a_placeholder_tokenizer_does_not_cut_the_vocabulary(bridge, saved, caplog):
    placeholder = {"tokenizer_type": "NullTokenizer", "vocab_size": 32, "null_tokenizer_eod_id": None}
    for source in (
        bridge(PROVIDER, tokenizer=placeholder),
        saved(LLAMA_ARGS, LLAMA_ARGS | placeholder | {"make_vocab_size_divisible_by": 16}),
    ):
        caplog.clear()
        assert_runs_as(source, LLAMA_ARGS)
        assert "placeholder" in caplog.text and open_checkpoint(source).end_tokens == ()
        assert describe(source, config_overrides={"vocab_size": 32})["architecture"]["vocab_size"] == 32


@pytest.mark.parametrize(("tokenizer", "size"), [({"null_tokenizer_eod_id": None}, 32), ({}, 33)])
def test_the_override_that_keeps_a_null_tokenizer(tokenizer, size, bridge):
    """An older NullTokenizer has its end token on top of vocab_size."""
    folder = bridge(PROVIDER, tokenizer={"tokenizer_type": "NullTokenizer", "vocab_size": 32} | tokenizer)
    (overrides,) = offered_overrides(open_checkpoint(folder).warnings[0])
    checkpoint = open_checkpoint(folder, config_overrides=overrides)
    assert (checkpoint.architecture.vocab_size, checkpoint.end_tokens) == (size, (size - 1,))


def test_a_named_tokenizer_replaces_a_smaller_null_tokenizer(saved):
    built, tokenizer = LLAMA_ARGS | {"padded_vocab_size": 384}, tiny_tokenizer()
    run = saved(built, built | {"vocab_size": 32, "make_vocab_size_divisible_by": 384})
    with megaroll.load(run, device="cpu") as engine:
        assert (engine.model.architecture.vocab_size, engine.model.end_tokens) == (32, (31,))
    with megaroll.load(run, device="cpu", tokenizer=tokenizer) as engine:
        assert (engine.model.architecture.vocab_size, engine.model.end_tokens) == (len(tokenizer), ())
        engine.update_weights(run)
    sizeless = SimpleNamespace(tokenize=lambda text: [1], detokenize=str)
    assert open_checkpoint(run).with_tokenizer(sizeless).architecture.vocab_size == 32


def test_a_length_that_may_not_be_the_limit_gets_a_warning(bridge, saved, hub_names, caplog):
    def warns(source, **options):
        caplog.clear()
        megaroll.load(source, device="cpu", **options).close()
        return "not the model's limit" in caplog.text

    run = saved(LLAMA_ARGS, LLAMA_ARGS | SLIME | {"seq_length": 64})
    assert warns(run) and "max_position_embeddings of 64" in describe(run)["warnings"][0]
    assert not warns(run, max_length=100) and not warns(run, config_overrides={"max_position_embeddings": 100})
    assert warns(saved(LLAMA_ARGS, LLAMA_ARGS | {"max_position_embeddings": 4096, "seq_length": 4096}))
    assert not warns(saved(LLAMA_ARGS, LLAMA_ARGS | SLIME | {"seq_length": 32}))
    assert not warns(saved(GPT_ARGS, GPT_ARGS | SLIME | {"seq_length": 64}))
    assert warns(bridge(PROVIDER | {"seq_length": 64}))
    assert warns(bridge(PROVIDER, dataset={"seq_length": 131072})) and not warns(bridge(PROVIDER))
    imported = PROVIDER | {"seq_length": 64, "hf_model_id": "org/short"}
    assert not warns(bridge(imported)) and warns(bridge(imported, dataset={"seq_length": 64}))
    folder = bridge(PROVIDER | {"seq_length": 64, "max_position_embeddings": 4096})
    assert not warns(folder) and describe(folder)["architecture"]["max_positions"] == 4096
