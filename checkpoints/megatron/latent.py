"""Multi-latent attention in Megatron's MLATransformerConfig, in both directions. It has RoPE settings of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.megatron.settings import DEFAULTS, refuse_unsupported
from megaroll.models.architecture import (
    Architecture,
    Latent,
    Rope,
    YarnScaling,
    latent_softmax_scale,
    yarn_attention_factor,
    yarn_mscales,
)


def with_latent_attention(model: Architecture, config: Mapping[str, Any]) -> Architecture:
    """`model` with the attention that Megatron's module makes of `config`, which has all its defaults."""
    refuse_unsupported(config, ("qk_l2_norm", "attention_output_gate"))
    if model.blocks:
        raise UnsupportedError("multi_latent_attention is not supported in a HybridModel, or beside gated delta nets.")
    for name, known in (
        ("rope_type", ("rope", "yarn")),
        ("position_embedding_type", ("rope", "none", "learned_absolute")),
    ):
        if config[name] not in known:
            raise UnsupportedError(
                f"{name}={config[name]!r:.40} is not supported with multi_latent_attention; "
                f"these are: {', '.join(known)}."
            )
    latent = Latent(
        q_lora_rank=config["q_lora_rank"],
        kv_lora_rank=config["kv_lora_rank"],
        qk_pos_emb_head_dim=config["qk_pos_emb_head_dim"],
        v_head_dim=config["v_head_dim"],
    )
    kv_channels = config["qk_head_dim"] + latent.qk_pos_emb_head_dim
    factor = checks.positive("rotary_scaling_factor", config["rotary_scaling_factor"])
    epsilon = config["attention_latent_norm_epsilon"]
    return replace(
        model,
        latent=latent,
        attention_latent_norm_epsilon=(
            float(model.layernorm_epsilon if epsilon is None else epsilon) if model.qk_layernorm else None
        ),
        num_query_groups=model.num_attention_heads,
        kv_channels=kv_channels,
        add_qkv_bias=False,
        rope=_rope(config, float(factor)),
        # It applies under plain RoPE too.
        softmax_scale=latent_softmax_scale(kv_channels, factor, config["mscale_all_dim"]),
    )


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


def to_args(model: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of its attention and RoPE, and the config fields that no argument can set."""
    latent, rope = model.latent, model.rope
    assert latent is not None and rope is not None
    yarn = rope.scaling if isinstance(rope.scaling, YarnScaling) else None
    factor = yarn.factor if yarn else DEFAULTS["rotary_scaling_factor"] if model.softmax_scale else 1.0
    mscale, mscale_all_dim = yarn_mscales(model, factor)
    args = {
        "multi_latent_attention": True,
        "q_lora_rank": latent.q_lora_rank,
        "kv_lora_rank": latent.kv_lora_rank,
        "qk_head_dim": model.kv_channels - latent.qk_pos_emb_head_dim,
        "qk_pos_emb_head_dim": latent.qk_pos_emb_head_dim,
        "v_head_dim": latent.v_head_dim,
        "position_embedding_type": "learned_absolute" if model.learned_positions else "rope",
        "rope_type": "yarn" if yarn else "rope",
        "apply_rope_fusion": False,
        "rotary_base": int(rope.base) if rope.base == int(rope.base) else rope.base,
        "rotary_percent": rope.percent,
        "rotary_scaling_factor": factor,
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
    }
    fields: dict[str, Any] = {}
    if yarn:
        fields = {"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
        fields["original_max_position_embeddings"] = yarn.original_max_positions
    if model.attention_latent_norm_epsilon != model.layernorm_epsilon:
        fields["attention_latent_norm_epsilon"] = model.attention_latent_norm_epsilon
    fields = {name: value for name, value in fields.items() if value != DEFAULTS[name]}
    return args | fields, fields  # Megatron-Bridge builds its config from every saved argument that names a field
