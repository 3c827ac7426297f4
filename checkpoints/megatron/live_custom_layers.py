"""The classes of `custom_layers.py` in a live model: how they are recognized, and where each must be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.megatron import custom_layers

_BRIDGE = "megatron.bridge.models"
_SANDWICH = dict.fromkeys(("self_attention.linear_proj", "mlp.linear_fc2"), "TERowParallelLinearLayerNorm")


@dataclass(frozen=True)
class CustomModel:
    name: str
    settings: Mapping[str, Any]  # those by which a checkpoint names this code
    sources: tuple[str, ...]  # the Python modules whose forward passes ours follows
    in_layers: Mapping[str, str]  # the class at each of these places
    in_model: Mapping[str, str] = field(default_factory=dict)

    def is_of(self, model: Any) -> bool:
        if provider := self.settings.get("_target_"):  # its fields describe the model
            return self._is_a(model.config, provider)
        spec = getattr(getattr(model.config, "transformer_layer_spec", None), "__name__", "")
        if spec == self.settings.get("transformer_layer_spec"):  # a pipeline stage may have no layers
            return True
        return any(self._has(layer, *part) for layer in model.decoder.layers[:1] for part in self.in_layers.items())

    def check_classes(self, chunks: Sequence[Any]) -> None:
        """The config alone does not tell: `attention_backend=local`, for one, swaps Gemma's attention for another."""
        for chunk in chunks:
            for place, kind in self.in_model.items():
                if hasattr(chunk, place):  # on this pipeline stage
                    self._require(chunk, "", place, kind)
            for layer in chunk.decoder.layers:
                for place, kind in self.in_layers.items():
                    self._require(layer, f"decoder.layers.{layer.layer_number - 1}.", place, kind)

    def _require(self, root: Any, prefix: str, place: str, kind: str) -> None:
        if not self._has(root, place, kind):
            raise UnsupportedError(
                f"{self.name} is supported with its {kind} at {prefix}{place}, and this model has another class "
                "there; build it with the family's own layer spec and attention, or train rl.training_model."
            )

    def _has(self, root: Any, place: str, kind: str) -> bool:
        for name in place.split("."):
            root = getattr(root, name, None)
        return self._is_a(root, kind)

    def _is_a(self, value: object, kind: str) -> bool:
        return any(base.__name__ == kind and base.__module__ in self.sources for base in type(value).__mro__)


# Before 0.6 the attention was another class, whose window depended on the mask and on the softmax kernel.
GEMMA2 = CustomModel(
    "The Gemma 2 of Megatron-Bridge 0.6 and later",
    {"_target_": "Gemma2ModelProvider", "transformer_layer_spec": "gemma2_layer_spec"},
    (f"{_BRIDGE}.gemma.gemma2_provider", f"{_BRIDGE}.gemma.modules", f"{_BRIDGE}.common.te_layers"),
    {"self_attention.core_attention": "Gemma2FlexDotProductAttention", **_SANDWICH},
    {"embedding": "EmbeddingScalingMixin", "output_layer": "Gemma2OutputLayer"},
)
GEMMA3 = CustomModel(
    "Megatron-Bridge's Gemma 3",
    {"_target_": "Gemma3ModelProvider", "transformer_layer_spec": "gemma3_layer_spec"},
    (f"{_BRIDGE}.gemma.gemma3_provider", f"{_BRIDGE}.common.te_layers"),
    {"self_attention": "Gemma3SelfAttention", "self_attention.core_attention": "Gemma3TEDotProductAttention"}
    | _SANDWICH,
    {"embedding": "Gemma3LanguageModelEmbedding", "rotary_pos_emb": "Gemma3RotaryEmbedding"},
)
OLMOE = CustomModel(
    "Megatron-Bridge's OLMoE",
    {"transformer_layer_spec": "olmoe_layer_spec"},
    (f"{_BRIDGE}.olmoe.olmoe_provider",),
    {"self_attention": "OLMoESelfAttention"},
)
MINIMAX = CustomModel(
    "Megatron-Bridge's MiniMax-M2",
    {"transformer_layer_spec": "minimax_m2_layer_spec"},
    (f"{_BRIDGE}.minimax_m2.minimax_m2_provider",),
    dict.fromkeys(("self_attention.q_layernorm", "self_attention.k_layernorm"), "_FullDimRMSNorm"),
)
SLIME_MINIMAX = CustomModel(
    "slime's MiniMax-M2",
    {"spec": custom_layers.SLIME_MINIMAX},
    custom_layers.SLIME_MINIMAX[:1],
    {"self_attention": "MiniMaxM2SelfAttention"},
)


def find(model: Any) -> CustomModel | None:
    """Of a GPTModel. Any other code in it is left for `foreign_code` to refuse."""
    return next((each for each in (GEMMA2, GEMMA3, OLMOE, MINIMAX, SLIME_MINIMAX) if each.is_of(model)), None)
