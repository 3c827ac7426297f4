"""Latent attention, beyond what the table of families checks."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import forked, kernel_cases, live_checks, lora, trainer_runs
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, assert_matches, greedy
from support.results import bits

import megaroll
from megaroll import LoRARequest, MegarollError, SamplingParams, rl
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint
from megaroll.ops import cpu, native
from megaroll.ops.interface import AttentionMetadata, Softmax

SMALL = {"device": "cpu", "kv_cache_tokens": 512}
EPSILON = "attention_latent_norm_epsilon"


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block_size", [16, 7])
def test_a_latent_cache_has_the_bits_of_one_that_stores_its_values(dtype, block_size, monkeypatch):
    """Also where threads share one long sequence by channel."""
    normal, length, size, latent = kernel_cases.normals(0), 601, 90, 82
    queries, keys = normal(length, 3, size), normal(length, 1, size)
    table = torch.arange(length // block_size, -1, -1, dtype=torch.int32)

    def outputs(latent_size):
        cache = cpu.kv_cache(1, 1, size, len(table), block_size, dtype, latent_size)
        results = []
        for rows in torch.arange(length, dtype=torch.int32).split(length - 1):
            metadata = AttentionMetadata(rows, torch.zeros_like(rows), table)
            results.append(cpu.attend(queries[rows], keys[rows], keys[rows], None, cache, 0, metadata, Softmax(0.1)))
        return torch.cat(results)[..., :latent]

    expected = outputs(0)
    for name in set(native.available()) - {"portable"} or ["portable"]:
        monkeypatch.setenv(native.VARIABLE, name)
        with native.using_threads(2):
            assert torch.equal(outputs(latent), expected), name
    assert 2 * cpu.kv_bytes_per_token(3, 1, 576, dtype, 512) == cpu.kv_bytes_per_token(3, 1, 576, dtype)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_type": "rope", "rotary_percent": 0.5},  # YaRN's scale applies all the same
        {"q_lora_rank": None, "qk_layernorm": False, "add_qkv_bias": True, "v_head_dim": 30},
        {"normalization": "LayerNorm", "add_bias_linear": True, "window_size": (5, 0), "softmax_type": "learnable"},
    ],
)
def test_what_megatron_trained_runs_and_converts(tmp_path, changes):
    args = stock.LATENT_ARGS | changes
    with stock.on_cpu():
        model = stock.build(args)
        stock.save_dist(model, args, tmp_path / "run")
    output = greedy(tmp_path / "run", kv_cache_tokens=512)
    copy = convert(tmp_path / "run", tmp_path / "copy", to="megatron") / "iter_0000001"
    with stock.on_cpu():
        assert_matches(output, partial(stock.log_probs, model))
        again = stock.build(vars(torch.load(copy / "common.pt", weights_only=False)["args"]), seed=1)
        stock.load_dist(again, copy)
        assert_matches(output, partial(stock.log_probs, again))


def test_transformer_engines_names_and_the_latents_epsilon(tmp_path):
    with stock.on_cpu():
        state = stock.build(stock.LATENT_ARGS).state_dict_for_save_checkpoint()
    fused = {
        name.replace("q_layernorm.", "linear_q_up_proj.layer_norm_").replace(
            "kv_layernorm.", "linear_kv_up_proj.layer_norm_"
        ): value
        for name, value in state.items()
    }
    run = stock.save_legacy([fused], stock.LATENT_ARGS, tmp_path / "run").parent
    checkpoint = open_checkpoint(run)
    assert all(torch.equal(checkpoint.read(name), state[name]) for name in checkpoint.tensors)
    with pytest.raises(MegarollError, match="attention_latent_norm_epsilon=1e-05"):
        convert(run, tmp_path / "hf", to="hf")
    folder = convert(run, tmp_path / "hf", to="hf", config_overrides={"attention_latent_norm_epsilon": 1e-6})
    as_trained = open_checkpoint(folder, config_overrides={"attention_latent_norm_epsilon": 1e-5}).architecture
    assert replace(as_trained, max_positions=64) == checkpoint.architecture


@pytest.mark.heavy
def test_verls_model_has_megatrons_epsilon_unless_it_is_overridden(tiny, tmp_path):
    base = tiny("deepseek_v3", rms_norm_eps=1e-4, first_k_dense_replace=2)
    converted = convert(base, tmp_path / "run", to="megatron") / "iter_0000000"
    actor = tmp_path / "global_step_1" / "actor"
    with stock.on_cpu():
        model = stock.build(vars(torch.load(converted / "common.pt", weights_only=False)["args"]))
        trainer_runs.save_dist(stock.sharded(model), actor / "dist_ckpt")
    shutil.copytree(base, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    scaling = {"rope_scaling": json.loads((base / "config.json").read_text())["rope_parameters"]}
    trained = open_checkpoint(actor, config_overrides=scaling)
    assert trained.architecture.mixer == replace(open_checkpoint(base).architecture.mixer, **{EPSILON: 1e-4})
    assert f"{{'{EPSILON}': 0.0001}}" in trained.warnings[0]
    assert vars(open_checkpoint(actor, config_overrides=scaling | {EPSILON: 0.5}).architecture.mixer)[EPSILON] == 0.5


def test_a_kimi_folder_with_a_prediction_layer_is_deepseek_v3(tiny, tmp_path):
    source = tiny("deepseek_v3")
    released = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "seq_aux": True}
    folder = edited(source, tmp_path / "kimi", model_type="kimi_k2", auto_map={"AutoConfig": "a.B"}, **released)
    extra = {f"model.layers.2.{name}.weight": torch.ones(2) for name in ("eh_proj", "shared_head.norm")}
    save_file(load_file(source / "model.safetensors") | extra, folder / "model.safetensors")
    ours, theirs = open_checkpoint(folder), open_checkpoint(source)
    assert ours.architecture == theirs.architecture and ours.unknown_settings == {}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "deepseek_v32"}, "deepseek_v32"),
        ({"model_type": "deepseek_v4"}, "deepseek_v4"),
        ({"model_type": "glm_moe_dsa"}, "glm_moe_dsa"),
        ({"index_topk": 2048}, "index_topk"),
        ({"attention_bias": True}, "attention_bias"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 3}, "3 groups"),
        ({"qk_rope_head_dim": 7, "head_dim": 7, "qk_head_dim": 19}, "odd|an even rotary"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
    ],
)
def test_other_forms_are_refused_by_name(tiny, tmp_path, changes, cause):
    with pytest.raises(MegarollError, match=cause):
        open_checkpoint(edited(tiny("deepseek_v3"), tmp_path / "model", **changes))


def test_adapters_of_the_up_projection_mix_in_a_batch_and_take_turns_in_a_slot(tiny, tmp_path):
    base, requests = tiny("deepseek_v3"), [None]
    for number, rank in enumerate((3, 20), 1):
        lora.save_peft(base, tmp_path / str(number), seed=number, r=rank, target_modules=["kv_b_proj"])
        requests.append(LoRARequest(str(number), number, tmp_path / str(number)))
    params = [SamplingParams(max_tokens=3, seed=0, lora=request) for request in requests]
    with megaroll.load(base, max_loras=1, max_lora_rank=32, **SMALL) as engine:
        alone = [bits(engine.generate([PROMPT], sampling_params=each))[0] for each in params]
    with megaroll.load(base, max_loras=2, max_lora_rank=32, **SMALL) as engine:
        assert bits(engine.generate([PROMPT] * 3, sampling_params=params)) == alone
    assert alone[0] != alone[1] != alone[2]


def test_a_hook_on_the_up_projection_is_refused_since_its_output_is_not_used(tiny):
    model = rl.training_model(tiny("deepseek_v3"), device="cpu")
    model.decoder.layers[0].self_attention.linear_kv_up_proj.register_forward_hook(
        lambda _, __, out: (2 * out[0], None)
    )
    with pytest.raises(MegarollError, match="linear_kv_up_proj"):
        rl.log_probs(model, [[1, 2]], [[3]])


def test_a_scale_that_was_changed_in_a_trainers_module_is_refused():
    with stock.on_cpu():
        model = stock.build(stock.LATENT_ARGS)
        model.decoder.layers[1].self_attention.rotary_pos_emb.beta_fast = 1.0
        with pytest.raises(MegarollError, match="beta_fast"):
            megaroll.attach(model, kv_cache_tokens=512)


@pytest.mark.heavy
def test_a_trainer_whose_down_projections_are_sharded(tmp_path):
    found = forked.run(tmp_path, {"tp2": (2, live_checks.latent_attention, tmp_path / "run")})
    assert [len(gathered) for gathered in found["tp2"]] == [4, 4]


@pytest.mark.heavy
@pytest.mark.parametrize("precision", [{"compute_dtype": "bfloat16"}, {"quantization": "int8"}])
def test_a_lower_precision_is_near_and_has_its_own_bits_in_any_chunks(tiny, precision):
    def scores(**options):
        with megaroll.load(tiny("deepseek_v3", first_k_dense_replace=2), **SMALL, **options) as engine:
            return engine.score([PROMPT[:1]], [PROMPT[1:]])[0].generated_log_probs

    lower = scores(**precision)
    assert lower == scores(max_batch_tokens=5, block_size=3, **precision) != scores()
    assert lower == pytest.approx(scores(), abs=0.15)
