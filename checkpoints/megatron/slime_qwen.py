"""slime's Qwen3-Next and Qwen3.5: transformers' own delta net in Megatron's layer, sized by the base model's config."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints import hub
from megaroll.checkpoints.checkpoint import MAX_LAYERS, check_tensors
from megaroll.checkpoints.files import parsing, read_json
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron.settings import override_flags
from megaroll.models.architecture import Architecture, DeltaNet
from megaroll.models.layers.recurrent import DeltaNetMixer

_SPECS = (
    ["slime_plugins.models.qwen3_next", "get_qwen3_next_spec"],
    ["slime_plugins.models.qwen3_5", "get_qwen3_5_spec"],
)
_THEIRS = re.compile(r"decoder\.layers\.(\d+)\.self_attention\.(linear_attn\..*)")


def as_native_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which Megatron-LM itself builds this model. Those of other models stay as they are."""
    if args.get("spec") not in _SPECS:
        return dict(args)
    if not (args.get("layernorm_zero_centered_gamma") or args.get("apply_layernorm_1p")):
        raise UnsupportedError("slime's Qwen spec without zero-centred norms has norms of two kinds; use another.")
    path = _base_config(args.get("hf_checkpoint"))
    with parsing(path):
        base = read_json(path)
        base = base.get("text_config") or base
        sizes = {f"linear_{field.name}": base[f"linear_{field.name}"] for field in fields(DeltaNet)}
        marks = [int(kind == "linear_attention") for kind in base.get("layer_types") or ()]
        num_layers = checks.integer("num_layers", args.get("num_layers"), 1, MAX_LAYERS)
    return {
        **args,
        **sizes,
        "spec": None,
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": marks[:num_layers] or base.get("full_attention_interval", 4),
        # Before Megatron had the gate, slime patched one in under this name.
        "use_gated_attention": args.get("use_gated_attention") and not args.get("attention_output_gate"),
    }


def as_native_tensors(tensors: Mapping[str, LazyTensor], model: Architecture, folder: Path) -> dict[str, LazyTensor]:
    found = {name: _THEIRS.fullmatch(name) for name in tensors}
    theirs = {f"model.layers.{each[1]}.{each[2]}": tensors[name] for name, each in found.items() if each}
    if not theirs or model.delta_net is None:
        return dict(tensors)
    family = FAMILIES["qwen3_next" if any(".in_proj_qkvz." in name for name in theirs) else "qwen3_5_text"]
    rules = [
        family.rule(model, f"decoder.layers.{layer}.self_attention.{name}", shape)
        for layer, blocks in enumerate(model.blocks)
        if blocks.mixer == "delta_net"
        for name, shape in DeltaNetMixer.tensor_shapes(model).items()
    ]
    check_tensors(theirs, {name: shape for rule in rules for name, shape in rule.source_shapes.items()}, folder)
    kept = {name: tensor for name, tensor in tensors.items() if not found[name]}
    return kept | {rule.name: rule.join(theirs) for rule in rules}


def _base_config(base: Any) -> Path:
    if base and os.path.isfile(path := Path(str(base)).expanduser() / "config.json"):
        return path
    if base and hub.is_hub_name(base):
        folder = hub.cached(base, hub.CONFIG_FILES)
        is_there = folder is not None and (folder / "config.json").exists()
        return (folder if folder and is_there else hub.download(base, hub.CONFIG_FILES)) / "config.json"
    raise CheckpointError(
        f"slime takes the delta net's sizes from the base model, and hf_checkpoint={base!r:.200} has no config.json; "
        f"pass {override_flags({'hf_checkpoint': 'FOLDER'})}."
    )
