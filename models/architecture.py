"""A model's architecture as plain data, under Megatron's names where it has one."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from megaroll.base.errors import UnsupportedError

ActivationName = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"]
MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_positions: int = 8192


@dataclass(frozen=True, kw_only=True)
class YarnScaling:
    factor: float
    original_max_positions: int
    attention_factor: float  # multiplies the cosines and sines
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    round_range: bool = True

    @property
    def reach(self) -> int:
        """The positions that it stretches the original ones over."""
        return int(self.factor * self.original_max_positions)


def yarn_attention_factor(factor: float, mscale: float = 1.0, mscale_all_dim: float = 0.0) -> float:
    """What Megatron and transformers both derive, where a config does not state it."""
    growth = 0.1 * math.log(max(factor, 1.0))
    return (1 + mscale * growth) / (1 + mscale_all_dim * growth)


@dataclass(frozen=True, kw_only=True)
class Rope:
    base: float = 10000.0
    percent: float = 1.0
    interleaved: bool = False
    interpolation_factor: float | None = None  # positions are divided by it
    scaling: Llama3Scaling | YarnScaling | None = None
    skipped_layers: tuple[int, ...] = ()  # counted from 0, like every layer list here
    bfloat16: bool = False  # whether the cosines and sines are rounded to it


@dataclass(frozen=True, kw_only=True)
class Experts:
    num_experts: int
    topk: int
    ffn_hidden_size: int
    layers: tuple[int, ...]  # the others are dense
    score_function: Literal["softmax", "sigmoid"] = "softmax"
    pre_softmax: bool = False
    expert_bias: bool = False
    scaling_factor: float | None = None
    num_groups: int | None = None
    group_topk: int | None = None
    group_best: int | None = None  # the scores whose sum ranks a group, if not Megatron's `topk // group_topk`
    shared_ffn_hidden_size: int | None = None
    shared_gate: bool = False
    latent_size: int | None = None  # the width of the routed experts' inputs and outputs, if not the hidden size

    def megatron_settings(self) -> dict[str, object]:
        """The fields that Megatron-LM's arguments and its TransformerConfig spell alike."""
        return {
            "moe_ffn_hidden_size": self.ffn_hidden_size,
            "moe_router_topk": self.topk,
            "moe_router_score_function": self.score_function,
            "moe_router_pre_softmax": self.pre_softmax,
            "moe_router_enable_expert_bias": self.expert_bias,
            "moe_router_topk_scaling_factor": self.scaling_factor,
            "moe_router_num_groups": self.num_groups,
            "moe_router_group_topk": self.group_topk,
            "moe_shared_expert_intermediate_size": self.shared_ffn_hidden_size,
            "moe_shared_expert_gate": self.shared_gate,
            "moe_latent_size": self.latent_size,
        }


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The sizes of a gated delta net. Megatron and transformers both put `linear_` before these names."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int = 4


@dataclass(frozen=True, kw_only=True)
class Mamba:
    """The sizes of a Mamba-2 mixer. Megatron has no setting for the last two."""

    num_heads: int
    head_dim: int
    state_dim: int
    num_groups: int
    conv_kernel_dim: int = 4
    norm_epsilon: float = 1e-5


@dataclass(frozen=True, kw_only=True)
class MixerSettings:
    """Of a mixer that takes attention's place in every layer. Its block names the subclass as `settings`.

    Its fields are reported and stored among the Architecture's, so their names must differ from those.
    """

    block: str  # its name in `layers.registry.BLOCKS`

    # Fields of Megatron's config. A string lists names.
    switch: ClassVar[str]  # the one that turns it on
    defaults: ClassVar[dict[str, Any]]  # those that only it reads, the switch included
    refused: ClassVar[str] = ""  # beside it
    harmless: ClassVar[str] = ""
    set_by_classes: ClassVar[str] = ""  # a family's class in Bridge or NeMo may have other defaults, and not save them
    has_own_rope: ClassVar[bool] = False  # whether its fields decide `rope` and `softmax_scale`, and GPTModel's do not

    @classmethod
    def read(cls, model: "Architecture", config: Mapping[str, Any]) -> "Architecture":
        """`model` with this mixer, as Megatron makes it of `config`, which has all its defaults."""
        raise NotImplementedError

    def to_args(self, model: "Architecture") -> tuple[dict[str, Any], dict[str, Any]]:
        """Megatron-LM's arguments beside the switch, and the config fields that no argument can set."""
        raise NotImplementedError

    @classmethod
    def optionally_sharded(cls, config: Mapping[str, Any]) -> dict[str, int | None]:
        """Its modules whose weight we keep whole and some of Megatron's specs shard, with the unsharded rows."""
        return {}

    def copied(self, theirs: Any, model: "Architecture", config: Mapping[str, Any]) -> Iterable[tuple[str, Any, Any]]:
        """What a trainer's module has copied from `config`: each attribute, its value, and the value it must have."""
        return ()


class LayerBlocks(NamedTuple):
    """The two blocks of a layer, by their names in `layers.registry.BLOCKS`. None leaves one out, with its norm."""

    mixer: str | None
    mlp: str | None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that decides a model's outputs, apart from its weights. It knows of no layout."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int  # real tokens
    padded_vocab_size: int  # stored rows
    max_positions: int
    tied_embeddings: bool = False

    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False
    qk_layernorm: bool = False
    qk_l2_norm: bool = False
    qk_norm_across_heads: bool = False  # `qk_layernorm` takes all of a token's queries, or keys, as one vector
    post_norms: bool = False  # sandwich norms: each block's output is normalized too
    post_norm_epsilon: float | None = None  # theirs, if it is not `layernorm_epsilon`

    activation: ActivationName = "silu"
    gated_linear_unit: bool = True
    activation_func_clamp_value: float | None = None
    glu_linear_offset: float = 0.0
    add_bias_linear: bool = False  # on every linear layer of a block, the router included
    add_qkv_bias: bool = False

    learned_positions: bool = False
    rope: Rope | None = field(default_factory=Rope)
    softmax_scale: float | None = None  # None is 1 / sqrt(kv_channels)
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] = "vanilla"
    window: int | None = None  # positions that a token sees, its own included
    window_layers: tuple[int, ...] = ()
    window_rope: Rope | None = None  # if those layers have another than `rope`
    attn_logit_softcapping: float | None = None  # a score x becomes cap * tanh(x / cap)
    final_logit_softcapping: float | None = None  # and so does a logit
    mixer: MixerSettings | None = None  # if not plain attention

    # Granite's, under transformers' names. Megatron has the first and the last only as a part of muP.
    embedding_multiplier: float = 1.0  # of the first layer's input
    residual_multiplier: float = 1.0  # of each block's output
    logits_scaling: float = 1.0  # divides the logits

    attention_output_gate: bool = False  # whether each head's output is multiplied by a sigmoid
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None

    experts: Experts | None = None
    blocks: tuple[LayerBlocks, ...] = ()  # of each layer, where they are not attention and then an MLP or `experts`
    mtp_layers: int = 0  # of multi-token prediction. They draft, and change no output; see `Checkpoint.with_mtp`
    vision: "Vision | NativeVision | None" = None
    speech: "Speech | None" = None

    @property
    def multipliers(self) -> dict[str, float]:
        """Those of MULTIPLIERS that are not 1."""
        return {name: getattr(self, name) for name in MULTIPLIERS if getattr(self, name) != 1}

    @property
    def num_rope_pairs(self) -> int:
        return 0 if self.rope is None else -(-int(self.kv_channels * min(self.rope.percent, 1)) // 2)

    @property
    def is_hybrid(self) -> bool:
        """Whether each layer is one mixer or one MLP, as in Megatron's HybridModel."""
        return bool(self.blocks) and all((mixer is None) != (mlp is None) for mixer, mlp in self.blocks)

    @property
    def has_dense_mlp(self) -> bool:
        """Without one, `ffn_hidden_size` has no bearing on the outputs."""
        return any(self.blocks_of(layer).mlp not in (None, "experts") for layer in range(self.num_layers))

    @property
    def usual_mixer(self) -> str:
        return "wide_norm_attention" if self.qk_norm_across_heads else self.mixer.block if self.mixer else "attention"

    def blocks_of(self, layer: int) -> LayerBlocks:
        if self.blocks:
            return self.blocks[layer]
        has_experts = self.experts is not None and layer in self.experts.layers
        return LayerBlocks(self.usual_mixer, "experts" if has_experts else "mlp")

    def rope_of(self, layer: int) -> Rope | None:
        if self.rope is None or layer in self.rope.skipped_layers:
            return None
        return self.window_rope if self.window_rope and layer in self.window_layers else self.rope

    def of_mtp_layer(self) -> "Architecture":
        """The decoder layer in an MTP layer, as a model of its own: the last attention and MLP, with no window."""
        if self.is_hybrid:
            raise UnsupportedError("The MTP layers of a HybridModel, such as Nemotron 3's, are not supported.")
        mixers, mlps = zip(*map(self.blocks_of, reversed(range(self.num_layers))), strict=True)
        mixer = next((name for name in mixers if name and "attention" in name), self.usual_mixer)
        mlp = next(filter(None, mlps), None)
        single = replace(
            self,
            num_layers=1,
            rope=self.rope and replace(self.rope, skipped_layers=()),
            window=None,
            window_layers=(),
            embedding_multiplier=1.0,
            experts=replace(self.experts, layers=(0,)) if self.experts and mlp and "experts" in mlp else None,
            blocks=(),
            mtp_layers=0,
            vision=None,
            delta_net=None,
            mamba=None,
        )
        return single if single.blocks_of(0) == (mixer, mlp) else replace(single, blocks=(LayerBlocks(mixer, mlp),))

    def with_delta_net(self, sizes: DeltaNet, layers: Collection[int]) -> "Architecture":
        """With gated delta nets in place of these layers' attention."""
        usual = enumerate(map(self.blocks_of, range(self.num_layers)))
        blocks = tuple(each._replace(mixer="delta_net") if layer in layers else each for layer, each in usual)
        return replace(self, delta_net=sizes, blocks=blocks) if layers else self

    def require_text(self, user: str) -> None:
        """Refuse a model that makes no text."""
        if self.speech is not None:
            raise UnsupportedError(
                f"This is a speech model, which {user} does not take; use `megaroll speak`, `megaroll serve` "
                "or the engine of `megaroll.load`."
            )


@dataclass(frozen=True, kw_only=True)
class Projector:
    ffn_hidden_size: int | None  # None is one affine layer
    activation: ActivationName = "gelu"
    gated_linear_unit: bool = False
    add_bias_linear: bool = True
    normalization: Literal["RMSNorm", "LayerNorm"] | None = None  # of its input
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A tower that turns a tile of an image into features, and the projector that makes embeddings of them."""

    kind: Literal["clip", "siglip"]  # CLIP has a norm before its layers, and SigLIP a bias on its patches
    tower: Architecture  # the layers up to the one that gives the features
    projector: Projector
    image_height: int  # of a tile
    image_width: int
    patch_size: int
    class_tokens: int = 0
    dropped_tokens: int = 0  # the first of the tower's outputs, which the projector does not get
    final_norm: bool = False
    shuffle: int = 1  # the side of the squares of patches that become one token each
    causal: bool = False  # as Megatron's local spec for the tower is in 0.16
    image_token: int = -200  # the placeholder; Megatron's default lies outside the vocabulary

    def __post_init__(self) -> None:
        object.__setattr__(self, "tower", _as_tower(self.tower))

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of a tile's patches. Pixels beyond them are not seen."""
        return self.image_height // self.patch_size, self.image_width // self.patch_size

    @property
    def num_positions(self) -> int:
        return self.class_tokens + self.grid[0] * self.grid[1]

    @property
    def tokens_per_tile(self) -> int:
        return (self.num_positions - self.dropped_tokens) // self.shuffle**2

    @property
    def feature_size(self) -> int:
        return self.tower.hidden_size * self.shuffle**2


@dataclass(frozen=True, kw_only=True)
class NativeVision:
    """Qwen-VL's tower, which takes an image at its own size, and how the language model reads what it gives.

    The tower sees one frame at a time. A frame is `temporal_patch_size` pictures of a video, or copies of an image.
    """

    kind: Literal["qwen2_5_vl", "qwen3_vl"]  # Qwen3.5 has Qwen3-VL's
    tower: Architecture
    patch_size: int
    temporal_patch_size: int
    merge_size: int  # the side of the squares of patches that become one token each
    merger_activation: ActivationName = "gelu"
    rope_base: float = 10000.0  # of the tower's 2D RoPE
    num_position_embeddings: int = 0  # of a square table that is stretched over each frame
    window: int | None = None  # the side, in tokens, of the squares within which patches attend
    full_attention_layers: tuple[int, ...] = ()  # those without the window
    deepstack_layers: tuple[int, ...] = ()  # the output of the k-th is added after layer k of the language model

    mrope_section: tuple[int, ...]  # the language model's RoPE pairs that turn with time, row and column
    tokens_per_second: float | None = None  # of video on the time axis; with None, times are written as text
    image_token: int
    video_token: int
    start_token: int
    end_token: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "tower", _as_tower(self.tower))

    @property
    def patch_bias(self) -> bool:
        return self.kind == "qwen3_vl"

    @property
    def feature_size(self) -> int:
        return self.tower.hidden_size * self.merge_size**2

    @property
    def pixels_per_patch(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    def has_window(self, layer: int) -> bool:
        return self.window is not None and layer not in self.full_attention_layers

    def mrope_axes(self, num_pairs: int) -> list[int]:
        """Qwen2.5-VL gives each axis a run of pairs. Qwen3-VL interleaves them, and gives time those that are left."""
        if self.kind == "qwen2_5_vl":
            return [axis for axis, count in enumerate(self.mrope_section) for _ in range(count)]
        return [pair % 3 if pair // 3 < self.mrope_section[pair % 3] else 0 for pair in range(num_pairs)]


def _as_tower(layers: Architecture) -> Architecture:
    """With one spelling of what does not matter in a tower, so that equal towers compare equal."""
    has_bias = layers.add_qkv_bias or layers.add_bias_linear
    layers = replace(layers, vocab_size=1, padded_vocab_size=1, max_positions=1)
    return replace(layers, rope=None, tied_embeddings=False, add_qkv_bias=has_bias)


@dataclass(frozen=True, kw_only=True)
class Speech:
    """A frame of audio is a code from each codebook. The model samples the first, and `fast` the others in turn."""

    fast: Architecture  # its vocabulary is a codebook, and its positions are the codebooks
    num_codebooks: int
    first_token: int  # the one for code 0 of the first codebook
    end_token: int

    @property
    def codebook_size(self) -> int:
        return self.fast.vocab_size

    @property
    def semantic_tokens(self) -> range:
        return range(self.first_token, self.first_token + self.codebook_size)
