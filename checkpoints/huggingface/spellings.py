"""Activations and RoPE as transformers' configs spell them, in both directions."""

from dataclasses import replace
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.models.architecture import ActivationName, Llama3Scaling, Rope, YarnScaling, yarn_attention_factor

# Of several names for one function, the first is the one that we write.
ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "squared_relu",
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(name: str) -> ActivationName:
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"The activation {name!r} is not supported; these are: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def write_activation(activation: ActivationName) -> str:
    return next(name for name, ours in ACTIVATIONS.items() if ours == activation)


def read_rope(config: Any, partial: bool = False, layer_type: str | None = None) -> Rope:
    """`partial` says that the family applies `partial_rotary_factor`."""
    given = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
    kind, rope = given.get("rope_type", "default"), Rope(base=float(given["rope_theta"]))
    if given.get("partial_rotary_factor") not in (None, 1):
        if not partial:
            raise UnsupportedError(f"partial_rotary_factor is not supported for {config.model_type} models.")
        rope = replace(rope, percent=float(given["partial_rotary_factor"]))
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, interpolation_factor=float(given["factor"]))
    if kind not in ("llama3", "yarn"):
        raise UnsupportedError(f"rope_type {kind!r} is not supported; these are: default, linear, llama3, yarn.")
    # transformers prefers the one outside RoPE's own dict.
    original = getattr(config, "original_max_position_embeddings", None) or given["original_max_position_embeddings"]
    factor = float(given["factor"] or config.max_position_embeddings / original)
    if kind == "llama3":
        bands = {name: float(given[name]) for name in ("low_freq_factor", "high_freq_factor")}
        return replace(rope, scaling=Llama3Scaling(factor=factor, original_max_positions=original, **bands))
    scales = (given.get("mscale"), given.get("mscale_all_dim"))
    usual = yarn_attention_factor(factor, *scales) if all(scales) else yarn_attention_factor(factor)
    yarn = YarnScaling(
        factor=factor,
        original_max_positions=original,
        attention_factor=given.get("attention_factor") or usual,
        beta_fast=float(given.get("beta_fast") or 32),
        beta_slow=float(given.get("beta_slow") or 1),
        round_range=given.get("truncate", True),
    )
    return replace(rope, scaling=yarn)


def write_rope(rope: Rope, partial: bool = False) -> dict[str, Any]:
    scaling, parameters = rope.scaling, {"rope_theta": rope.base, "rope_type": "default"}
    if partial:
        parameters["partial_rotary_factor"] = rope.percent
    if scaling is None:
        linear = {"rope_type": "linear", "factor": rope.interpolation_factor}
        return parameters | (linear if rope.interpolation_factor else {})
    parameters |= {"factor": scaling.factor, "original_max_position_embeddings": scaling.original_max_positions}
    if isinstance(scaling, Llama3Scaling):
        bands = {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
        return parameters | bands | {"rope_type": "llama3"}
    return parameters | {
        "rope_type": "yarn",
        "attention_factor": scaling.attention_factor,
        "beta_fast": scaling.beta_fast,
        "beta_slow": scaling.beta_slow,
        "truncate": scaling.round_range,
    }
