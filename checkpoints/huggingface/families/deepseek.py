"""The families with multi-latent attention: DeepSeek V2 and V3, which Moonlight is too, Kimi K2 and GLM-4.7-Flash."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family, Tensors
from megaroll.models.architecture import Architecture, Experts, YarnScaling
from megaroll.models.layers.latent_settings import Latent, softmax_scale, yarn_mscales

_LATENT_EPSILON = 1e-6  # transformers' own, whatever `rms_norm_eps` says
_KEYS = (
    key_sets.DECODER.plus(read="q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim")
    .plus(read="n_routed_experts n_shared_experts num_experts_per_tok moe_intermediate_size")
    .plus(read="n_group topk_group topk_method scoring_func norm_topk_prob routed_scaling_factor moe_layer_freq")
    .plus(read="attention_latent_norm_epsilon", refused="attention_bias mlp_bias index_topk")
    # `auto_map` names the model's own code, which transformers' class has replaced. We never run it.
    .plus(harmless="auto_map ep_size aux_loss_alpha seq_aux output_router_logits router_aux_loss_coef")
    .plus(harmless="num_mtp_layers")
)


class _DeepSeek(Family):
    has_experts = True
    own_overrides = ("attention_latent_norm_epsilon",)
    layer_modules: Mapping[str, list[str]] = {
        **{ours: theirs for ours, theirs in Family.layer_modules.items() if not ours.startswith("self_attention.")},
        "self_attention.linear_q_proj": ["self_attn.q_proj"],
        "self_attention.linear_q_down_proj": ["self_attn.q_a_proj"],
        "self_attention.q_layernorm": ["self_attn.q_a_layernorm"],
        "self_attention.linear_q_up_proj": ["self_attn.q_b_proj"],
        "self_attention.linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
        "self_attention.kv_layernorm": ["self_attn.kv_a_layernorm"],
        "self_attention.linear_kv_up_proj": ["self_attn.kv_b_proj"],
        "self_attention.linear_proj": ["self_attn.o_proj"],
    }

    def architecture(self, config: Any) -> Architecture:
        model = super().architecture(config)
        assert model.rope is not None
        rope = replace(model.rope, interleaved=bool(getattr(config, "rope_interleave", True)))
        if isinstance(yarn := rope.scaling, YarnScaling) and yarn.factor == yarn.attention_factor == 1:
            rope = replace(rope, scaling=None)
        kv_channels = config.qk_nope_head_dim + config.qk_rope_head_dim
        _require(config, num_key_value_heads=(model.num_attention_heads,), qk_head_dim=(kv_channels,))
        _require(config, head_dim=(config.qk_rope_head_dim,))
        scaling = config.rope_parameters if config.rope_parameters.get("rope_type", "default") != "default" else {}
        epsilon = getattr(config, "attention_latent_norm_epsilon", None)
        return replace(
            model,
            mixer=Latent(
                q_lora_rank=config.q_lora_rank,
                kv_lora_rank=config.kv_lora_rank,
                qk_pos_emb_head_dim=config.qk_rope_head_dim,
                v_head_dim=config.v_head_dim,
                attention_latent_norm_epsilon=_LATENT_EPSILON if epsilon is None else epsilon,
            ),
            qk_layernorm=True,
            num_query_groups=model.num_attention_heads,
            kv_channels=kv_channels,
            rope=rope,
            softmax_scale=softmax_scale(kv_channels, scaling.get("factor") or 1, scaling.get("mscale_all_dim") or 0),
            experts=self._experts(config),
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        latent, experts = model.mixer, model.experts
        assert isinstance(latent, Latent)
        settings: dict[str, Any] = super().settings(model) | {
            "q_lora_rank": latent.q_lora_rank,
            "kv_lora_rank": latent.kv_lora_rank,
            "qk_nope_head_dim": model.kv_channels - latent.qk_pos_emb_head_dim,
            "qk_rope_head_dim": latent.qk_pos_emb_head_dim,
            "v_head_dim": latent.v_head_dim,
            "first_k_dense_replace": experts.layers[0] if experts else model.num_layers,
            "num_nextn_predict_layers": 0,
        }
        del settings["head_dim"]  # here it means RoPE's channels
        if model.rope and isinstance(yarn := model.rope.scaling, YarnScaling):
            settings["rope_parameters"] |= yarn_mscales(model, yarn.factor)
        if experts is None:
            return settings
        return settings | {
            "n_routed_experts": experts.num_experts,
            "num_experts_per_tok": experts.topk,
            "moe_intermediate_size": experts.ffn_hidden_size,
            "n_shared_experts": (experts.shared_ffn_hidden_size or 0) // experts.ffn_hidden_size,
            "n_group": experts.num_groups or 1,
            "topk_group": experts.group_topk or 1,
            "routed_scaling_factor": experts.scaling_factor or 1.0,
        }

    def may_fit(self, model: Architecture) -> bool:
        return isinstance(model.mixer, Latent)

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        """With no shared experts, transformers saves empty ones."""
        return {name: tensor for name, tensor in tensors.items() if tensor.num_bytes}

    def _expert_layers(self, config: Any) -> tuple[int, ...]:
        return tuple(range(config.first_k_dense_replace, config.num_hidden_layers))

    def _routing(self, config: Any) -> dict[str, Any]:
        """Fields of `Experts`. `group_best` is 0 if the groups play no part."""
        raise NotImplementedError

    def _experts(self, config: Any) -> Experts | None:
        _require(config, moe_layer_freq=(1,))
        if not (layers := self._expert_layers(config)):
            return None
        topk = checks.integer("num_experts_per_tok", config.num_experts_per_tok, 1)
        routing = self._routing(config)
        if routing["group_best"] and config.topk_group and config.topk_group != config.n_group:
            routing |= {"num_groups": config.n_group, "group_topk": config.topk_group}
        if "num_groups" not in routing or routing["group_best"] == topk // config.topk_group:
            routing["group_best"] = None
        factor = checks.positive("routed_scaling_factor", config.routed_scaling_factor)
        return Experts(
            num_experts=config.n_routed_experts,
            topk=topk,
            ffn_hidden_size=config.moe_intermediate_size,
            layers=layers,
            scaling_factor=None if factor == 1 else float(factor),
            shared_ffn_hidden_size=config.moe_intermediate_size * config.n_shared_experts or None,
            **routing,
        )


class DeepSeekV2(_DeepSeek):
    model_class = "DeepseekV2ForCausalLM"
    keys = replace(_KEYS, read=_KEYS.read - {"head_dim"}).plus(
        read="num_experts first_k_dense_replace", harmless="head_dim"
    )

    def settings(self, model: Architecture) -> dict[str, Any]:
        has_groups = model.experts is not None and model.experts.group_topk
        return super().settings(model) | {"topk_method": "group_limited_greedy" if has_groups else "greedy"}

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.hidden_size % model.num_attention_heads == 0  # its config insists

    def _routing(self, config: Any) -> dict[str, Any]:
        # DeepSeek's own code follows `norm_topk_prob`, and transformers ignores it. No released model sets it.
        _require(config, scoring_func=("softmax",), norm_topk_prob=(False, None))
        _require(config, topk_method=("greedy", "group_limited_greedy"))
        return {"pre_softmax": True, "group_best": 0 if config.topk_method == "greedy" else 1}


class DeepSeekV3(_DeepSeek):
    model_class = "DeepseekV3ForCausalLM"
    keys = _KEYS.plus(read="num_local_experts rope_interleave first_k_dense_replace")

    def settings(self, model: Architecture) -> dict[str, Any]:
        routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # for vLLM and SGLang
        return super().settings(model) | routing | {"rope_interleave": model.rope is None or model.rope.interleaved}

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and (model.experts is None or model.experts.topk > 1)

    def _routing(self, config: Any) -> dict[str, Any]:
        _require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",), norm_topk_prob=(True,))
        if config.num_experts_per_tok == 1:  # Megatron's router leaves a single weight as it is
            raise UnsupportedError("norm_topk_prob is not supported with num_experts_per_tok=1.")
        return {"score_function": "sigmoid", "expert_bias": True, "group_best": 2}


class KimiK2(DeepSeekV3):
    config_type = "deepseek_v3"

    def may_fit(self, model: Architecture) -> bool:
        return False  # transformers opens it only as DeepSeek V3


class Glm4MoeLite(DeepSeekV3):
    model_class = "Glm4MoeLiteForCausalLM"
    keys = _KEYS.plus(read="num_local_experts rope_interleave mlp_layer_types", harmless="first_k_dense_replace")

    def settings(self, model: Architecture) -> dict[str, Any]:
        sparse = model.experts.layers if model.experts else ()
        kinds = ["sparse" if layer in sparse else "dense" for layer in range(model.num_layers)]
        return super().settings(model) | {"mlp_layer_types": kinds}

    def _expert_layers(self, config: Any) -> tuple[int, ...]:
        return tuple(layer for layer in range(config.num_hidden_layers) if config.mlp_layer_types[layer] == "sparse")


def _require(config: Any, **allowed: tuple[Any, ...]) -> None:
    """Refuse other values of these keys, where the config has them."""
    for key, values in allowed.items():
        if (value := getattr(config, key, values[0])) not in values:
            raise UnsupportedError(f"{key}={value!r:.40} is not supported for {config.model_type} models.")
