"""The specs that swap our parts into Megatron's TransformerBlock."""

from collections.abc import Sequence

from megaroll.models import compat
from megaroll.models.architecture import Architecture, LayerBlocks
from megaroll.models.layers.decoder_layer import DecoderLayer, MegatronLayer
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.registry import BLOCKS


def decoder_spec(
    config: compat.TransformerConfig,
    architecture: Architecture,
    pipeline_rank: int,
    layers: Sequence[int] | None = None,
) -> compat.TransformerBlockSubmodules:
    """For our own models: a pipeline stage's layers. `layers`, counted from 0, replace Megatron's choice of them."""
    offset = compat.get_transformer_layer_offset(config, None, pipeline_rank)
    if layers is None:
        layers = range(offset, offset + compat.get_num_layers_to_build(config, None, pipeline_rank))
    specs = []
    for layer in layers:
        params = {"architecture": architecture, "number_in_stage": layer + 1 - offset}
        specs.append(compat.ModuleSpec(DecoderLayer, params, _submodules(architecture, architecture.blocks_of(layer))))
    return compat.TransformerBlockSubmodules(layer_specs=specs, layer_norm=Norm)


def trainer_spec(
    config: compat.TransformerConfig, architecture: Architecture, pipeline_rank: int | None, virtual_stage: int | None
) -> compat.TransformerBlockSubmodules:
    """For a trainer's unmodified GPTModel. With no `pipeline_rank`, Megatron's global parallel state gives it.

    Each layer picks its MLP by its own number, so several virtual stages may share the result if all mixers are alike.
    """
    num_layers = compat.get_num_layers_to_build(config, virtual_stage, pipeline_rank)
    layers = [0] * num_layers
    if architecture.blocks:
        offset = compat.get_transformer_layer_offset(config, virtual_stage, pipeline_rank)
        layers = list(range(offset, offset + num_layers))
    submodules = (_submodules(architecture, architecture.blocks_of(layer)) for layer in layers)
    specs = [compat.ModuleSpec(MegatronLayer, {"architecture": architecture}, each) for each in submodules]
    return compat.TransformerBlockSubmodules(layer_specs=specs, layer_norm=Norm)


def _submodules(architecture: Architecture, blocks: LayerBlocks) -> compat.TransformerLayerSubmodules:
    keys = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}  # checkpoints spell norms as Transformer Engine does
    submodules = compat.TransformerLayerSubmodules(sharded_state_dict_keys_map=keys)
    if blocks.mixer is not None:
        mixer = BLOCKS[blocks.mixer]
        for fused, ours in () if mixer.saved_unfused else mixer.fused_norms.items():
            keys[ours] = fused.replace("self_attention.", mixer.saved_as)
        keys["self_attention."] = mixer.saved_as  # last, as the first prefix that matches is taken
        submodules.input_layernorm = Norm
        submodules.self_attention = compat.ModuleSpec(mixer, {"architecture": architecture})
        submodules.self_attn_bda = compat.get_bias_dropout_add
    if blocks.mlp is not None:
        submodules.pre_mlp_layernorm = Norm
        submodules.mlp_bda = compat.get_bias_dropout_add
    return submodules
