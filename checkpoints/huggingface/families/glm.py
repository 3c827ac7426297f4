"""GLM-4, and GLM-4.5 to 4.7 with their experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family
from megaroll.models.architecture import Architecture, Experts, Rope


class _Glm(Family):
    partial_rope = True

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), add_qkv_bias=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"attention_bias": model.add_qkv_bias}


class Glm4(_Glm):
    model_class = "Glm4ForCausalLM"
    keys = key_sets.DECODER.plus(read="attention_bias")
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "post_self_attn_layernorm": ["post_self_attn_layernorm"],
        "mlp.linear_fc1": ["mlp.gate_up_proj"],
        "post_mlp_layernorm": ["post_mlp_layernorm"],
    }

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), post_norms=True)

    def read_rope(self, config: Any) -> Rope:
        return replace(super().read_rope(config), interleaved=True)

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.post_norms


class Glm4Moe(_Glm):
    model_class = "Glm4MoeForCausalLM"
    has_experts = True
    keys = (
        key_sets.DECODER.plus(read="attention_bias use_qk_norm first_k_dense_replace moe_intermediate_size")
        .plus(read="n_routed_experts num_local_experts num_experts_per_tok n_shared_experts")
        .plus(read="n_group topk_group norm_topk_prob routed_scaling_factor")
        .plus(harmless="output_router_logits num_mtp_layers")
    )

    def architecture(self, config: Any) -> Architecture:
        model = replace(super().architecture(config), qk_layernorm=config.use_qk_norm)
        topk = config.num_experts_per_tok
        if bool(config.norm_topk_prob) != (topk > 1):
            raise UnsupportedError(
                f"norm_topk_prob={config.norm_topk_prob} is not supported with {topk} experts a token: "
                "Megatron normalizes the sigmoid scores of several experts, and never those of one."
            )
        experts = Experts(
            num_experts=config.n_routed_experts,
            topk=topk,
            ffn_hidden_size=config.moe_intermediate_size,
            layers=tuple(range(config.first_k_dense_replace, model.num_layers)),
            score_function="sigmoid",
            expert_bias=True,
            scaling_factor=None if config.routed_scaling_factor == 1 else float(config.routed_scaling_factor),
            shared_ffn_hidden_size=config.n_shared_experts * config.moe_intermediate_size or None,
        )
        if config.topk_group != config.n_group:
            best = None if topk // max(1, config.topk_group) == 2 else 2  # transformers ranks a group by its best two
            experts = replace(experts, num_groups=config.n_group, group_topk=config.topk_group, group_best=best)
        return replace(model, experts=experts if experts.layers else None)

    def settings(self, model: Architecture) -> dict[str, Any]:
        experts = model.experts
        assert experts is not None
        return super().settings(model) | {
            "use_qk_norm": model.qk_layernorm,
            "first_k_dense_replace": experts.layers[0],
            "moe_intermediate_size": experts.ffn_hidden_size,
            "n_routed_experts": experts.num_experts,
            "num_experts_per_tok": experts.topk,
            "n_shared_experts": (experts.shared_ffn_hidden_size or 0) // experts.ffn_hidden_size,
            "n_group": experts.num_groups or 1,
            "topk_group": experts.group_topk or 1,
            "norm_topk_prob": experts.topk > 1,
            "routed_scaling_factor": experts.scaling_factor or 1.0,
            "num_mtp_layers": 0,
        }

    def may_fit(self, model: Architecture) -> bool:
        return model.experts is not None and bool(model.experts.shared_ffn_hidden_size)
