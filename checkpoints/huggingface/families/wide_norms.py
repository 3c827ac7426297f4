"""OLMoE and MiniMax-M2, whose QK norms span all heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family, Tensors
from megaroll.checkpoints.huggingface.families.llama import Mixtral, expert_settings, experts_in_every_layer
from megaroll.models.architecture import Architecture, Rope

# MiniMax's own config has these switches, and transformers' class builds the model that these values describe.
_MINIMAX_SWITCHES = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "layernorm_full_attention_beta": 1.0,
    "layernorm_mlp_beta": 1.0,
}


def _rotary_dim(model: Architecture) -> int:
    return round(model.kv_channels * model.rope.percent) if model.rope else model.kv_channels


class _WideNorms(Family):
    has_experts = True

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), qk_layernorm=True, qk_norm_across_heads=True)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | expert_settings(model)

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.qk_norm_across_heads


class Olmoe(_WideNorms):
    model_class = "OlmoeForCausalLM"
    keys = key_sets.DECODER.plus(**key_sets.EXPERTS).plus(read="attention_bias norm_topk_prob", refused="clip_qkv")

    def architecture(self, config: Any) -> Architecture:
        experts = replace(experts_in_every_layer(config), pre_softmax=not config.norm_topk_prob)
        return replace(super().architecture(config), experts=experts, add_bias_linear=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        settings = super().settings(model)
        settings["num_experts"] = settings.pop("num_local_experts")
        return settings | {"norm_topk_prob": not model.experts.pre_softmax, "attention_bias": model.add_bias_linear}

    def may_fit(self, model: Architecture) -> bool:
        # transformers sizes its norms by the width, whatever `head_dim` says.
        return super().may_fit(model) and model.hidden_size == model.num_attention_heads * model.kv_channels

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return in_attention


class MiniMaxM2(_WideNorms):
    model_class = "MiniMaxM2ForCausalLM"
    partial_rope = True
    keys = (
        key_sets.DECODER.plus(**key_sets.EXPERTS)
        .plus(read=" ".join(_MINIMAX_SWITCHES))
        .plus(read="rotary_dim attn_type_list", refused="sliding_window shared_intermediate_size")
        .plus(harmless="auto_map use_mtp num_mtp_modules mtp_transformer_layers")
        .plus(harmless="layernorm_linear_attention_beta mlp_intermediate_size shared_moe_mode")  # of blocks it lacks
    )
    layer_modules = Mixtral.layer_modules
    layer_tensors: Mapping[str, list[str]] = {"mlp.router.expert_bias": ["block_sparse_moe.e_score_correction_bias"]}

    def architecture(self, config: Any) -> Architecture:
        for name, value in _MINIMAX_SWITCHES.items():
            if getattr(config, name, value) != value:
                raise UnsupportedError(f"{name}={getattr(config, name)!r:.40} is not supported; only {value!r} is.")
        if any(kind != 1 for kind in getattr(config, "attn_type_list", None) or ()):
            raise UnsupportedError("attn_type_list has layers of linear attention, which are not supported.")
        if config.num_experts_per_tok == 1:
            raise UnsupportedError("num_experts_per_tok=1 is not supported: Megatron would not normalize that score.")
        experts = replace(experts_in_every_layer(config), score_function="sigmoid", expert_bias=True)
        model = replace(super().architecture(config), experts=experts)
        if getattr(config, "rotary_dim", None) not in (None, _rotary_dim(model)):
            raise UnsupportedError(
                "rotary_dim and the partial_rotary_factor of rope_parameters differ; make them agree."
            )
        return model

    def read_rope(self, config: Any) -> Rope:
        """The released config has only `rotary_dim`, which older releases of transformers ignore."""
        rope, size = super().read_rope(config), getattr(config, "rotary_dim", None)
        if size is None or config.rope_parameters.get("partial_rotary_factor") is not None:
            return rope
        return replace(rope, percent=checks.integer("rotary_dim", size, 2, config.head_dim) / config.head_dim)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"rotary_dim": _rotary_dim(model)}  # which other engines read

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.experts is not None and model.experts.topk > 1

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        """In memory, transformers calls the block `mlp`."""
        return {name.replace(".mlp.e_score_", ".block_sparse_moe.e_score_"): tensors[name] for name in tensors}
