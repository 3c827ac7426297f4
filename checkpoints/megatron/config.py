"""The fields of Megatron's TransformerConfig and GPTModel, in one flat mapping, as an Architecture.

Megatron-Bridge and NeMo save these names. `args.py` brings Megatron-LM's arguments to them.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.checkpoint import MAX_EXPERTS, MAX_LAYERS
from megaroll.checkpoints.megatron import hybrids
from megaroll.checkpoints.megatron.settings import chosen_mixer, override_flags, refuse_unsupported, with_defaults
from megaroll.models.architecture import Architecture, Experts, Llama3Scaling, Rope, YarnScaling, yarn_attention_factor

logger = logging.getLogger(__name__)

_ACTIVATIONS = {name: name for name in ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu")}
_ACTIVATIONS |= dict.fromkeys(("openai_gelu", "fast_gelu", "gelu_impl"), "gelu_tanh")
_BALANCING = ("aux_loss", "seq_aux_loss", "global_aux_loss", "sinkhorn", "none")
# Megatron applies these in eval mode too, where they make a token's output depend on its batch or on chance.
_NOT_REPRODUCED = {
    "moe_expert_capacity_factor": "drops no tokens",
    "moe_expert_rank_capacity_factor": "drops no tokens",
    "moe_input_jitter_eps": "adds no noise to the router's input",
}


def to_architecture(settings: Mapping[str, Any], rows: int, vocab_size: int) -> Architecture:
    """`rows` is the height of the stored embedding table, of which `vocab_size` are real tokens."""
    config = with_defaults(settings)
    refuse_unsupported(config)
    config = hybrids.as_hybrid_model_reads(config)
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    num_layers = _size(config, "num_layers", MAX_LAYERS)
    ffn_hidden_size = config["ffn_hidden_size"] or 4 * hidden
    positions = _choice(config, "position_embedding_type", ("learned_absolute", "rope", "yarn", "none"))
    window, window_layers = _window(config, num_layers)
    fused_clamp = "activation_func_tanh_clamp_scale" in settings  # a field of 0.21, whose fused SwiGLU clamps
    model = Architecture(
        num_layers=num_layers,
        hidden_size=hidden,
        ffn_hidden_size=ffn_hidden_size,
        num_attention_heads=heads,
        num_query_groups=config["num_query_groups"] or heads,
        kv_channels=config["kv_channels"] or hidden // heads,
        vocab_size=vocab_size,
        padded_vocab_size=rows,
        max_positions=_size(config, "seq_length"),
        tied_embeddings=bool(config["share_embeddings_and_output_weights"]),
        normalization=_choice(config, "normalization", ("RMSNorm", "LayerNorm")),
        layernorm_epsilon=float(config["layernorm_epsilon"]),
        layernorm_zero_centered_gamma=bool(config["layernorm_zero_centered_gamma"]),
        qk_layernorm=bool(config["qk_layernorm"]),
        qk_l2_norm=bool(config["qk_l2_norm"]),
        post_norms=_post_norms(config),
        post_norm_epsilon=_optional_float(config["post_norm_epsilon"]),
        **_activation(config, fused_clamp),
        add_bias_linear=bool(config["add_bias_linear"]),
        add_qkv_bias=bool(config["add_qkv_bias"]),
        learned_positions=positions == "learned_absolute" or bool(config["add_position_table"]),
        rope=_rope(config, num_layers) if positions in ("rope", "yarn") else None,
        softmax_scale=_optional_float(config["softmax_scale"]),
        softmax_type=_choice(config, "softmax_type", ("vanilla", "off-by-one", "learnable")),
        attn_logit_softcapping=_optional_float(config["attn_logit_softcapping"] or None),
        window=window,
        window_layers=window_layers,
        experts=_experts(config, num_layers, ffn_hidden_size) if config["num_moe_experts"] else None,
        attention_output_gate=bool(config["attention_output_gate"]),
    )
    model = hybrids.with_blocks(model, config)
    if (mixer := chosen_mixer(config)) is None:
        return model
    refuse_unsupported(config, mixer.refused.split())
    if model.blocks:
        raise UnsupportedError(f"{mixer.switch} is not supported in a HybridModel, or beside gated delta nets.")
    return mixer.read(model, config)


def _post_norms(config: Mapping[str, Any]) -> bool:
    if bool(config["post_self_attn_layernorm"]) != bool(config["post_mlp_layernorm"]):
        raise UnsupportedError("post_self_attn_layernorm and post_mlp_layernorm are supported only together.")
    if config["post_mlp_layernorm"] and config["add_bias_linear"]:  # Megatron would add the bias after the norm
        raise UnsupportedError("post_mlp_layernorm is not supported with add_bias_linear.")
    return bool(config["post_mlp_layernorm"])


def _activation(config: Mapping[str, Any], fused_clamp: bool) -> dict[str, Any]:
    activation = _ACTIVATIONS[_choice(config, "activation_func", tuple(_ACTIVATIONS))]
    gated, clamp = bool(config["gated_linear_unit"]), _optional_float(config["activation_func_clamp_value"])
    offset = float(config["glu_linear_offset"])
    fused = config["bias_activation_fusion"] or config["use_te_activation_func"]
    fused_dense_mlp = config["use_transformer_engine_op_fuser"] and not config["num_moe_experts"]
    # The fused kernels approximate GELU with tanh, and neither clamp nor shift.
    if (fused or fused_dense_mlp) and activation == "gelu":
        activation, clamp, offset = "gelu_tanh", None, 0.0
    if fused and activation == "silu":
        offset = 0.0
        if clamp is not None and not fused_clamp:
            fusion = "bias_swiglu_fusion" if config.get("swiglu") else "bias_activation_fusion"
            if not config["bias_activation_fusion"]:
                fusion = "use_te_activation_func"
            raise UnsupportedError(
                "activation_func_clamp_value with fused SwiGLU is ignored by megatron-core 0.16 and applied by 0.21. "
                f"Pass {override_flags({'activation_func_clamp_value': None})} to ignore it, "
                f"or {override_flags({fusion: False})} to apply it."
            )
    return {
        "activation": activation,
        "gated_linear_unit": gated,
        "activation_func_clamp_value": clamp if gated else None,
        "glu_linear_offset": offset if gated else 0.0,
    }


def _rope(config: Mapping[str, Any], num_layers: int) -> Rope:
    skipped = config["no_rope_freq"] or [0] * num_layers
    if isinstance(skipped, int):
        skipped = [(layer + 1) % skipped == 0 for layer in range(num_layers)]
    rope = Rope(
        base=float(config["rotary_base"]),
        interleaved=bool(config["rotary_interleaved"]),
        skipped_layers=_marked("no_rope_freq", skipped, num_layers),
    )
    if config["position_embedding_type"] == "yarn":  # Megatron's YaRN reads none of the settings below
        return replace(rope, scaling=_yarn(config))
    scaling = None
    if config["rope_scaling"]:
        scaling = Llama3Scaling(factor=float(config["rope_scaling_factor"]))
    elif config["scale_factor"]:
        scaling = Llama3Scaling(
            factor=float(config["scale_factor"]),
            low_freq_factor=float(config["low_freq_factor"]),
            high_freq_factor=float(config["high_freq_factor"]),
            original_max_positions=config["old_context_len"],
        )
    interpolation = _optional_float(config["seq_len_interpolation_factor"])
    return replace(rope, percent=float(config["rotary_percent"]), interpolation_factor=interpolation, scaling=scaling)


def _yarn(config: Mapping[str, Any]) -> YarnScaling:
    factor, scales = float(config["yarn_rotary_scaling_factor"]), (config["yarn_mscale"], config["yarn_mscale_all_dim"])
    return YarnScaling(
        factor=factor,
        original_max_positions=config["yarn_original_max_position_embeddings"],
        attention_factor=yarn_attention_factor(factor) if None in scales else yarn_attention_factor(factor, *scales),
        beta_fast=float(config["yarn_beta_fast"]),
        beta_slow=float(config["yarn_beta_slow"]),
        round_range=bool(config["yarn_correction_range_round_to_int"]),
    )


def _window(config: Mapping[str, Any], num_layers: int) -> tuple[int | None, tuple[int, ...]]:
    if isinstance(config["window_size"], int):
        raise UnsupportedError(f"window_size={config['window_size']} is not supported; Megatron's own is a pair.")
    before, after = config["window_size"] or (-1, 0)
    if after > 0:
        raise UnsupportedError(f"window_size={config['window_size']} sees later tokens; only causal models run.")
    pattern = config["window_attn_skip_freq"] or [1] * num_layers
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(num_layers)]
    layers = _marked("window_attn_skip_freq", pattern, num_layers)
    return (before + 1, layers) if before >= 0 and layers else (None, ())  # Megatron does not count the token itself


def _experts(config: Mapping[str, Any], num_layers: int, ffn_hidden_size: int) -> Experts | None:
    pattern = config["moe_layer_freq"]
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in range(num_layers)]
    for name, difference in _NOT_REPRODUCED.items():
        if config[name]:
            logger.warning("This model was trained with %s; megaroll %s.", name, difference)
    if config["add_bias_linear"] and config["moe_shared_expert_intermediate_size"]:
        raise UnsupportedError("add_bias_linear is not supported with shared experts, here or in megatron-core.")
    experts = Experts(
        num_experts=_size(config, "num_moe_experts", MAX_EXPERTS),
        topk=config["moe_router_topk"],
        ffn_hidden_size=config["moe_ffn_hidden_size"] or ffn_hidden_size,
        layers=_marked("moe_layer_freq", pattern, num_layers),
        expert_bias=bool(config["moe_router_enable_expert_bias"]),
        shared_ffn_hidden_size=config["moe_shared_expert_intermediate_size"] or None,
        shared_gate=bool(config["moe_shared_expert_gate"] and config["moe_shared_expert_intermediate_size"]),
        latent_size=config["moe_latent_size"] or None,
    )
    return replace(experts, **_routing(config)) if experts.layers else None


def _routing(config: Mapping[str, Any]) -> dict[str, Any]:
    name = "moe_router_load_balancing_type"
    kinds = [config[name]] if isinstance(config[name], str) else config[name]
    if "sinkhorn" in [_choice({name: kind}, name, _BALANCING) for kind in kinds]:
        # Outside training, Sinkhorn routing is a plain top-k that reads no other router setting.
        return {"score_function": "sigmoid"} if config["moe_router_topk"] == 1 else {"pre_softmax": True}
    num_groups, group_topk = config["moe_router_num_groups"], config["moe_router_group_topk"]
    if not group_topk and config["moe_router_topk_limited_devices"]:
        num_groups, group_topk = config["expert_model_parallel_size"], config["moe_router_topk_limited_devices"]
    if group_topk == num_groups:  # all groups are open
        group_topk = None
    scaling_factor = config["moe_router_topk_scaling_factor"] or 1
    score_function = _choice(config, "moe_router_score_function", ("softmax", "sigmoid"))
    return {
        "score_function": score_function,
        "pre_softmax": bool(config["moe_router_pre_softmax"]) and score_function == "softmax",
        "scaling_factor": None if scaling_factor == 1 else float(scaling_factor),
        "num_groups": num_groups if group_topk else None,
        "group_topk": group_topk or None,
    }


def _size(config: Mapping[str, Any], name: str, limit: int | None = None) -> int:
    if config[name] is None:
        raise CheckpointError(f"The checkpoint's settings lack {name}; give it in config_overrides.")
    return checks.integer(name, config[name], 1, limit)


def _choice(config: Mapping[str, Any], name: str, choices: Sequence[str]) -> Any:
    if config[name] not in choices:
        raise UnsupportedError(f"{name}={config[name]!r:.80} is not supported; these are: {', '.join(choices)}.")
    return config[name]


def _marked(name: str, pattern: Sequence[int], num_layers: int) -> tuple[int, ...]:
    if len(pattern) != num_layers:
        raise CheckpointError(f"{name} lists {len(pattern)} layers, but the model has {num_layers}; correct it.")
    return tuple(layer for layer, mark in enumerate(pattern) if mark)


def _optional_float(value: Any) -> float | None:
    return None if value is None else float(value)
