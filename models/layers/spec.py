"""The layer spec that swaps our parts into Megatron's transformer layer."""

import copy
from collections.abc import Sequence
from typing import Any

from megaroll.models import compat
from megaroll.models.layers.attention import Attention, PagedAttention
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Function, L2Norm, Norm


class Layer(compat.TransformerLayer):
    """Builds its MLP itself: releases differ in the MLP specs that they take, and in the groups that they pass on."""

    def __init__(self, config: Any, *args: Any, activation: str, place: int | None = None, **kwargs: Any) -> None:
        if place is not None:
            kwargs["layer_number"] = place
        super().__init__(config, *args, **kwargs)
        config = copy.copy(config)
        config.activation_func, config.bias_activation_fusion = Function(activation), False
        config.use_te_activation_func = config.moe_shared_expert_overlap = False
        linears = compat.MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
        self.is_moe_layer = _has_experts(config, self.layer_number - 1)
        if self.is_moe_layer:
            self.mlp = ExpertLayer(config, linears, self.layer_number, self.pg_collection)
        else:
            self.mlp = compat.MLP(config, linears, ffn_hidden_size=config.ffn_hidden_size, tp_group=self.tp_group)


def block_spec(
    config: Any,
    activation: str,
    pipeline_rank: int | None,
    virtual_stage: int | None = None,
    layers: Sequence[int] | None = None,
) -> Any:
    """The layers of one pipeline stage, and the final norm. `layers`, counted from 0, replace Megatron's choice."""
    head_norm = L2Norm if config.qk_l2_norm else Norm if config.qk_layernorm else None
    attention = compat.SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=PagedAttention,
        linear_proj=RowLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    parts = compat.TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=compat.ModuleSpec(Attention, {"attn_mask_type": compat.AttnMaskType.causal}, attention),
        self_attn_bda=compat.get_bias_dropout_add,
        pre_mlp_layernorm=Norm,
        mlp_bda=compat.get_bias_dropout_add,
        # Checkpoints spell the norms as Transformer Engine does.
        sharded_state_dict_keys_map={
            "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
            "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
        },
    )
    places: list[int | None] = [None] * compat.get_num_layers_to_build(config, virtual_stage, pipeline_rank)
    if layers is not None:  # Megatron adds its own offset to a layer's place in the stage
        places = [layer + 1 - compat.get_transformer_layer_offset(config, None, pipeline_rank) for layer in layers]
    specs = [compat.ModuleSpec(Layer, {"activation": activation, "place": place}, parts) for place in places]
    return compat.TransformerBlockSubmodules(layer_specs=specs, layer_norm=Norm)


def _has_experts(config: Any, layer: int) -> bool:
    pattern = config.moe_layer_freq
    return bool(config.num_moe_experts and (layer % pattern == 0 if isinstance(pattern, int) else pattern[layer]))
