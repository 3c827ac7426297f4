"""Each setting that we accept gives the outputs of stock megatron-core, which also saved the checkpoint."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, assert_matches, greedy
from support.stock_megatron import GPT_ARGS, LLAMA_ARGS, MOE_ARGS

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.megatron import settings as megatron_settings

YARN = {
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "yarn_original_max_position_embeddings": 16,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
}
WINDOW = LLAMA_ARGS | {"window_size": (4, 0)}
QUICK_GEGLU = LLAMA_ARGS | {"swiglu": False, "quick_geglu": True}
SIGMOID = MOE_ARGS | {"moe_router_score_function": "sigmoid"}
SHARED = MOE_ARGS | {"moe_shared_expert_intermediate_size": 24}

# A model, and a change that must alter its outputs.
CHANGES = [
    (LLAMA_ARGS, {"group_query_attention": False}),
    (LLAMA_ARGS, {"num_query_groups": 1, "kv_channels": 8}),
    (LLAMA_ARGS, {"untie_embeddings_and_output_weights": False}),
    (LLAMA_ARGS, {"normalization": "LayerNorm"}),
    (LLAMA_ARGS, {"layernorm_epsilon": 0.01}),
    (LLAMA_ARGS, {"qk_layernorm": True, "layernorm_epsilon": 0.1}),
    (GPT_ARGS, {"qk_layernorm": True}),
    (LLAMA_ARGS, {"qk_l2_norm": True, "layernorm_epsilon": 0.1}),
    (LLAMA_ARGS, {"add_qkv_bias": True}),
    (LLAMA_ARGS, {"add_bias_linear": True}),
    (LLAMA_ARGS, {"swiglu": False}),
    (GPT_ARGS, {"bias_gelu_fusion": True}),
    (GPT_ARGS, {"squared_relu": True}),
    (LLAMA_ARGS, {"swiglu": False, "quick_geglu": True}),
    (QUICK_GEGLU, {"activation_func_clamp_value": 0.5}),
    (QUICK_GEGLU, {"glu_linear_offset": 1.0}),
    (SHARED, {"activation_func_clamp_value": 0.5}),
    (LLAMA_ARGS, {"position_embedding_type": "none"}),
    (LLAMA_ARGS, {"position_embedding_type": "learned_absolute"}),
    (LLAMA_ARGS, {"rotary_base": 500}),
    (LLAMA_ARGS, {"rotary_percent": 0.5}),
    (LLAMA_ARGS, {"rotary_interleaved": True}),
    (LLAMA_ARGS | {"rotary_interleaved": True}, {"rotary_percent": 0.5}),
    (LLAMA_ARGS, {"rotary_seq_len_interpolation_factor": 2}),
    (LLAMA_ARGS, {"use_rope_scaling": True, "rope_scaling_factor": 32.0}),
    (LLAMA_ARGS, {"no_rope_freq": 2}),
    (LLAMA_ARGS, {"no_rope_freq": [1, 0]}),
    (LLAMA_ARGS, YARN),
    (LLAMA_ARGS | YARN, {"mscale": 0.7, "mscale_all_dim": 1.0}),
    (LLAMA_ARGS | YARN, {"yarn_beta_fast": 2.0, "yarn_beta_slow": 0.2, "yarn_correction_range_round_to_int": False}),
    (LLAMA_ARGS, {"window_size": (4, 0)}),
    (WINDOW, {"window_attn_skip_freq": 2}),
    (WINDOW, {"window_attn_skip_freq": [0, 1]}),
    (LLAMA_ARGS, {"softmax_type": "off-by-one"}),
    (LLAMA_ARGS, {"softmax_type": "learnable"}),
    (LLAMA_ARGS, {"softmax_scale": 0.5}),
    (MOE_ARGS, {"moe_router_topk": 4}),
    (MOE_ARGS, {"moe_router_pre_softmax": True}),
    (MOE_ARGS, {"moe_router_pre_softmax": True, "moe_router_topk": 1}),
    (MOE_ARGS, {"moe_router_score_function": "sigmoid"}),
    (SIGMOID, {"moe_router_topk": 1}),
    (SIGMOID, {"moe_router_enable_expert_bias": True}),
    (MOE_ARGS, {"moe_router_topk_scaling_factor": 2.5}),
    (MOE_ARGS, {"moe_router_num_groups": 4, "moe_router_group_topk": 1}),
    (SIGMOID | {"moe_router_topk": 4}, {"moe_router_num_groups": 4, "moe_router_group_topk": 2}),
    (MOE_ARGS, {"moe_router_load_balancing_type": "sinkhorn"}),
    (MOE_ARGS, {"moe_router_load_balancing_type": "sinkhorn", "moe_router_topk": 1, "moe_router_pre_softmax": True}),
    (MOE_ARGS, {"moe_layer_freq": 2}),
    (MOE_ARGS, {"moe_layer_freq": [0, 1]}),
    (MOE_ARGS, {"moe_shared_expert_intermediate_size": 24}),
    (SHARED, {"moe_shared_expert_gate": True}),
    (MOE_ARGS, {"add_bias_linear": True}),
    (MOE_ARGS, {"swiglu": False, "squared_relu": True}),
]
if "activation_func_tanh_clamp_scale" in stock.FIELDS:  # the release whose fused SwiGLU clamps
    FUSED = SHARED | {"bias_swiglu_fusion": True, "activation_func_tanh_clamp_scale": None}
    CHANGES.append((FUSED, {"activation_func_clamp_value": 0.5}))
# Settings that we ignore, as they change nothing in float32.
NO_EFFECT = [
    (LLAMA_ARGS, {"bias_swiglu_fusion": True}),
    (GPT_ARGS, {"apply_residual_connection_post_layernorm": True, "fp32_residual_connection": True}),
    (GPT_ARGS, {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}),
    (MOE_ARGS, {"moe_router_dtype": "fp64", "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1}),
]


def cases(pairs):
    return [pytest.param(*pair, id=",".join(f"{name}={value}" for name, value in pair[1].items())) for pair in pairs]


@pytest.fixture(scope="module", autouse=True)
def megatron_on_cpu():
    with stock.on_cpu():
        yield


def check(args, model, folder):
    """Also converts, so that every setting is known to survive our writer."""
    stock.save_dist(model, args, folder / "run")
    output = greedy(folder / "run")
    assert_matches(output, partial(stock.log_probs, model))
    convert(folder / "run", folder / "copy", to="megatron")
    blank = stock.build(args, seed=1)
    stock.load_dist(blank, folder / "copy" / "iter_0000001")
    torch.testing.assert_close(stock.weights(blank), stock.weights(model), rtol=0, atol=0)


def distance(model, args):
    return (stock.log_probs(model, PROMPT) - stock.log_probs(stock.build(args), PROMPT)).abs().max()


@pytest.mark.parametrize(("base", "change"), cases(CHANGES))
def test_setting(base, change, tmp_path):
    model = stock.build(base | change)
    assert distance(model, base) > 3e-4
    check(base | change, model, tmp_path)


@pytest.mark.skipif("attn_logit_softcapping" not in stock.FIELDS, reason="this megatron-core has no soft-capping")
def test_soft_capped_scores(tmp_path):
    test_setting(LLAMA_ARGS, {"attn_logit_softcapping": 0.5}, tmp_path)


@pytest.mark.parametrize(("base", "change"), cases(NO_EFFECT))
def test_setting_without_effect(base, change, tmp_path):
    model = stock.build(base | change)
    assert distance(model, base) < 2e-5
    check(base | change, model, tmp_path)


@pytest.mark.parametrize(("function", "gated"), [(F.relu, False), (F.silu, False), (F.relu, True), (F.gelu, True)])
def test_activation_that_only_a_config_can_name(function, gated, tmp_path):
    args = GPT_ARGS | {"activation_func": function, "gated_linear_unit": gated}
    model = stock.build(args)
    stock.save_dist(model, args | {"activation_func": function.__name__}, tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "copy", to="megatron")
    assert_matches(greedy(tmp_path / "copy"), partial(stock.log_probs, model))


@pytest.mark.parametrize("name", ["layernorm_zero_centered_gamma", "apply_layernorm_1p"])
@pytest.mark.parametrize("args", [LLAMA_ARGS, GPT_ARGS], ids=["RMSNorm", "LayerNorm"])
def test_zero_centered_gamma(name, args, tmp_path):
    """Megatron has this only with Transformer Engine or Apex, so the reference is the model with gains 1 higher."""
    args = args | {"qk_layernorm": True}
    centered = stock.build(args)
    for key, tensor in stock.weights(centered).items():
        tensor -= float(key.endswith("layernorm.weight"))
    stock.save_dist(centered, args | {name: True}, tmp_path)
    assert_matches(greedy(tmp_path), partial(stock.log_probs, stock.build(args)))


def test_older_name_of_epsilon_and_its_override(tmp_path):
    model = stock.build(LLAMA_ARGS | {"layernorm_epsilon": 0.01})
    stock.save_dist(model, LLAMA_ARGS | {"norm_epsilon": 0.01}, tmp_path)
    assert_matches(greedy(tmp_path), partial(stock.log_probs, model))
    overridden = greedy(tmp_path, config_overrides={"layernorm_epsilon": 1e-5})
    assert_matches(overridden, partial(stock.log_probs, stock.build(LLAMA_ARGS)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(dtype, tmp_path):
    model = stock.build(SHARED).to(dtype)
    stock.save_dist(model, SHARED, tmp_path)
    assert_matches(greedy(tmp_path), partial(stock.log_probs, model.float()))


def test_padding_is_never_sampled_or_counted(tmp_path):
    model = stock.build(LLAMA_ARGS)
    stock.save_dist(model, LLAMA_ARGS | {"vocab_size": 40}, tmp_path)
    prompt = [token % 40 for token in PROMPT]
    output = greedy(tmp_path, prompt)
    assert_matches(output, lambda tokens: stock.log_probs(model, tokens)[:, :40].log_softmax(-1), prompt=prompt)


@pytest.mark.parametrize(
    "change",
    [
        *({name: 1} for name in megatron_settings.REFUSED),
        {"position_embedding_type": "mrope"},
        {"normalization": "L2Norm"},
        {"softmax_type": "sparse"},
        {"window_size": (4, 4)},
        {"activation_func": "tanh", "swiglu": False},
        {"moe_router_score_function": "sqrtsoftplus", "num_experts": 4},
        {"moe_router_load_balancing_type": "quantile_balancing", "num_experts": 4},
        {"add_bias_linear": True, "num_experts": 4, "moe_shared_expert_intermediate_size": 8},
        {"activation_func_clamp_value": 7.0, "bias_swiglu_fusion": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_rest_is_refused_by_name(change, tmp_path):
    stock.save_legacy([stock.weights(stock.build(LLAMA_ARGS))], LLAMA_ARGS | change, tmp_path)
    with pytest.raises(UnsupportedError, match=next(iter(change))):
        greedy(tmp_path)
