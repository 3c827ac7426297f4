"""An architecture and a layout as Megatron's TransformerConfig."""

from typing import Any

import torch
import torch.nn.functional as F

from megaroll.base.options import Layout
from megaroll.base.rounding import cdiv
from megaroll.models.architecture import Architecture
from megaroll.models.compat import TransformerConfig, quietly

_SAME_NAMES = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "kv_channels",
    "normalization",
    "layernorm_epsilon",
    "layernorm_zero_centered_gamma",
    "qk_layernorm",
    "qk_l2_norm",
    "gated_linear_unit",
    "glu_linear_offset",
    "add_bias_linear",
    "add_qkv_bias",
    "softmax_scale",
    "softmax_type",
    "attention_output_gate",
)


@quietly()
def transformer_config(architecture: Architecture, layout: Layout, dtype: torch.dtype) -> Any:
    config = TransformerConfig(
        **{name: getattr(architecture, name) for name in _SAME_NAMES},
        **_stages(architecture.num_layers, layout.pipeline_parallel),
        tensor_model_parallel_size=layout.tensor_parallel,
        pipeline_model_parallel_size=layout.pipeline_parallel,
        activation_func=F.silu,  # a placeholder that passes Megatron's checks; the spec gives each MLP ours
        params_dtype=dtype,
        pipeline_dtype=dtype,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    # Set after Megatron's checks, which hold for its own experts and attention kernels but not for ours.
    config.activation_func_clamp_value = architecture.activation_func_clamp_value
    config.hetereogenous_dist_checkpoint = len(set(architecture.blocks)) > 1 or architecture.is_hybrid
    for name, value in (_attention(architecture) | _experts(architecture, layout)).items():
        setattr(config, name, value)
    return config


def _attention(architecture: Architecture) -> dict[str, Any]:
    layers = range(architecture.num_layers)
    settings = dict[str, Any]()
    if architecture.rope is not None:
        settings["rotary_interleaved"] = architecture.rope.interleaved
        settings["no_rope_freq"] = [int(layer in architecture.rope.skipped_layers) for layer in layers]
    if architecture.window is not None:
        settings["window_size"] = (architecture.window - 1, 0)
        settings["window_attn_skip_freq"] = [int(layer in architecture.window_layers) for layer in layers]
    return settings


def _experts(architecture: Architecture, layout: Layout) -> dict[str, Any]:
    if (experts := architecture.experts) is None:
        return {}
    return {
        "expert_model_parallel_size": layout.expert_parallel,
        "num_moe_experts": experts.num_experts,
        "moe_layer_freq": [int(layer in experts.layers) for layer in range(architecture.num_layers)],
        **experts.megatron_settings(),
    }


def first_stage_size(layers: int, stages: int) -> int:
    return _stages(layers, stages).get("num_layers_in_first_pipeline_stage", layers // stages)


def _stages(layers: int, stages: int) -> dict[str, int]:
    """Megatron lets only the two end stages differ from the rest, so they take what does not divide."""
    if layers % stages == 0:
        return {}
    # Of the two sizes that the inner stages can have, take the one that leaves the largest stage smallest.
    inner = stages - 2
    fitting = [size for size in (layers // stages, layers // stages + 1) if layers - size * inner >= 2]
    middle = min(fitting, key=lambda size: max(size, cdiv(layers - size * inner, 2)))
    ends = layers - middle * inner
    # The last stage also computes the logits, so it gets the smaller half.
    return {"num_layers_in_first_pipeline_stage": ends - ends // 2, "num_layers_in_last_pipeline_stage": ends // 2}
