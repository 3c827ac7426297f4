"""Megatron-LM's command-line arguments, to and from the config names of `config.py`."""

import math
from collections.abc import Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import hybrids
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.models.architecture import Architecture, Experts, Llama3Scaling, Rope, YarnScaling, yarn_attention_factor

# Arguments that only differ from a config field in name. The first two are those of megatron-core 0.15 and older.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "max_position_embeddings": "seq_length",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "rotary_scaling_factor": "yarn_rotary_scaling_factor",
    "mscale": "yarn_mscale",
    "mscale_all_dim": "yarn_mscale_all_dim",
}
_SWITCHES = (
    "group_query_attention",
    "untie_embeddings_and_output_weights",
    "use_rotary_position_embeddings",
    "swiglu",
    "squared_relu",
    "quick_geglu",
    "bias_gelu_fusion",
    "bias_swiglu_fusion",
)
_SAME_NAMES = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "vocab_size",
    "padded_vocab_size",
    "normalization",
    "layernorm_epsilon",
    "layernorm_zero_centered_gamma",
    "qk_layernorm",
    "qk_l2_norm",
    "activation_func_clamp_value",
    "glu_linear_offset",
    "add_bias_linear",
    "add_qkv_bias",
    "softmax_type",
    "attention_output_gate",
)
_DERIVED = ("activation_func", "bias_activation_fusion", "share_embeddings_and_output_weights")


def names() -> set[str]:
    """The arguments that we read."""
    fields = megatron_settings.defaults().keys() - {*_RENAMED.values(), *_DERIVED}
    return {*_RENAMED, *_SWITCHES, *_SAME_NAMES, *fields}


def field_of(name: str) -> str:
    """The config field that an argument sets."""
    return _RENAMED.get(name, name)


def override(args: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override under today's name also replaces the value saved under an older one."""
    stale = {name for name in ("norm_epsilon", "apply_layernorm_1p") if _RENAMED[name] in overrides}
    return {name: value for name, value in args.items() if name not in stale} | dict(overrides)


def to_config(args: Mapping[str, Any]) -> dict[str, Any]:
    """What Megatron-LM builds from these arguments."""
    config = dict(args) | {field: args[name] for name, field in _RENAMED.items() if args.get(name) is not None}
    config["share_embeddings_and_output_weights"] = not args.get("untie_embeddings_and_output_weights")
    if not args.get("group_query_attention"):
        config["num_query_groups"] = None
    if args.get("use_rotary_position_embeddings"):
        config["position_embedding_type"] = "rope"
    if args.get("swiglu"):
        config |= {"activation_func": "silu", "gated_linear_unit": True}
    elif args.get("squared_relu"):
        config["activation_func"] = "squared_relu"
    elif args.get("quick_geglu"):
        config |= {"activation_func": "quick_gelu", "gated_linear_unit": True}
    if args.get("swiglu"):
        config["bias_activation_fusion"] = args.get("bias_swiglu_fusion", True)
    else:
        config["bias_activation_fusion"] = args.get("bias_gelu_fusion", True) and args.get("add_bias_linear", True)
    return config


def from_architecture(model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that describe a model, and the config fields that no argument can set."""
    activation, gated = model.activation, model.gated_linear_unit
    args = {name: getattr(model, name) for name in _SAME_NAMES} | {
        "group_query_attention": model.num_query_groups != model.num_attention_heads,
        "max_position_embeddings": model.max_positions,
        "seq_length": model.max_positions,
        "make_vocab_size_divisible_by": math.gcd(model.padded_vocab_size, 128),
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "swiglu": gated and activation == "silu",
        "quick_geglu": gated and activation == "quick_gelu",
        "squared_relu": activation == "squared_relu",
        "bias_gelu_fusion": activation == "gelu_tanh" and model.add_bias_linear,
        "bias_swiglu_fusion": False,
        "add_position_embedding": True,
        "position_embedding_type": "learned_absolute" if model.learned_positions else "none",
        "window_size": None if model.window is None else (model.window - 1, 0),
        "window_attn_skip_freq": _pattern(model.window_layers, model.num_layers) if model.window else None,
        "num_experts": None,
    }
    args |= hybrids.to_args(model)
    fields: dict[str, Any] = {}
    if model.mtp_layers:
        args["mtp_num_layers"] = model.mtp_layers
    if model.attn_logit_softcapping:
        args["attn_logit_softcapping"] = model.attn_logit_softcapping
    if model.experts:
        args |= _expert_args(model.experts, model.num_layers)
    has_own_rope = model.mixer is not None and model.mixer.has_own_rope
    if model.rope and not has_own_rope:
        args |= _rope_args(model.rope, model.num_layers)
        if isinstance(scaling := model.rope.scaling, Llama3Scaling) and not args["use_rope_scaling"]:
            fields = _llama3_fields(scaling)
        if model.learned_positions:
            fields["add_position_table"] = True
    if model.mixer:
        of_mixer, more_fields = model.mixer.to_args(model)
        args |= {model.mixer.switch: True} | of_mixer
        fields |= more_fields
    said = megatron_config.to_architecture(to_config(args), model.padded_vocab_size, model.vocab_size)
    if (said.activation, said.gated_linear_unit) != (activation, gated):
        fields |= {"activation_func": activation, "gated_linear_unit": gated, "bias_activation_fusion": False}
    if model.softmax_scale is not None and not has_own_rope:
        fields["softmax_scale"] = model.softmax_scale
    return args, fields


def scaling_fields(scaling: Llama3Scaling | YarnScaling | None) -> dict[str, Any]:
    """The config fields that give RoPE this scaling, and no other."""
    fields: dict[str, Any] = {"rope_scaling": False}
    if isinstance(scaling, Llama3Scaling):
        fields |= _llama3_fields(scaling)
    elif scaling is not None:
        fields |= {field_of(name): value for name, value in _yarn_args(scaling).items()}
    return fields


def _llama3_fields(scaling: Llama3Scaling) -> dict[str, Any]:
    return {
        "scale_factor": scaling.factor,
        "low_freq_factor": scaling.low_freq_factor,
        "high_freq_factor": scaling.high_freq_factor,
        "old_context_len": scaling.original_max_positions,
    }


def _rope_args(rope: Rope, num_layers: int) -> dict[str, Any]:
    scaling = rope.scaling
    args = {
        "position_embedding_type": "rope",
        "rotary_base": int(rope.base) if rope.base == int(rope.base) else rope.base,
        "rotary_percent": rope.percent,
        "rotary_interleaved": rope.interleaved,
        "rotary_seq_len_interpolation_factor": rope.interpolation_factor,
        "no_rope_freq": _pattern(rope.skipped_layers, num_layers) if rope.skipped_layers else None,
        "use_rope_scaling": scaling is not None and scaling == Llama3Scaling(factor=scaling.factor),
        "rope_scaling_factor": scaling.factor if isinstance(scaling, Llama3Scaling) else 8.0,
    }
    return args | _yarn_args(scaling) if isinstance(scaling, YarnScaling) else args


def _yarn_args(scaling: YarnScaling) -> dict[str, Any]:
    usual = yarn_attention_factor(scaling.factor)
    if usual == 1 and scaling.attention_factor != 1:  # mscale only multiplies the logarithm of the factor
        raise UnsupportedError("Megatron cannot express a YaRN attention_factor with a scaling factor of 1 or less.")
    return {
        "position_embedding_type": "yarn",
        "rotary_scaling_factor": scaling.factor,
        "yarn_original_max_position_embeddings": scaling.original_max_positions,
        "yarn_beta_fast": scaling.beta_fast,
        "yarn_beta_slow": scaling.beta_slow,
        "yarn_correction_range_round_to_int": scaling.round_range,
        "mscale": (scaling.attention_factor - 1) / (usual - 1) if usual > 1 else 1.0,
        "mscale_all_dim": 0.0,
    }


def _expert_args(experts: Experts, num_layers: int) -> dict[str, Any]:
    return {
        "num_experts": experts.num_experts,
        "moe_layer_freq": 1 if len(experts.layers) == num_layers else _pattern(experts.layers, num_layers),
        **experts.megatron_settings(),
    }


def _pattern(layers: tuple[int, ...], num_layers: int) -> list[int]:
    return [int(layer in layers) for layer in range(num_layers)]
