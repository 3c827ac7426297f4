"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family
from megaroll.checkpoints.huggingface.families.llama import Mistral, layer_types
from megaroll.models.architecture import Architecture, Experts

_KEYS = key_sets.WINDOWED.plus(read="use_sliding_window max_window_layers")


class _Qwen(Mistral):
    def settings(self, model: Architecture) -> dict[str, Any]:
        settings = super().settings(model) | {"use_sliding_window": model.window is not None}
        if not self.has_experts:  # with experts, a window covers all layers
            settings["layer_types"] = layer_types(model)
        return settings


class Qwen2(_Qwen):
    model_class = "Qwen2ForCausalLM"
    keys = _KEYS

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), add_qkv_bias=True)


class Qwen3(_Qwen):
    model_class = "Qwen3ForCausalLM"
    keys = _KEYS.plus(read="attention_bias")

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), qk_layernorm=True, add_bias_linear=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"attention_bias": model.add_bias_linear}

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return in_attention


class _WithExperts(_Qwen):
    has_experts = True

    def architecture(self, config: Any) -> Architecture:
        model, step, dense = super().architecture(config), config.decoder_sparse_step, config.mlp_only_layers
        if not config.num_experts:
            return model
        experts = Experts(
            num_experts=config.num_experts,
            topk=config.num_experts_per_tok,
            ffn_hidden_size=config.moe_intermediate_size,
            layers=tuple(layer for layer in range(model.num_layers) if (layer + 1) % step == 0 and layer not in dense),
            pre_softmax=not config.norm_topk_prob,  # renormalizing the top k is a softmax over them alone
        )
        return replace(model, experts=experts)

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        return super().settings(model) | {
            "num_experts": model.experts.num_experts,
            "num_experts_per_tok": model.experts.topk,
            "moe_intermediate_size": model.experts.ffn_hidden_size,
            "norm_topk_prob": not model.experts.pre_softmax,
            "mlp_only_layers": [layer for layer in range(model.num_layers) if layer not in model.experts.layers],
        }


class Qwen3Moe(_WithExperts, Qwen3):
    model_class = "Qwen3MoeForCausalLM"
    keys = (
        key_sets.WINDOWED.plus(**key_sets.EXPERTS)
        .plus(read="attention_bias use_sliding_window moe_intermediate_size norm_topk_prob")
        .plus(read="decoder_sparse_step mlp_only_layers", harmless="max_window_layers")
    )


class Qwen2Moe(_WithExperts):
    model_class = "Qwen2MoeForCausalLM"
    keys = (
        _KEYS.plus(**key_sets.EXPERTS)
        .plus(read="qkv_bias moe_intermediate_size shared_expert_intermediate_size norm_topk_prob")
        .plus(read="decoder_sparse_step mlp_only_layers")
    )
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "mlp.shared_experts.linear_fc1": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        "mlp.shared_experts.linear_fc2": ["mlp.shared_expert.down_proj"],
    }
    layer_tensors: Mapping[str, list[str]] = {"mlp.shared_experts.gate_weight": ["mlp.shared_expert_gate.weight"]}

    def architecture(self, config: Any) -> Architecture:
        model = replace(super().architecture(config), add_qkv_bias=config.qkv_bias)
        if model.experts is None:
            return model
        width = config.shared_expert_intermediate_size
        return replace(model, experts=replace(model.experts, shared_ffn_hidden_size=width, shared_gate=True))

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        return super().settings(model) | {
            "qkv_bias": model.add_qkv_bias,
            "shared_expert_intermediate_size": model.experts.shared_ffn_hidden_size,
            "layer_types": layer_types(model),
        }

    def may_fit(self, model: Architecture) -> bool:
        return model.experts is not None and model.experts.shared_gate
