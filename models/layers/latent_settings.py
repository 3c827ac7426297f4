"""Multi-latent attention's settings, to and from Megatron's MLATransformerConfig, which has a RoPE of its own."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.models.architecture import Architecture, MixerSettings, Rope, YarnScaling, yarn_attention_factor
from megaroll.models.layers.rope import OTHER_FREQUENCIES, RotaryEmbedding

_SAME_NAMES = ("q_lora_rank", "kv_lora_rank", "qk_pos_emb_head_dim", "v_head_dim")
_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}


@dataclass(frozen=True, kw_only=True)
class Latent(MixerSettings):
    """A head's query and key have `kv_channels`, of which RoPE turns only the last."""

    block: str = "latent_attention"
    q_lora_rank: int | None  # None has no down projection
    kv_lora_rank: int
    qk_pos_emb_head_dim: int  # RoPE's channels, of which all heads share the key's
    v_head_dim: int
    attention_latent_norm_epsilon: float | None  # of the two latents' norms, which `qk_layernorm` stands for

    switch = "multi_latent_attention"
    defaults: ClassVar = _YARN | {
        "multi_latent_attention": False,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_head_dim": 128,
        "qk_pos_emb_head_dim": 64,
        "v_head_dim": 128,
        "attention_latent_norm_epsilon": None,
        "rope_type": "yarn",
        "rotary_scaling_factor": 40.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.0,
    }
    refused = "qk_l2_norm attention_output_gate"
    harmless = """cache_mla_latents mla_down_proj_fusion mla_proj_use_quantization use_fused_mla_kv_rope_quant
        use_fused_mla_q_uproj"""
    set_by_classes = """rotary_scaling_factor mscale mscale_all_dim moe_router_topk moe_router_score_function
        moe_router_topk_scaling_factor moe_router_group_topk"""
    has_own_rope = True

    @classmethod
    def read(cls, model: Architecture, config: Mapping[str, Any]) -> Architecture:
        choices = {"rope_type": ("rope", "yarn"), "position_embedding_type": ("rope", "none", "learned_absolute")}
        for name, known in choices.items():
            if config[name] not in known:
                raise UnsupportedError(
                    f"{name}={config[name]!r:.40} is not supported with {cls.switch}; these are: {', '.join(known)}."
                )
        kv_channels = config["qk_head_dim"] + config["qk_pos_emb_head_dim"]
        factor = checks.positive("rotary_scaling_factor", config["rotary_scaling_factor"])
        if (epsilon := config["attention_latent_norm_epsilon"]) is None:
            epsilon = model.layernorm_epsilon
        sizes = {name: config[name] for name in _SAME_NAMES}
        return replace(
            model,
            mixer=cls(**sizes, attention_latent_norm_epsilon=float(epsilon) if model.qk_layernorm else None),
            num_query_groups=model.num_attention_heads,
            kv_channels=kv_channels,
            add_qkv_bias=False,
            rope=_rope(config, float(factor)),
            softmax_scale=softmax_scale(kv_channels, factor, config["mscale_all_dim"]),  # under plain RoPE too
        )

    def to_args(self, model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
        rope = model.rope
        assert rope is not None
        yarn = rope.scaling if isinstance(rope.scaling, YarnScaling) else None
        factor = yarn.factor if yarn else self.defaults["rotary_scaling_factor"] if model.softmax_scale else 1.0
        args = {name: getattr(self, name) for name in _SAME_NAMES} | {
            "qk_head_dim": model.kv_channels - self.qk_pos_emb_head_dim,
            "position_embedding_type": "learned_absolute" if model.learned_positions else "rope",
            "rope_type": "yarn" if yarn else "rope",
            "apply_rope_fusion": False,
            "rotary_base": int(rope.base) if rope.base == int(rope.base) else rope.base,
            "rotary_percent": rope.percent,
            "rotary_scaling_factor": factor,
            **yarn_mscales(model, factor),
        }
        fields: dict[str, Any] = {}
        if yarn:
            fields = {"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
            fields["original_max_position_embeddings"] = yarn.original_max_positions
        if self.attention_latent_norm_epsilon != model.layernorm_epsilon:
            fields["attention_latent_norm_epsilon"] = self.attention_latent_norm_epsilon
        fields = {name: value for name, value in fields.items() if value != self.defaults[name]}
        return args | fields, fields  # Megatron-Bridge builds its config from every saved argument that names a field

    @classmethod
    def optionally_sharded(cls, config: Mapping[str, Any]) -> dict[str, int | None]:
        kv_rows = config["kv_lora_rank"] + config["qk_pos_emb_head_dim"]
        return {"linear_q_down_proj": config["q_lora_rank"], "linear_kv_down_proj": kv_rows}

    def copied(self, theirs: Any, model: Architecture, config: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        if (rotary := getattr(theirs, "rotary_pos_emb", None)) is None:
            return
        assert model.rope is not None
        yield "softmax_scale", theirs.softmax_scale, model.softmax_scale or model.kv_channels**-0.5
        yield "rotary_pos_emb", "yarn" if hasattr(rotary, "mscale") else "rope", config["rope_type"]
        if config["rope_type"] == "yarn":
            for name in ("rotary_base", *_YARN, "mscale", "mscale_all_dim"):
                yield f"rotary_pos_emb.{name}", getattr(rotary, name), config[name]
            yield "rotary_pos_emb.scaling_factor", rotary.scaling_factor, config["rotary_scaling_factor"]
        elif theirs.layer_number == 1 and not RotaryEmbedding(model.rope, self.qk_pos_emb_head_dim).matches(rotary):
            raise UnsupportedError(OTHER_FREQUENCIES)


def softmax_scale(kv_channels: int, factor: float, mscale_all_dim: float) -> float | None:
    """DeepSeek's YaRN also scales the channels that RoPE does not turn. None is the plain scale."""
    mscale = 1 + 0.1 * mscale_all_dim * math.log(max(factor, 1.0))
    return None if mscale == 1 else mscale * mscale / math.sqrt(kv_channels)


def yarn_mscales(model: Architecture, factor: float) -> dict[str, float]:
    """The two settings that give `model` its scales, with that scaling factor."""
    if (growth := 0.1 * math.log(max(factor, 1.0))) == 0:
        return {"mscale": 1.0, "mscale_all_dim": 0.0}
    of_all = math.sqrt(model.softmax_scale * math.sqrt(model.kv_channels)) if model.softmax_scale else 1.0
    scaling = model.rope.scaling if model.rope else None
    of_rope = of_all * (scaling.attention_factor if isinstance(scaling, YarnScaling) else 1.0)
    return {"mscale": round((of_rope - 1) / growth, 12), "mscale_all_dim": round((of_all - 1) / growth, 12)}


def _rope(config: Mapping[str, Any], factor: float) -> Rope:
    rope = Rope(base=float(config["rotary_base"]), interleaved=True)
    if config["rope_type"] == "rope":
        return replace(rope, percent=float(config["rotary_percent"]))
    yarn = YarnScaling(
        factor=factor,
        original_max_positions=config["original_max_position_embeddings"],
        attention_factor=yarn_attention_factor(factor, config["mscale"], config["mscale_all_dim"]),
        beta_fast=float(config["beta_fast"]),
        beta_slow=float(config["beta_slow"]),
    )
    return rope if factor == 1 else replace(rope, scaling=yarn)
