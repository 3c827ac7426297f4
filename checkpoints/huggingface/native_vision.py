"""The config and the files of Qwen2.5-VL, Qwen3-VL and Qwen3.5 as a NativeVision, and back."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import image_processors, native_processors
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.huggingface import spellings, vision_layers, vision_names
from megaroll.checkpoints.huggingface.config import NATIVE_FAMILIES
from megaroll.checkpoints.lazy import LazyTensor, concatenate, stack
from megaroll.models.architecture import Architecture, NativeVision

logger = logging.getLogger(__name__)

TOKENS = {
    "image_token_id": "image_token",
    "video_token_id": "video_token",
    "vision_start_token_id": "start_token",
    "vision_end_token_id": "end_token",
}
MERGER_ACTIVATION = "projector_hidden_act"  # only an override: transformers' mergers always use exact GELU
_SECTIONS = {"qwen2_5_vl": (16, 24, 24), "qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10)}  # transformers' defaults
# What the language model does whatever its config says, where that of its family has a switch.
_FIXED = {"qwen3": {"use_sliding_window": False}, "qwen3_moe": {"use_sliding_window": False, "norm_topk_prob": True}}
_CLASSES = {
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2_5_VLProcessor"),
    "qwen3_vl": ("Qwen3VL", "Qwen3VLProcessor"),
    "qwen3_vl_moe": ("Qwen3VLMoe", "Qwen3VLProcessor"),
    "qwen3_5": ("Qwen3_5", "Qwen3VLProcessor"),
    "qwen3_5_moe": ("Qwen3_5Moe", "Qwen3VLProcessor"),
}
_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def parse(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Any, NativeVision]:
    """The language model's config, as that of its family, and the rest."""
    hf_config.refuse_quantized(settings)
    overrides, model_type = dict(overrides), settings["model_type"]
    merged = {**settings, **{name: overrides.pop(name) for name in TOKENS if name in overrides}}
    merged["vision_config"] = {**(settings.get("vision_config") or {}), **(overrides.pop("vision_config", None) or {})}
    merged["vision_config"].pop("model_type", None)  # published files have the whole model's
    if settings.get("text_config"):
        merged["text_config"] = hf_config.with_one_rope_dict(settings["text_config"])
    activation = spellings.read_activation(overrides.pop(MERGER_ACTIVATION, "gelu"))
    config = hf_config.new_config(model_type, merged)

    family = NATIVE_FAMILIES[model_type]
    text = config.text_config.to_dict() | _FIXED.get(family, {}) | {"model_type": family}
    text |= {"tie_word_embeddings": bool(config.tie_word_embeddings), "dtype": config.text_config.dtype or config.dtype}
    if text.get("eos_token_id") is None:
        text["eos_token_id"] = settings.get("eos_token_id")
    overrides = overrides.pop("text_config", {}) | overrides
    section = _SECTIONS[model_type.removesuffix("_moe")]
    for part in (text, overrides):
        for name in [name for name in ("rope_parameters", "rope_scaling") if isinstance(part.get(name), Mapping)]:
            section = part[name].get("mrope_section", section)
            part[name] = _without_mrope(part[name])
    vision = of_config(model_type, config.vision_config, vars(config), section, activation)
    return hf_config.parse_config(text, overrides), vision


def of_config(model_type: str, given: Any, tokens: Mapping[str, Any], section: Any, activation: Any) -> NativeVision:
    """`given` is transformers' config of the tower, and `tokens` has the keys of TOKENS."""
    if given.in_channels != 3:
        raise UnsupportedError(f"in_channels={given.in_channels} is not supported; images must be RGB.")
    rope = getattr(given, "rope_parameters", None) or {}
    if rope.get("rope_type", "axial") != "axial":
        raise UnsupportedError(f"rope_type={rope['rope_type']!r} is not supported in a vision tower.")
    is_older = model_type == "qwen2_5_vl"
    tower = vision_layers.of_sizes(
        num_layers=given.depth,
        hidden_size=given.hidden_size,
        ffn_hidden_size=given.intermediate_size,
        num_heads=given.num_heads,
        hidden_act=given.hidden_act,
        epsilon=1e-6,
    )
    own: dict[str, Any] = {name: tokens[key] for key, name in TOKENS.items()}
    if is_older:
        tower = replace(tower, normalization="RMSNorm", gated_linear_unit=True)
        own["window"] = given.window_size // given.spatial_merge_size // given.patch_size
        own["full_attention_layers"] = tuple(sorted({*given.fullatt_block_indexes} & {*range(given.depth)}))
        own["tokens_per_second"] = checks.positive("tokens_per_second", given.tokens_per_second)
    else:
        own["num_position_embeddings"] = checks.integer("num_position_embeddings", given.num_position_embeddings, 1)
        if model_type.startswith("qwen3_vl"):
            own["deepstack_layers"] = tuple(given.deepstack_visual_indexes)
    return NativeVision(
        kind="qwen2_5_vl" if is_older else "qwen3_vl",
        tower=tower,
        patch_size=given.patch_size,
        temporal_patch_size=given.temporal_patch_size,
        merge_size=given.spatial_merge_size,
        merger_activation=activation,
        rope_base=float(rope.get("rope_theta", NativeVision.rope_base)),
        mrope_section=tuple(section),
        **own,
    )


def model_type_of(vision: NativeVision, language: Architecture) -> str:
    if vision.kind == "qwen2_5_vl":
        return vision.kind
    return ("qwen3_5" if language.blocks else "qwen3_vl") + "_moe" * (language.experts is not None)


def matching_settings(architecture: Architecture, language: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of `architecture`, whose language model has these settings in its family."""
    vision = architecture.vision
    assert isinstance(vision, NativeVision)
    model_type = model_type_of(vision, architecture)
    tower = vision.tower
    mrope = {"mrope_section": list(vision.mrope_section)} | ({} if vision.window else {"mrope_interleaved": True})
    rope = language["rope_parameters"] | mrope
    text = {name: value for name, value in language.items() if name != "architectures"}
    text |= {"model_type": f"{model_type}_text", "rope_parameters": rope, "rope_scaling": rope}
    given: dict[str, Any] = {
        "depth": tower.num_layers,
        "hidden_size": tower.hidden_size,
        "intermediate_size": tower.ffn_hidden_size,
        "num_heads": tower.num_attention_heads,
        "hidden_act": "gelu_pytorch_tanh"
        if tower.activation == "gelu_tanh"
        else spellings.write_activation(tower.activation),
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "spatial_merge_size": vision.merge_size,
        "out_hidden_size": architecture.hidden_size,
        "rope_parameters": {"rope_type": "axial", "rope_theta": vision.rope_base},
    }
    if vision.window:
        given["window_size"] = vision.window * vision.merge_size * vision.patch_size
        given["fullatt_block_indexes"] = list(vision.full_attention_layers)
        given["tokens_per_second"] = int(vision.tokens_per_second or 0)
    else:
        given["num_position_embeddings"] = vision.num_position_embeddings
        given["deepstack_visual_indexes"] = list(vision.deepstack_layers)
    return {
        "model_type": model_type,
        "architectures": [f"{_CLASSES[model_type][0]}ForConditionalGeneration"],
        "text_config": text,
        "vision_config": given,
        "tie_word_embeddings": language["tie_word_embeddings"],
        "dtype": language["dtype"],
        **{key: getattr(vision, name) for key, name in TOKENS.items()},
    }


def published_tensors(
    tensors: Mapping[str, LazyTensor], architecture: Architecture, model_type: str
) -> dict[str, LazyTensor]:
    if model_type == "qwen3_vl_moe":
        tensors = _with_stacked_experts(tensors, architecture)
    return vision_names.published(tensors, "qwen2_5_vl" if model_type == "qwen2_5_vl" else "qwen3_vl")


def write_processor(folder: Path, image_settings: Mapping[str, Any], model_type: str) -> None:
    image_processors.write_settings(folder, {**image_settings, "processor_class": _CLASSES[model_type][1]})


def image_settings(folder: Path, vision: NativeVision) -> dict[str, Any]:
    if (settings := image_processors.read_native_settings(folder)) is not None:
        return settings
    logger.warning("%s has no %s, so images are processed as is usual for its kind.", folder, image_processors.FILE)
    return native_processors.default_settings(vision)


def _without_mrope(rope: Mapping[str, Any]) -> dict[str, Any]:
    """The class of the model decides whether the axes interleave, whatever `mrope_interleaved` says."""
    kept = {name: value for name, value in rope.items() if not name.startswith("mrope_")}
    return {name: "default" if value == "mrope" else value for name, value in kept.items()}


def _with_stacked_experts(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """As published, with the inputs first; but transformers tells that only from a matrix that is not square."""
    experts = architecture.experts
    assert experts is not None
    is_square = architecture.hidden_size in (experts.ffn_hidden_size, 2 * experts.ffn_hidden_size)
    result = {name: tensor for name, tensor in tensors.items() if not _EXPERT.fullmatch(name)}
    for root in dict.fromkeys(found[1] for name in tensors if (found := _EXPERT.fullmatch(name))):
        for stored, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            each = [
                concatenate([tensors[f"{root}.{expert}.{part}_proj.weight"] for part in parts])
                for expert in range(experts.num_experts)
            ]
            result[f"{root}.{stored}"] = stack(each if is_square else [matrix.transposed() for matrix in each])
    return result
