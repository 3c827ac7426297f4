"""The table of families. tests/engines/test_families.py holds every row to the same checks."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from megaroll.base.errors import MegarollError


@dataclass(frozen=True)
class Row:
    """A tiny model that `tiny_hf.save_tiny` builds with transformers. TP 2 and 4, PP 2 and EP 2 must divide it."""

    config: Mapping[str, Any]
    model_type: str | None = None  # if it is not the row's name
    # Unmodified megatron-core on the iteration that `convert` wrote: True for the plain GPTModel of
    # `stock_megatron`, False if it has no such model, or a function from that folder and tokens to their logits.
    stock: bool | Callable[[Path, list[int]], Any] = True
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj", "o_proj")  # as PEFT names them
    refused: Mapping[str, str] = field(default_factory=dict)  # a check, and words of the error that it must end in
    leads: bool = False  # the first with some block, so the costly checks run on it outside `slow` too


def cases(*more, heavy=False, costly=False, only=lambda row: True):
    """A test's parameters: each row's name, and then `more`. A `costly` test of a row that does not lead is `slow`."""

    def marks(row):
        return [pytest.mark.slow] if costly and not row.leads else [pytest.mark.heavy] if heavy else []

    return [pytest.param(name, *more, marks=marks(row)) for name, row in ROWS.items() if only(row)]


def unless_refused(name, check):
    """Around a check, which must either pass or, if the row says so, end in that refusal."""
    words = ROWS[name].refused.get(check)
    return nullcontext() if words is None else pytest.raises(MegarollError, match=words)


DENSE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GRANITE = DENSE | {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.44,
    "logits_scaling": 1.5,
}
_WINDOW = {"sliding_window": 8, "head_dim": 16}
_GEMMA = DENSE | _WINDOW | {"query_pre_attn_scalar": 12, "pad_token_id": None}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False}
_LATENT = DENSE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
}
_LATENT_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale_all_dim": 0.7}
_LATENT_TARGETS = ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
_QWEN_HYBRID = DENSE | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_QWEN_HYBRID_EXPERTS = _QWEN_HYBRID | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_NEMOTRON = {name: value for name, value in DENSE.items() if name != "num_hidden_layers"} | {
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "n_groups": 4,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}


def _stock_hybrid(folder: Path, tokens: list[int]) -> Any:
    from support import stock_hybrids

    return stock_hybrids.logits(folder, tokens)


ROWS = {
    "llama": Row(DENSE),
    "mistral": Row(DENSE | {"sliding_window": 8}),
    "qwen2": Row(DENSE),
    "qwen3": Row(DENSE | {"head_dim": 32}),
    "gpt2": Row({"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 256}, lora_targets=("c_attn", "c_fc")),
    "mixtral": Row(DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": Row(DENSE | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}),
    "granite": Row(_GRANITE, stock=False),
    "granitemoe": Row(
        _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 32}, stock=False
    ),
    "qwen2_moe": Row(DENSE | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}),
    "gpt_oss": Row(
        DENSE
        | _WINDOW
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "rope_parameters": _YARN},
    ),
    "glm4": Row(DENSE | {"head_dim": 16, "pad_token_id": None}, stock=False, lora_targets=("k_proj", "gate_up_proj")),
    "glm4_moe": Row(
        DENSE
        | _EXPERTS
        | {"n_routed_experts": 8, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True}
    ),
    "gemma2": Row(
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        stock=False,
        lora_targets=("q_proj", "o_proj", "down_proj"),
        leads=True,
    ),
    "gemma3_text": Row(
        _GEMMA
        | {
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
        stock=False,
        leads=True,
    ),
    "olmoe": Row(DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": None}, stock=False),
    "minimax_m2": Row(
        DENSE | {"num_local_experts": 4, "num_experts_per_tok": 3, "head_dim": 32, "rotary_dim": 16},
        stock=False,
        leads=True,
    ),
    "deepseek_v3": Row(
        _LATENT | {"n_group": 4, "topk_group": 2, "rope_parameters": _LATENT_YARN | {"mscale": 1.0}},
        lora_targets=("q_a_proj", "q_b_proj", *_LATENT_TARGETS),
        leads=True,
    ),
    # With Moonlight's plain query projection. transformers opens both as DeepSeek V3.
    "kimi_k2": Row(
        _LATENT
        | {
            "q_lora_rank": None,
            "n_group": 1,
            "topk_group": 1,
            "rope_parameters": _LATENT_YARN | {"mscale": 1.0, "beta_fast": 1.0},
        },
        model_type="deepseek_v3",
        lora_targets=("q_proj", "kv_b_proj"),
    ),
    # Megatron ranks a group of experts otherwise.
    "deepseek_v2": Row(
        _LATENT
        | {"q_lora_rank": None, "n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
        | {"routed_scaling_factor": 2.0, "rope_parameters": _LATENT_YARN | {"mscale": 0.7}},
        stock=False,
        lora_targets=("q_proj", *_LATENT_TARGETS),
    ),
    "glm4_moe_lite": Row(_LATENT | {"v_head_dim": 24, "rms_norm_eps": 1e-4}, lora_targets=_LATENT_TARGETS),
}
ROWS |= {
    "qwen3_5_text": Row(
        _QWEN_HYBRID,
        stock=_stock_hybrid,
        lora_targets=("q_proj", "v_proj", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
        leads=True,
    ),
    "qwen3_5_moe_text": Row(_QWEN_HYBRID_EXPERTS, stock=_stock_hybrid, lora_targets=("in_proj_z", "k_proj")),
    "qwen3_next": Row(_QWEN_HYBRID_EXPERTS, stock=_stock_hybrid, lora_targets=("in_proj_qkvz", "in_proj_ba")),
    "nemotron_h": Row(
        _NEMOTRON | {"hybrid_override_pattern": "M-*EM", "moe_latent_size": 32},
        stock=_stock_hybrid,
        lora_targets=("in_proj", "q_proj", "o_proj"),
        leads=True,
    ),
}
