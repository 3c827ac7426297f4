"""Gemma 2, and the language model of Gemma 3."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.checkpoints.huggingface import key_sets, spellings
from megaroll.checkpoints.huggingface.families.family import Family, Tensors
from megaroll.checkpoints.huggingface.families.llama import Mistral, layer_types
from megaroll.models.architecture import Architecture, Rope

_KEYS = (
    key_sets.WINDOWED.plus(read="hidden_activation query_pre_attn_scalar final_logit_softcapping post_norm_epsilon")
    .plus(refused="attention_bias use_bidirectional_attention")
    .plus(harmless="cache_implementation sliding_window_size")
    .ignoring("hidden_act")
)
_ROPE_BASES = {
    "full_attention": "rope_theta",
    "sliding_attention": "rope_local_base_freq",
}  # as transformers 4 has them
# From 4B on, a folder holds the language model under one of these prefixes, beside a vision tower.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class _Gemma(Mistral):
    activation_key = "hidden_activation"
    own_overrides = ("post_norm_epsilon",)
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "post_self_attn_layernorm": ["post_attention_layernorm"],
        "pre_mlp_layernorm": ["pre_feedforward_layernorm"],
        "post_mlp_layernorm": ["post_feedforward_layernorm"],
    }

    def architecture(self, config: Any) -> Architecture:
        return replace(
            super().architecture(config),
            layernorm_zero_centered_gamma=True,
            post_norms=True,
            post_norm_epsilon=getattr(config, "post_norm_epsilon", None),
            softmax_scale=checks.positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5,
            embedding_multiplier=math.sqrt(config.hidden_size),
            attn_logit_softcapping=config.attn_logit_softcapping,
            final_logit_softcapping=config.final_logit_softcapping,
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        settings = super().settings(model)
        if model.post_norm_epsilon not in (None, model.layernorm_epsilon):
            settings["post_norm_epsilon"] = model.post_norm_epsilon
        return settings | {
            "sliding_window": model.window or model.max_positions,  # transformers makes a mask of it in any case
            "layer_types": layer_types(model),
            "query_pre_attn_scalar": max(1, round(model.softmax_scale**-2))
            if model.softmax_scale
            else model.kv_channels,
            "attn_logit_softcapping": model.attn_logit_softcapping,
            "final_logit_softcapping": model.final_logit_softcapping,
        }

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.post_norms and model.hidden_size % model.num_attention_heads == 0


class Gemma2(_Gemma):
    model_class = "Gemma2ForCausalLM"
    keys = _KEYS.plus(read="attn_logit_softcapping")


class Gemma3(_Gemma):
    model_class = "Gemma3ForCausalLM"
    # transformers ignores this family's attn_logit_softcapping, and other engines apply it.
    keys = _KEYS.plus(
        read="rope_local_base_freq sliding_window_pattern",
        refused="attn_logit_softcapping",
        harmless="_sliding_window_pattern",
    )
    rope_layer_types = _ROPE_BASES

    def architecture(self, config: Any) -> Architecture:
        model = replace(super().architecture(config), qk_layernorm=True)
        local = spellings.read_rope(config, layer_type="sliding_attention")
        return replace(model, window_rope=local if model.window and local != model.rope else None)

    def read_rope(self, config: Any) -> Rope:
        return spellings.read_rope(config, layer_type="full_attention")

    def settings(self, model: Architecture) -> dict[str, Any]:
        rope = model.rope or Rope()
        ropes = {"full_attention": rope, "sliding_attention": model.window_rope or rope}
        return super().settings(model) | {
            "rope_parameters": {kind: spellings.write_rope(ropes[kind]) for kind in ropes}
        }

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        return {_LANGUAGE_MODEL.sub("", name): tensor for name, tensor in tensors.items() if not _VISION.match(name)}
