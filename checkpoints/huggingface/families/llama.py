"""Llama, Mistral and Mixtral."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import EXPERT, Family
from megaroll.models.architecture import Architecture, Experts


class Llama(Family):
    model_class = "LlamaForCausalLM"
    keys = key_sets.DECODER.plus(read="attention_bias mlp_bias")

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), add_bias_linear=config.attention_bias or config.mlp_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"attention_bias": model.add_bias_linear, "mlp_bias": model.add_bias_linear}

    def may_fit(self, model: Architecture) -> bool:
        # Its config refuses heads that do not divide the width, and Mistral's fits such a model as well.
        return super().may_fit(model) and model.hidden_size % model.num_attention_heads == 0

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return bool(config.attention_bias if in_attention else config.mlp_bias)


class Mistral(Family):
    model_class = "MistralForCausalLM"
    keys = key_sets.WINDOWED

    def architecture(self, config: Any) -> Architecture:
        model, layers = super().architecture(config), tuple(range(config.num_hidden_layers))
        if not config.sliding_window:
            return model
        if kinds := getattr(config, "layer_types", None):
            layers = tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
        return replace(model, window=config.sliding_window, window_layers=layers) if layers else model

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"sliding_window": model.window}


class Mixtral(Mistral):
    model_class = "MixtralForCausalLM"
    keys = key_sets.WINDOWED.plus(**key_sets.EXPERTS)
    has_experts = True
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "mlp.router": ["block_sparse_moe.gate"],
        f"{EXPERT}.linear_fc1": ["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"],
        f"{EXPERT}.linear_fc2": ["block_sparse_moe.experts.{}.w2"],
    }

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), experts=experts_in_every_layer(config))

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | expert_settings(model)


def layer_types(model: Architecture) -> list[str]:
    windowed = (layer in model.window_layers for layer in range(model.num_layers))
    return ["sliding_attention" if each else "full_attention" for each in windowed]


def experts_in_every_layer(config: Any) -> Experts:
    return Experts(
        num_experts=config.num_local_experts,
        topk=config.num_experts_per_tok,
        ffn_hidden_size=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
    )


def expert_settings(model: Architecture) -> dict[str, Any]:
    assert model.experts is not None
    return {
        "num_local_experts": model.experts.num_experts,
        "num_experts_per_tok": model.experts.topk,
        "intermediate_size": model.experts.ffn_hidden_size,
    }
