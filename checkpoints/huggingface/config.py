"""A config.json, with the user's overrides, as transformers' config object and as an Architecture."""

import logging
from collections.abc import Mapping
from typing import Any

from megaroll.base import checks, collector
from megaroll.base.errors import CheckpointError, UnsupportedError, one_line
from megaroll.checkpoints.checkpoint import MAX_LAYERS
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.models.architecture import Architecture

logger = logging.getLogger(__name__)

# The vision-language models at native resolution, and the family of each one's language model.
NATIVE_FAMILIES = {
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
VISION_FAMILIES = ("idefics3", "smolvlm", "llava", *NATIVE_FAMILIES)
TEXT_PARTS = {"gemma3": "gemma3_text"}  # vision-language models of which we run only the language model
SPEECH_FAMILY = "fish_qwen3_omni"
_OLDER_NAMES = ("rope_theta", "rope_scaling", "head_dim")  # that a family with RoPE takes, and may not list
_WINDOW_PATTERNS = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}


def parse_config(settings: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Any:
    """Transformers' own config object, which knows each family's defaults and older spellings."""
    overrides = dict(overrides or {})
    model_type = overrides.get("model_type", settings.get("model_type"))
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *TEXT_PARTS, *VISION_FAMILIES, SPEECH_FAMILY])
        raise UnsupportedError(f"model_type {model_type!r} is not supported; these are: {known}.")
    refuse_quantized(settings)
    family = FAMILIES[model_type]
    has_rope = family.has_rope
    names = {*settings, *new_config(model_type, {}).to_dict(), *(_OLDER_NAMES if has_rope else ())}
    names.update(family.own_overrides)
    checks.known_names("config override", overrides, sorted({*names, *family.rope_layer_types.values()}))
    try:
        merged = _overridden(settings, overrides, has_rope and not family.rope_layer_types)
        if family.rope_layer_types:
            merged = _with_rope_by_layer_type(merged, overrides, family.rope_layer_types)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The model's RoPE settings are no dict ({one_line(error)}); correct them.") from error
    return new_config(model_type, merged)


def text_part(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings, in those of a model of TEXT_PARTS."""
    outer = ("eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")
    shared = {name: settings[name] for name in outer if settings.get(name) is not None}
    return {**(settings.get("text_config") or {}), **shared, "model_type": TEXT_PARTS[settings["model_type"]]}


def to_architecture(config: Any) -> Architecture:
    return FAMILIES[config.model_type].architecture(config)


@collector.paused()  # the first call imports transformers
def new_config(model_type: str, settings: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    for part in (settings, settings.get("text_config")):  # transformers makes a list with an entry for each layer
        if isinstance(part, Mapping) and isinstance(part.get("num_hidden_layers"), int):
            checks.integer("num_hidden_layers", part["num_hidden_layers"], high=MAX_LAYERS)
    try:
        kind = CONFIG_MAPPING[getattr(FAMILIES.get(model_type), "config_type", None) or model_type]
        # transformers saves infinity as a dict, and turns that back only when it reads the file itself.
        return kind(**getattr(kind, "_decode_special_floats", dict)(dict(settings)))
    except Exception as error:  # transformers validates with errors of several kinds
        raise CheckpointError(f"The model's config is not valid ({one_line(error)}); correct it.") from error


def refuse_quantized(settings: Mapping[str, Any]) -> None:
    if settings.get("quantization_config"):
        raise UnsupportedError("quantization_config is not supported; use the unquantized model.")


def with_one_rope_dict(settings: Mapping[str, Any]) -> dict[str, Any]:
    """People add `rope_scaling` by hand, as model cards tell them to, also to a config that has `rope_parameters`.

    transformers then drops all of `rope_parameters`, and takes its default for the base.
    """
    merged = dict(settings)
    saved, scaling = dict(settings.get("rope_parameters") or {}), merged.pop("rope_scaling", None)
    if scaling:
        kept = [name for name in ("rope_theta", "partial_rotary_factor") if name in saved and not settings.get(name)]
        merged["rope_parameters"] = {name: saved[name] for name in kept} | dict(scaling)
    return merged


def _with_rope_by_layer_type(
    settings: Mapping[str, Any], overrides: Mapping[str, Any], base_keys: Mapping[str, str]
) -> dict[str, Any]:
    """With the older keys moved into the dict of each type of layer. `rope_scaling` is of full attention alone."""
    merged = dict(settings)
    saved = dict(merged.get("rope_parameters") or {})
    if others := sorted(saved.keys() - base_keys.keys()):
        raise UnsupportedError(f"rope_parameters has {others[0]!r:.40}; this model takes {' and '.join(base_keys)}.")
    ropes = {kind: dict(saved.get(kind) or {}) for kind in base_keys}
    scaling = merged.pop("rope_scaling", None)
    if "rope_scaling" in overrides or (scaling and "rope_parameters" not in overrides):
        base = {name: value for name, value in ropes["full_attention"].items() if name == "rope_theta"}
        ropes["full_attention"] = base | dict(scaling or {})
    for kind, key in base_keys.items():
        theta = merged.pop(key, None)
        if theta is not None and (key in overrides or "rope_theta" not in ropes[kind]):
            ropes[kind]["rope_theta"] = theta
        ropes[kind].setdefault("rope_type", ropes[kind].get("type", "default"))
    return merged | {"rope_parameters": ropes}


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any], has_rope: bool) -> dict[str, Any]:
    """Apply overrides so that they also win over what transformers derived from the old values."""
    merged = {**settings, **overrides}
    if "layer_types" not in overrides and _WINDOW_PATTERNS & overrides.keys():
        merged.pop("layer_types", None)
    if has_rope:
        saved = with_one_rope_dict(settings).get("rope_parameters") or {}
        rope = dict(overrides.get("rope_parameters", overrides.get("rope_scaling", saved)) or {})
        if "rope_theta" in overrides:
            rope["rope_theta"] = overrides["rope_theta"]
        elif "rope_theta" in saved:
            rope.setdefault("rope_theta", saved["rope_theta"])
            if settings.get("rope_theta") not in (None, saved["rope_theta"]):
                logger.warning(
                    "The config has a rope_theta of %s and, among its RoPE parameters, one of %s. As transformers 5 "
                    "does, megaroll takes the second; to choose, give rope_theta in config_overrides.",
                    settings["rope_theta"],
                    saved["rope_theta"],
                )
        if (fraction := saved.get("partial_rotary_factor")) is not None:
            fraction = rope.get("partial_rotary_factor", fraction)
            rope["partial_rotary_factor"] = overrides.get("partial_rotary_factor") or fraction
        merged.pop("rope_scaling", None)
        merged["rope_parameters"] = rope or None
    return merged
