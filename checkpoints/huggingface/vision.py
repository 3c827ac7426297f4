"""The config of a Hugging Face vision-language model as a Vision, and back."""

import json
import logging
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.huggingface import native_vision, spellings, vision_layers, vision_names
from megaroll.checkpoints.lazy import LazyTensor, in_memory
from megaroll.models.architecture import Architecture, NativeVision, Projector, Vision

logger = logging.getLogger(__name__)

_TOWERS = {
    "clip_vision_model": "clip",
    "siglip_vision_model": "siglip",
    "idefics3_vision": "siglip",
    "idefics3": "siglip",
    "smolvlm_vision": "siglip",
}
# The other overrides are the language model's.
_OWN_OVERRIDES = (
    "image_token_id",
    "projector_hidden_act",
    "scale_factor",
    "vision_feature_layer",
    "vision_feature_select_strategy",
)


def parse(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Any, Vision]:
    """The language model's config, and the rest."""
    hf_config.refuse_quantized(settings)
    overrides, model_type = dict(overrides), settings["model_type"]
    merged = {**settings, **{name: overrides.pop(name) for name in _OWN_OVERRIDES if name in overrides}}
    if "image_token_id" in merged:  # LLaVA's has two names
        merged.pop("image_token_index", None)
    if changes := overrides.pop("vision_config", None):
        merged["vision_config"] = {**(settings.get("vision_config") or {}), **changes}
    if settings.get("text_config"):
        merged["text_config"] = hf_config.with_one_rope_dict(settings["text_config"])
    config = hf_config.new_config(model_type, merged)
    if (text := config.text_config).model_type == "gpt2":
        raise UnsupportedError(f"A {model_type} model whose language model is GPT-2 is not supported.")
    if text.model_type in ("gemma2", "gemma3_text"):  # it scales the embeddings of tokens, and not those of images
        raise UnsupportedError("A vision-language model whose language model is Gemma is not supported.")
    if text.model_type in ("granite", "granitemoe"):  # LLaVA's own output layer would leave logits_scaling out
        raise UnsupportedError(f"A {model_type} model whose language model is Granite is not supported.")
    shared = {"tie_word_embeddings": bool(config.tie_word_embeddings), "dtype": text.dtype or config.dtype}
    language = hf_config.parse_config(text.to_dict() | shared, overrides.pop("text_config", {}) | overrides)
    return language, _llava(config, language) if model_type == "llava" else _idefics(config)


def matching_settings(vision: Vision, language: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json that reads back as `vision` on the language model with these settings."""
    tower, projector = vision.tower, vision.projector
    settings: dict[str, Any] = {
        "text_config": dict(language),
        "tie_word_embeddings": language["tie_word_embeddings"],
        "dtype": language["dtype"],
        "vision_config": {
            "num_hidden_layers": tower.num_layers,
            "hidden_size": tower.hidden_size,
            "intermediate_size": tower.ffn_hidden_size,
            "num_attention_heads": tower.num_attention_heads,
            "hidden_act": spellings.write_activation(tower.activation),
            "layer_norm_eps": tower.layernorm_epsilon,
            "image_size": vision.image_height,
            "patch_size": vision.patch_size,
        },
    }
    if projector.ffn_hidden_size is None:
        settings |= {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"]}
        settings |= {"scale_factor": vision.shuffle, "image_token_id": vision.image_token, "pad_token_id": None}
    else:
        settings["vision_config"] |= {"model_type": f"{vision.kind}_vision_model", "vision_use_head": False}
        settings |= {
            "model_type": "llava",
            "architectures": ["LlavaForConditionalGeneration"],
            "image_token_index": vision.image_token,
            "image_seq_length": vision.tokens_per_tile,
            "projector_hidden_act": spellings.write_activation(projector.activation),
            "multimodal_projector_bias": projector.add_bias_linear,
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "default" if vision.dropped_tokens else "full",
        }
    if lacks := _misfits(vision, parse(settings, {})[1], "vision"):
        raise UnsupportedError(
            f"No Hugging Face family has this architecture: the nearest, {settings['model_type']}, "
            f"cannot have {', '.join(lacks)}. megaroll runs the checkpoint as it is."
        )
    return settings


def published_tensors(tensors: Mapping[str, LazyTensor], vision: Vision, model_type: str) -> dict[str, LazyTensor]:
    """transformers' towers always have a last norm, which LLaVA does not use."""
    norm, size = f"{vision_names.TOWER}post_layernorm.", vision.tower.hidden_size
    dtype = tensors[f"{vision_names.TOWER}embeddings.position_embedding.weight"].dtype
    unused = {f"{norm}weight": torch.ones(size, dtype=dtype), f"{norm}bias": torch.zeros(size, dtype=dtype)}
    return vision_names.published({**{name: in_memory(value) for name, value in unused.items()}, **tensors}, model_type)


def write_processor(folder: Path, vision: Vision, image_settings: Mapping[str, Any], model_type: str) -> None:
    """The files that transformers' AutoProcessor reads beside the tokenizer's."""
    settings: dict[str, Any] = {"processor_class": "Idefics3Processor", "image_seq_len": vision.tokens_per_tile}
    if model_type == "llava":
        settings = {
            "processor_class": "LlavaProcessor",
            "patch_size": vision.patch_size,
            "num_additional_image_tokens": vision.class_tokens,
            "vision_feature_select_strategy": "default" if vision.dropped_tokens else "full",
        }
    image_processors.write_settings(folder, {**image_settings, "processor_class": settings["processor_class"]})
    (folder / "processor_config.json").write_text(json.dumps(settings, indent=2))


def image_settings(folder: Path, vision: Vision | NativeVision) -> dict[str, Any]:
    if isinstance(vision, NativeVision):
        return native_vision.image_settings(folder, vision)
    if (settings := image_processors.read_settings(folder)) is not None:
        return settings
    logger.warning("%s has no %s, so images are processed as is usual for its kind.", folder, image_processors.FILE)
    if vision.projector.ffn_hidden_size is not None:
        return image_processors.default_settings(vision, crop=vision.kind == "clip")
    sizes = {"max_image_size": {"longest_edge": vision.image_height}, "size": {"longest_edge": 4 * vision.image_height}}
    return {"image_processor_type": "Idefics3ImageProcessor", **sizes}


def _llava(config: Any, language: Any) -> Vision:
    layer, count = config.vision_feature_layer, config.vision_config.num_hidden_layers
    if isinstance(layer, list) and len(layer) == 1:
        (layer,) = layer
    if not isinstance(layer, int):
        raise UnsupportedError(f"vision_feature_layer={layer} is not supported; features must come from one layer.")
    projector = Projector(
        ffn_hidden_size=language.hidden_size,
        activation=spellings.read_activation(config.projector_hidden_act),
        add_bias_linear=config.multimodal_projector_bias,
    )
    vision = _vision(config, projector)
    # Entry 0 of transformers' hidden states is the input of the first layer.
    tower = replace(vision.tower, num_layers=checks.integer("vision_feature_layer", layer, -count, count) % (count + 1))
    return replace(vision, tower=tower, dropped_tokens=int(config.vision_feature_select_strategy == "default"))


def _idefics(config: Any) -> Vision:
    vision = _vision(config, Projector(ffn_hidden_size=None, add_bias_linear=False))
    return replace(vision, final_norm=True, shuffle=config.scale_factor)


def _vision(config: Any, projector: Projector) -> Vision:
    given = config.vision_config
    if (kind := _TOWERS.get(given.model_type)) is None:
        raise UnsupportedError(f"The vision tower {given.model_type!r} is not supported; these are: CLIP, SigLIP.")
    if given.num_channels != 3:
        raise UnsupportedError(f"num_channels={given.num_channels} is not supported; images must be RGB.")
    tower = vision_layers.of_sizes(
        num_layers=given.num_hidden_layers,
        hidden_size=given.hidden_size,
        ffn_hidden_size=given.intermediate_size,
        num_heads=given.num_attention_heads,
        hidden_act=given.hidden_act,
        epsilon=given.layer_norm_eps,
    )
    return Vision(
        kind="clip" if kind == "clip" else "siglip",
        tower=tower,
        projector=projector,
        image_height=given.image_size,
        image_width=given.image_size,
        patch_size=given.patch_size,
        class_tokens=int(kind == "clip"),
        image_token=config.image_token_id,
    )


def _misfits(ours: Any, theirs: Any, path: str) -> list[str]:
    if not isinstance(ours, Vision | Projector | Architecture):
        return [] if ours == theirs else [f"{path}={ours}"]
    names = [field.name for field in fields(ours)]
    return [found for name in names for found in _misfits(getattr(ours, name), getattr(theirs, name), f"{path}.{name}")]
