"""The fields of Megatron's TransformerConfig and GPTModel that we read, and the settings that we refuse.

A mixer's `MixerSettings` list its own. Every other field or argument that we know is in `harmless_settings.py`.
One that is in no table gets a warning.
"""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.models.architecture import MixerSettings
from megaroll.models.layers.registry import mixer_settings

# Settings that change a model's outputs in ways that we do not implement, whenever they are set.
REFUSED = (
    "final_logit_softcapping",
    "experimental_attention_variant",
    "use_legacy_models",
    "use_transformer_engine_full_layer_spec",
    "heterogeneous_layers_config_path",
    "heterogeneous_layers_config_encoded_json",
    "heterogeneous_block_specs",
    "use_mup",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "enable_mhc_connections",
    "wide_residual",
    "wide_residual_num_streams",
    "moe_apply_probs_on_input",
    "moe_shortcut_connection",
    "moe_num_hash_layers",
    "moe_use_norm_before_up_proj",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_router_force_load_balancing",
    "moe_router_force_biased",
    "restore_modelopt_state",
    "spec",
    "yaml_cfg",  # the model is then described by that file, which is not saved
    "retro_add_retriever",
    # Megatron-LM's dev branch
    "rotary_base_per_layer",
    "head_wise_attn_gate",
    "enable_hyper_connections",
    "moe_n_hash_layers",
    "linear_attention_type",
    # Llama 4 in Megatron-Bridge and NeMo
    "attention_chunk_size",
    "nope_layer_interval",
    # ModelOpt
    "export_model_type",
    "export_moe_apply_probs_on_input",
    "export_offline_model",
    "export_quant_cfg",
    "export_real_quant_cfg",
    "export_kv_cache_quant",
    "transformations",
    # slime
    "use_gated_attention",
    "custom_model_provider_path",
    # ms-swift
    "layer_types",
)
# How these three spell "off".
_OFF = {"export_model_type": "GPTModel", "export_real_quant_cfg": "None", "export_kv_cache_quant": "none"}
HYBRID_SPECS = [
    [f"megatron.core.models.{kind}.{kind}_layer_specs", f"{kind}_{use}stack_spec"]
    for kind in ("hybrid", "mamba")
    for use in ("", "inference_")
]
# The values that we do implement, of settings that are otherwise refused.
_IMPLEMENTED: dict[str, list[Any]] = {
    "experimental_attention_variant": ["gated_delta_net", "gdn"],
    "export_model_type": ["HybridModel", "MambaModel"],
    "spec": HYBRID_SPECS,
}
_HINTS = {
    "spec": "If it builds plain GPT layers",
    "custom_model_provider_path": "If it builds a plain GPTModel from the arguments",
    **dict.fromkeys(
        ("export_quant_cfg", "export_kv_cache_quant", "restore_modelopt_state", "transformations"),
        "To run the weights without ModelOpt's quantizers",
    ),
}

_DEFAULTS: dict[str, Any] = dict.fromkeys(REFUSED) | {
    "num_layers": None,
    "hidden_size": None,
    "ffn_hidden_size": None,
    "num_attention_heads": None,
    "num_query_groups": None,
    "kv_channels": None,
    "vocab_size": None,
    "seq_length": None,
    "share_embeddings_and_output_weights": False,
    "normalization": "LayerNorm",
    "layernorm_epsilon": 1e-5,
    "layernorm_zero_centered_gamma": False,
    "qk_layernorm": False,
    "qk_l2_norm": False,
    "post_self_attn_layernorm": False,  # this and the next are slime's
    "post_mlp_layernorm": False,
    "post_norm_epsilon": None,  # ours: that of those two norms, which Bridge's Gemmas leave at 1e-5
    "activation_func": "gelu",
    "gated_linear_unit": False,
    "bias_activation_fusion": False,
    "use_te_activation_func": False,
    "use_transformer_engine_op_fuser": False,
    "activation_func_clamp_value": None,
    "glu_linear_offset": 0.0,
    "add_bias_linear": True,
    "add_qkv_bias": False,
    "position_embedding_type": "learned_absolute",
    "add_position_table": False,  # ours: learned positions on top of RoPE, which ModelOpt's gpt-oss has
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "seq_len_interpolation_factor": None,
    "no_rope_freq": None,
    "rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "scale_factor": None,  # this and the next three are the Llama 3.1 classes' own RoPE scaling
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "old_context_len": 8192,
    "yarn_rotary_scaling_factor": 1.0,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": None,
    "yarn_mscale_all_dim": None,
    "yarn_correction_range_round_to_int": True,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "window_size": None,
    "window_attn_skip_freq": None,
    "num_moe_experts": None,
    "moe_ffn_hidden_size": None,
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False,
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_topk_limited_devices": None,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_expert_capacity_factor": None,
    "moe_expert_rank_capacity_factor": None,
    "moe_input_jitter_eps": None,
    "moe_shared_expert_intermediate_size": None,
    "moe_shared_expert_gate": False,
    "moe_latent_size": None,
    "attention_output_gate": False,
    "linear_attention_freq": None,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "is_hybrid_model": False,
    "hybrid_layer_pattern": None,
    "hybrid_override_pattern": None,
    "hybrid_attention_ratio": None,
    "hybrid_mlp_ratio": None,
    "mamba_num_heads": None,
    "mamba_head_dim": 64,
    "mamba_state_dim": 128,
    "mamba_num_groups": 8,
    "mtp_num_layers": None,  # the tensors tell how many there are
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
}


def defaults() -> dict[str, Any]:
    """Every setting that we read, with Megatron's default."""
    return _DEFAULTS | {name: value for mixer in mixer_settings() for name, value in mixer.defaults.items()}


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    usual = defaults()
    return usual | {name: value for name, value in settings.items() if value is not None or name not in usual}


def chosen_mixer(config: Mapping[str, Any]) -> type[MixerSettings] | None:
    """The one that `config` puts in place of attention."""
    chosen = [mixer for mixer in mixer_settings() if config.get(mixer.switch)]
    if len(chosen) > 1:
        raise UnsupportedError(f"{chosen[0].switch} is not supported with {chosen[1].switch}; turn one of them off.")
    return chosen[0] if chosen else None


def refuse_unsupported(config: Mapping[str, Any], names: Iterable[str] = REFUSED) -> None:
    for name in names:
        if config.get(name) and config[name] not in (_OFF.get(name), *_IMPLEMENTED.get(name, ())):
            hint = f" {_HINTS[name]}, pass {override_flags({name: None})}." if name in _HINTS else ""
            raise UnsupportedError(f"The checkpoint's {name}={config[name]!r:.80} is not supported.{hint}")


def override_flags(values: Mapping[str, object]) -> str:
    """The flags that set `values`, for a message. In Python they are the keyword `config_overrides`."""
    return " ".join(f"--config-override {name}={_as_shell_word(value)}" for name, value in values.items())


def _as_shell_word(value: object) -> str:
    return shlex.quote(json.dumps(value, separators=(",", ":")) if isinstance(value, dict | list) else str(value))


def saved_layout(settings: Mapping[str, Any]) -> dict[str, int]:
    kinds = ("tensor", "pipeline", "expert", "virtual_pipeline")
    layout = {f"{kind}_parallel": settings.get(f"{kind}_model_parallel_size") or 1 for kind in kinds}
    return {name: size for name, size in layout.items() if size > 1 or not name.startswith("virtual")}
