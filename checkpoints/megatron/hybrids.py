"""Megatron's settings for layers of several kinds: a HybridModel's pattern, and GPTModel's gated delta net."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.checkpoint import MAX_LAYERS
from megaroll.checkpoints.megatron.settings import HYBRID_SPECS, override_flags
from megaroll.models.architecture import Architecture, DeltaNet, LayerBlocks, Mamba

LETTERS = {
    "M": LayerBlocks("mamba", None),
    "G": LayerBlocks("delta_net", None),
    "*": LayerBlocks("attention", None),
    "-": LayerBlocks(None, "mlp"),
    "E": LayerBlocks(None, "experts"),
}
_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")  # the second is that of megatron-core 0.16
_RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
_MAMBA_SIZES = ("num_heads", "head_dim", "state_dim", "num_groups")
# A tensor of a layer, by which each letter is known.
_TELLTALES = {
    "self_attention.D": "M",
    "self_attention.out_norm.weight": "G",
    "self_attention.linear_qkv.weight": "*",
    "mlp.linear_fc1.weight": "-",
    "mlp.router.weight": "E",
}


def is_hybrid(config: Mapping[str, Any]) -> bool:
    has_spec = config.get("spec") in HYBRID_SPECS or config.get("export_model_type") in ("HybridModel", "MambaModel")
    return has_spec or any(config.get(name) for name in (*_PATTERNS, *_RATIOS, "is_hybrid_model"))


def with_stored_pattern(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A HybridModel may have been given only ratios, or nothing. The `names` of its tensors then show its layers."""
    if any(config.get(name) for name in _PATTERNS):
        return dict(config)
    found = (re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name) for name in names)
    letters = {int(each[1]): _TELLTALES[each[2]] for each in found if each and each[2] in _TELLTALES}
    return {**config, _PATTERNS[0]: "".join(letter for _, letter in sorted(letters.items()))}


def as_hybrid_model_reads(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the settings that its pattern decides. Other models' stay as they are."""
    if not is_hybrid(config):
        return dict(config)
    letters = _letters(config)
    if "E" in letters and not config["num_moe_experts"]:
        raise CheckpointError("The layer pattern has an E, but the settings have no experts; correct them.")
    # It has no argument for Llama 3's scaling.
    decided = {"num_layers": len(letters), "moe_layer_freq": [each == "E" for each in letters], "rope_scaling": False}
    return {**config, **decided, _PATTERNS[0]: letters}


def with_blocks(model: Architecture, config: Mapping[str, Any]) -> Architecture:
    """`config` is from `as_hybrid_model_reads`."""
    if letters := config[_PATTERNS[0]]:
        return replace(
            model,
            blocks=tuple(LETTERS[letter] for letter in letters),
            delta_net=_delta_net(config) if "G" in letters else None,
            mamba=_mamba(config) if "M" in letters else None,
        )
    if not config["experimental_attention_variant"]:
        return model
    marks = config["linear_attention_freq"]
    if isinstance(marks, int):
        marks = [(layer + 1) % checks.integer("linear_attention_freq", marks, 1) for layer in range(model.num_layers)]
    if marks is None or len(marks) != model.num_layers:
        raise CheckpointError(f"linear_attention_freq={marks!r:.60} does not cover the model's layers; correct it.")
    return model.with_delta_net(_delta_net(config), [layer for layer, mark in enumerate(marks) if mark])


def to_args(model: Architecture) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if model.delta_net is not None:
        args |= {f"linear_{name}": size for name, size in asdict(model.delta_net).items()}
    if model.mamba is not None:
        args |= {f"mamba_{name}": getattr(model.mamba, name) for name in _MAMBA_SIZES}
    letters = {blocks: letter for letter, blocks in LETTERS.items()}
    if model.is_hybrid and letters.keys() >= set(model.blocks):
        pattern = "".join(letters[blocks] for blocks in model.blocks)
        return args | {"is_hybrid_model": True, _PATTERNS[0 if model.delta_net else 1]: pattern}
    if model.delta_net is not None:
        marks = [int(blocks.mixer == "delta_net") for blocks in model.blocks]
        args |= {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": marks}
    return args


def _letters(config: Mapping[str, Any]) -> str:
    name = next((name for name in _PATTERNS if config[name]), None)
    if name is None:
        if any(config[ratio] for ratio in _RATIOS) or not config["num_layers"]:
            remedy = override_flags({_PATTERNS[0]: "PATTERN"})
            raise CheckpointError(f"The settings of this HybridModel do not list its layers; pass {remedy}.")
        return "M" * checks.integer("num_layers", config["num_layers"], 1, MAX_LAYERS)
    # A | ends a pipeline stage, which has no bearing on the outputs, and a / starts a depth of multi-token prediction.
    letters = str(config[name]).partition("/")[0].replace("|", "")
    if unknown := sorted(set(letters) - LETTERS.keys()):
        raise UnsupportedError(
            f"The checkpoint's {name}={config[name]!r:.60} has a layer {unknown[0]}, which is not supported; "
            f"these are: {' '.join(LETTERS)}."
        )
    return letters


def _delta_net(config: Mapping[str, Any]) -> DeltaNet:
    return DeltaNet(**{field.name: config[f"linear_{field.name}"] for field in fields(DeltaNet)})


def _mamba(config: Mapping[str, Any]) -> Mamba:
    sizes = {name: config[f"mamba_{name}"] for name in _MAMBA_SIZES}
    twice_the_width = 2 * config["hidden_size"] // checks.integer("mamba_head_dim", sizes["head_dim"], 1)
    return Mamba(**sizes | {"num_heads": sizes["num_heads"] or twice_the_width})
