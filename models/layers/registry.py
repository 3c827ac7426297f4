"""The kinds of block, by the names in an architecture's `LayerBlocks`."""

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
