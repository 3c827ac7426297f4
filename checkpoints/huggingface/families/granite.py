"""Granite, dense and with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import EXPERT, Family
from megaroll.checkpoints.huggingface.families.llama import Llama, expert_settings, experts_in_every_layer
from megaroll.models.architecture import MULTIPLIERS, Architecture

_KEYS = key_sets.DECODER.plus(
    read="attention_bias attention_multiplier embedding_multiplier residual_multiplier logits_scaling"
)


class _Granite(Family):
    def architecture(self, config: Any) -> Architecture:
        multipliers: dict[str, Any] = {name: checks.positive(name, getattr(config, name)) for name in MULTIPLIERS}
        scale = checks.positive("attention_multiplier", config.attention_multiplier)
        return replace(super().architecture(config), softmax_scale=scale, **multipliers)

    def settings(self, model: Architecture) -> dict[str, Any]:
        multipliers = {name: getattr(model, name) for name in MULTIPLIERS}
        scale = model.softmax_scale or model.kv_channels**-0.5
        return super().settings(model) | multipliers | {"attention_multiplier": scale}


class Granite(_Granite, Llama):
    model_class = "GraniteForCausalLM"
    keys = _KEYS.plus(read="mlp_bias")


class GraniteMoe(_Granite):
    model_class = "GraniteMoeForCausalLM"
    keys = _KEYS.plus(
        read="num_local_experts num_experts_per_tok", harmless="output_router_logits router_aux_loss_coef"
    )
    has_experts = True
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "mlp.router": ["block_sparse_moe.router"],
        f"{EXPERT}.linear_fc1": ["block_sparse_moe.input_linear.{}"],
        f"{EXPERT}.linear_fc2": ["block_sparse_moe.output_linear.{}"],
    }
    stored_names: Mapping[str, str] = {
        "block_sparse_moe.router": "block_sparse_moe.router.layer",
        "block_sparse_moe.input_linear.{}": "block_sparse_moe.input_linear",
        "block_sparse_moe.output_linear.{}": "block_sparse_moe.output_linear",
    }

    def architecture(self, config: Any) -> Architecture:
        experts = experts_in_every_layer(config)
        return replace(super().architecture(config), experts=experts, add_bias_linear=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | expert_settings(model) | {"attention_bias": model.add_bias_linear}

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return in_attention
