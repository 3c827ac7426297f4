"""The kinds of block, by the names in an architecture's `LayerBlocks`."""

from megaroll.models.architecture import Architecture, MixerSettings
from megaroll.models.layers.attention import Attention
from megaroll.models.layers.block import Block
from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.latent_attention import LatentAttention
from megaroll.models.layers.mlp import MLP
from megaroll.models.layers.recurrent import DeltaNetMixer, MambaMixer
from megaroll.models.layers.wide_qk_norm import WideNormAttention

BLOCKS: dict[str, type[Block]] = {
    "attention": Attention,
    "mlp": MLP,
    "experts": ExpertLayer,
    "wide_norm_attention": WideNormAttention,
    "delta_net": DeltaNetMixer,
    "mamba": MambaMixer,
    "latent_attention": LatentAttention,
}


def blocks_in(architecture: Architecture) -> list[type[Block]]:
    used = {name for layer in range(architecture.num_layers) for name in architecture.blocks_of(layer)}
    return [block for name, block in BLOCKS.items() if name in used]


def mixer_of(architecture: Architecture, layer: int) -> type[Block]:
    """`Block` itself if the layer has none."""
    return BLOCKS[name] if (name := architecture.blocks_of(layer).mixer) else Block


def mixer_settings() -> list[type[MixerSettings]]:
    return list(dict.fromkeys(block.settings for block in BLOCKS.values() if block.settings))
