"""A model's architecture as plain data, under Megatron's names where it has one."""

from dataclasses import dataclass, field
from typing import Literal

from megaroll.base.errors import LayoutError
from megaroll.base.options import Layout

Shapes = dict[str, tuple[int, ...]]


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


@dataclass(frozen=True, kw_only=True)
class Rope:
    base: float = 10000.0
    percent: float = 1.0
    interleaved: bool = False
    interpolation_factor: float | None = None  # positions are divided by it
    scaling: Llama3Scaling | YarnScaling | None = None
    skipped_layers: tuple[int, ...] = ()  # counted from 0, like every layer list here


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
    shared_ffn_hidden_size: int | None = None
    shared_gate: bool = False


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

    activation: Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"] = "silu"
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

    experts: Experts | None = None

    def tensor_shapes(self) -> Shapes:
        """Every stored tensor, unsharded, under the names of Megatron's local spec.

        Layers and experts carry their global numbers. `linear_qkv` holds, for each query group,
        its query heads, then its key, then its value. A gated `linear_fc1` holds all gate rows,
        then all up rows. A tied model has no `output_layer.weight`.
        """
        table = (self.padded_vocab_size, self.hidden_size)
        shapes: Shapes = {"embedding.word_embeddings.weight": table}
        if self.learned_positions:
            shapes["embedding.position_embeddings.weight"] = (self.max_positions, self.hidden_size)
        for layer in range(self.num_layers):
            shapes |= _under(f"decoder.layers.{layer}", self._layer_shapes(layer))
        shapes |= _under("decoder.final_layernorm", self._norm_shapes(self.hidden_size))
        if not self.tied_embeddings:
            shapes["output_layer.weight"] = table
        return shapes

    def check_layout(self, layout: Layout) -> None:
        """Raise LayoutError unless `layout` divides this model. Stages may be uneven."""
        tp, ep = layout.tensor_parallel, layout.expert_parallel
        sizes = {"attention heads": self.num_attention_heads}
        if tp % self.num_query_groups:
            sizes["query groups"] = self.num_query_groups
        else:  # several ranks share a query group, and Megatron cuts the fused rows evenly
            sizes["query, key and value channels"] = self._qkv_size
        if self.experts is None or len(self.experts.layers) < self.num_layers:
            sizes["MLP channels"] = self.ffn_hidden_size
        if self.experts is not None:
            sizes["expert channels"] = self.experts.ffn_hidden_size
            sizes["shared expert channels"] = self.experts.shared_ffn_hidden_size or 0
        for what, size in sizes.items():
            if size % tp:
                raise LayoutError(f"TP {tp} does not divide the model's {size} {what}; choose one that does.")
        if layout.pipeline_parallel > self.num_layers:
            raise LayoutError(
                f"PP {layout.pipeline_parallel} is more than the model's {self.num_layers} layers; lower it."
            )
        if self.experts is None and ep > 1:
            raise LayoutError(f"EP {ep} needs a mixture of experts, but this model is dense; use EP 1.")
        if self.experts is not None and self.experts.num_experts % ep:
            raise LayoutError(
                f"EP {ep} does not divide the model's {self.experts.num_experts} experts; choose one that does."
            )

    @property
    def _qkv_size(self) -> int:
        return (self.num_attention_heads + 2 * self.num_query_groups) * self.kv_channels

    def _layer_shapes(self, layer: int) -> Shapes:
        hidden, heads, bias = self.hidden_size, self.num_attention_heads, self.add_bias_linear
        attention = _under("linear_qkv", _linear(self._qkv_size, hidden, bias or self.add_qkv_bias))
        attention |= _under("linear_proj", _linear(hidden, heads * self.kv_channels, bias))
        if self.qk_layernorm and not self.qk_l2_norm:
            attention |= _under("q_layernorm", self._norm_shapes(self.kv_channels))
            attention |= _under("k_layernorm", self._norm_shapes(self.kv_channels))
        if self.softmax_type == "learnable":
            attention["core_attention.softmax_offset"] = (heads,)
        if self.experts is not None and layer in self.experts.layers:
            mlp = self._expert_shapes(self.experts)
        else:
            mlp = self._mlp_shapes(self.ffn_hidden_size)
        norm = self._norm_shapes(hidden)
        return (
            _under("input_layernorm", norm)
            | _under("self_attention", attention)
            | _under("pre_mlp_layernorm", norm)
            | _under("mlp", mlp)
        )

    def _expert_shapes(self, experts: Experts) -> Shapes:
        shapes = _under("router", _linear(experts.num_experts, self.hidden_size, self.add_bias_linear))
        if experts.expert_bias:
            shapes["router.expert_bias"] = (experts.num_experts,)
        for expert in range(experts.num_experts):
            shapes |= _under(f"experts.local_experts.{expert}", self._mlp_shapes(experts.ffn_hidden_size))
        if experts.shared_ffn_hidden_size:
            shapes |= _under("shared_experts", self._mlp_shapes(experts.shared_ffn_hidden_size))
            if experts.shared_gate:
                shapes["shared_experts.gate_weight"] = (1, self.hidden_size)
        return shapes

    def _mlp_shapes(self, width: int) -> Shapes:
        fc1 = _linear(width * (2 if self.gated_linear_unit else 1), self.hidden_size, self.add_bias_linear)
        fc2 = _linear(self.hidden_size, width, self.add_bias_linear)
        return _under("linear_fc1", fc1) | _under("linear_fc2", fc2)

    def _norm_shapes(self, size: int) -> Shapes:
        return {"weight": (size,)} | ({"bias": (size,)} if self.normalization == "LayerNorm" else {})


def _linear(outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {"weight": (outputs, inputs)}
    if bias:
        shapes["bias"] = (outputs,)
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
