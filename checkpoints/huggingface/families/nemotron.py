"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention with no positions, an MLP or experts."""

import math
import re
from collections.abc import Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets, spellings
from megaroll.checkpoints.huggingface.families.family import EXPERT, Family, Tensors
from megaroll.models.architecture import Architecture, Experts, LayerBlocks, Mamba

_KINDS = {
    "linear_attention": LayerBlocks("mamba", None),
    "full_attention": LayerBlocks("attention", None),
    "mlp": LayerBlocks(None, "mlp"),
    "moe": LayerBlocks(None, "experts"),
}
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_SIZES = {
    "num_heads": "mamba_num_heads",
    "head_dim": "mamba_head_dim",
    "state_dim": "ssm_state_size",
    "num_groups": "n_groups",
    "conv_kernel_dim": "conv_kernel",
}
_LACKED_KEYS = ("num_hidden_layers", "rms_norm_eps", "rope_parameters")
_STACKED = re.compile(r"(.*\.experts)\.(up_proj|down_proj)")  # as transformers has them in memory


class NemotronH(Family):
    model_class = "NemotronHForCausalLM"
    keys = (
        key_sets.TEXT.plus(read=" ".join(_SIZES.values()))
        .plus(read="layers_block_type layer_types hybrid_override_pattern num_key_value_heads head_dim")
        .plus(read="intermediate_size mlp_hidden_act mamba_hidden_act layer_norm_epsilon use_conv_bias time_step_limit")
        .plus(read="mamba_n_groups mamba_d_conv mamba_conv_bias mamba_dt_limit")
        .plus(read="n_routed_experts num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size")
        .plus(read="num_local_experts moe_latent_size routed_scaling_factor n_group topk_group norm_topk_prob")
        .plus(refused="attention_bias mlp_bias mamba_proj_bias use_bias sliding_window")
        # How it is computed or trained.
        .plus(harmless="auto_map use_mamba_kernels chunk_size mamba_chunk_size mamba_ssm_cache_dtype residual_in_fp32")
        .plus(harmless="num_logits_to_keep hidden_dropout rescale_prenorm_residual moe_shared_expert_overlap")
        .plus(harmless="time_step_min time_step_max time_step_floor mamba_dt_min mamba_dt_max mamba_dt_init_floor")
        .plus(
            harmless="output_router_logits num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern"
        )
        # The published configs have these, and transformers reads none.
        .plus(harmless="expand mamba_expand n_shared_experts time_step_rank rms_norm_eps norm_eps attention_head_dim")
        .plus(harmless="rope_theta partial_rotary_factor mamba_num_groups mamba_state_dim num_query_groups")
    )
    has_rope = False
    activation_key = "mlp_hidden_act"
    end_modules: Mapping[str, str] = {"embedding.word_embeddings": "embeddings", "decoder.final_layernorm": "norm_f"}
    layer_modules: Mapping[str, list[str]] = {
        "input_layernorm": ["norm"],
        "self_attention.linear_qkv": ["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"],
        "self_attention.linear_proj": ["mixer.o_proj"],
        **{f"self_attention.{name}": [f"mixer.{name}"] for name in ("in_proj", "conv1d", "norm", "out_proj")},
        "pre_mlp_layernorm": ["norm"],
        "mlp.linear_fc1": ["mixer.up_proj"],
        "mlp.linear_fc2": ["mixer.down_proj"],
        "mlp.router": ["mixer.gate"],
        "mlp.fc1_latent_proj": ["mixer.fc1_latent_proj"],
        "mlp.fc2_latent_proj": ["mixer.fc2_latent_proj"],
        f"{EXPERT}.linear_fc1": ["mixer.experts.{}.up_proj"],
        f"{EXPERT}.linear_fc2": ["mixer.experts.{}.down_proj"],
        "mlp.shared_experts.linear_fc1": ["mixer.shared_experts.up_proj"],
        "mlp.shared_experts.linear_fc2": ["mixer.shared_experts.down_proj"],
    }
    layer_tensors: Mapping[str, list[str]] = {
        **{f"self_attention.{name}": [f"mixer.{name}"] for name in ("A_log", "dt_bias", "D")},
        "mlp.router.expert_bias": ["mixer.gate.e_score_correction_bias"],
    }

    def architecture(self, config: Any) -> Architecture:
        blocks = tuple(_KINDS[_OLDER_KINDS.get(kind, kind)] for kind in config.layers_block_type)
        with_experts = tuple(layer for layer, each in enumerate(blocks) if each.mlp == "experts")
        return Architecture(
            num_layers=len(blocks),
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=config.head_dim,
            vocab_size=config.vocab_size,
            padded_vocab_size=config.vocab_size,
            max_positions=config.max_position_embeddings,
            tied_embeddings=config.tie_word_embeddings,
            layernorm_epsilon=config.layer_norm_epsilon,
            activation=spellings.read_activation(config.mlp_hidden_act),
            gated_linear_unit=False,
            rope=None,
            blocks=blocks,
            mamba=_mamba(config) if _KINDS["linear_attention"] in blocks else None,
            experts=_experts(config, with_experts) if with_experts else None,
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        kinds = {blocks: kind for kind, blocks in _KINDS.items()}
        settings = {key: value for key, value in super().settings(model).items() if key not in _LACKED_KEYS}
        settings |= {
            "layers_block_type": [kinds.get(blocks, "full_attention") for blocks in model.blocks],
            "layer_norm_epsilon": model.layernorm_epsilon,
            "pad_token_id": None,
        }
        if model.mamba is not None:
            settings |= {key: getattr(model.mamba, name) for name, key in _SIZES.items()}
        if (experts := model.experts) is not None:
            settings |= {
                "n_routed_experts": experts.num_experts,
                "num_experts_per_tok": experts.topk,
                "moe_intermediate_size": experts.ffn_hidden_size,
                "moe_shared_expert_intermediate_size": experts.shared_ffn_hidden_size or 1,
                "moe_latent_size": experts.latent_size,
                "routed_scaling_factor": experts.scaling_factor or 1.0,
                "n_group": experts.num_groups or 1,
                "topk_group": experts.group_topk or 1,
            }
        return settings

    def may_fit(self, model: Architecture) -> bool:
        return model.is_hybrid

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        result: Tensors = {}
        for name, tensor in tensors.items():
            name = re.sub(r"^backbone\.", "model.", name)
            if (stacked := _STACKED.fullmatch(name)) and len(tensor.shape) == 3:
                result |= {f"{stacked[1]}.{e}.{stacked[2]}.weight": part for e, part in enumerate(tensor.unbind())}
            else:
                result[name] = tensor
        return result

    def to_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        return {re.sub(r"^model\.", "backbone.", name): tensor for name, tensor in tensors.items()}


def _mamba(config: Any) -> Mamba:
    usual = {
        "mamba_hidden_act": spellings.read_activation(config.mamba_hidden_act) == "silu",
        "time_step_limit": list(config.time_step_limit) == [0, math.inf],
        "use_conv_bias": config.use_conv_bias,
    }
    for key, is_usual in usual.items():
        if not is_usual:
            raise UnsupportedError(f"{key}={getattr(config, key)!r:.60} is not supported, here or in megatron-core.")
    sizes = {name: getattr(config, key) for name, key in _SIZES.items()}
    return Mamba(**sizes, norm_epsilon=config.layer_norm_epsilon)


def _experts(config: Any, layers: tuple[int, ...]) -> Experts:
    topk, has_groups = config.num_experts_per_tok, config.topk_group != config.n_group
    if config.norm_topk_prob != (topk > 1):
        raise UnsupportedError(
            f"norm_topk_prob={config.norm_topk_prob} is not supported with num_experts_per_tok={topk}: "
            "Megatron's sigmoid router normalizes the weights of two or more experts, and only those."
        )
    if has_groups and topk // config.topk_group != 2:
        raise UnsupportedError("n_group is supported only with a num_experts_per_tok of twice topk_group.")
    return Experts(
        num_experts=config.n_routed_experts,
        topk=topk,
        ffn_hidden_size=config.moe_intermediate_size,
        layers=layers,
        score_function="sigmoid",
        expert_bias=True,
        scaling_factor=None if config.routed_scaling_factor == 1 else float(config.routed_scaling_factor),
        num_groups=config.n_group if has_groups else None,
        group_topk=config.topk_group if has_groups else None,
        shared_ffn_hidden_size=config.moe_shared_expert_intermediate_size,
        latent_size=config.moe_latent_size,
    )
