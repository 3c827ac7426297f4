"""The settings of a LLaVA or NeVA model that its tensors cannot tell.

They are in `NAMES`. The checkpoint gives them, or else the recipe that trained the model does.
"""

import re
from collections.abc import Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.huggingface import spellings
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import yaml_configs
from megaroll.models.architecture import Vision

# Fields of the tower's and the projector's TransformerConfig, which a setting names with these prefixes.
_TOWER, _PROJECTOR = "vision_", "vision_projection_"
PROJECTOR_FIELDS = ("activation_func", "bias_activation_fusion", "layernorm_epsilon", "layernorm_zero_centered_gamma")
TOWER_FIELDS = (*PROJECTOR_FIELDS, "num_attention_heads", "softmax_scale")
ACTIVATION_FIELDS = ("use_te_activation_func", "activation_func_clamp_value", "glu_linear_offset")
REFUSED = ("use_tile_tags", "dynamic_resolution", "conv_merging", "sound_model_type")
NAMES = {
    *(_TOWER + name for name in TOWER_FIELDS),
    *(_PROJECTOR + name for name in PROJECTOR_FIELDS),
    *REFUSED,
    *image_processors.TILING,
    "vision_model_type",
    "vision_feature_layer",
    "vision_causal",
    "disable_vision_class_token",
    "image_token_index",
    "img_h",
    "img_w",
}
# Arguments that we read or write, and that an override cannot add.
OTHER_ARGS = {"language_model_type", "decoder_num_layers", "vision_projection_type", "vision_dropped_tokens"}
_PUBLISHED_HEADS = {
    ("clip", 768): 12,
    ("clip", 1024): 16,
    ("siglip", 768): 12,
    ("siglip", 1024): 16,
    ("siglip", 1152): 16,
}
_PUBLISHED: dict[str, dict[str, Any]] = {
    "clip": {"activation_func": "quick_gelu"},
    "siglip": {"activation_func": "gelu_tanh", "layernorm_epsilon": 1e-6},
}
_SWIGLU_MODELS = ("llama", "mistral", "yi-", "qwen")


def from_nemo(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A NevaConfig as the settings of its language model, with those of `NAMES` beside them."""
    parts = ("language_transformer_config", "vision_transformer_config", "vision_projection_config")
    language, tower, projector = (yaml_configs.flatten(settings.get(name) or {}) for name in parts)
    for name, given in (("NevaConfig", settings), ("tower", tower)):
        kind = str(given.get("_target_", "")).rpartition(".")[2]
        if not re.fullmatch(r"(Neva|Llava|Llava15)Config(\d+B)?|(HFCLIPVision|CLIPViT|SigLIPViT)\w*|", kind):
            raise UnsupportedError(f"The {name} class {kind} is not supported; NeVA with CLIP or SigLIP is.")
    kind = str(projector.get("projector_type", "mlp2x_gelu")).removeprefix("mcore_")
    if kind not in ("mlp2x_gelu", "mlp1x_gelu", "mlp", "affine"):
        raise UnsupportedError(f"projector_type={kind!r} is not supported; use mlp2x_gelu, mcore_mlp or mcore_affine.")
    projector = {"bias_activation_fusion": True} | projector if kind == "mlp" else {}
    if "hidden_act" in tower:  # the names of a Hugging Face tower
        tower["activation_func"] = spellings.ACTIVATIONS.get(tower["hidden_act"], tower["hidden_act"])
    if "layer_norm_eps" in tower:
        tower["layernorm_epsilon"] = tower["layer_norm_eps"]
    return {
        "share_embeddings_and_output_weights": True,
        **language,
        **{name: value for name, value in settings.items() if name.endswith("_model_parallel_size")},
        **{_TOWER + name: tower[name] for name in TOWER_FIELDS if name in tower},
        **{_PROJECTOR + name: projector[name] for name in PROJECTOR_FIELDS if name in projector},
        **{name: tower[name] for name in ("vision_model_type", "img_h", "img_w") if name in tower},
        "vision_feature_layer": settings.get("vision_feature_layer", -2),
        "disable_vision_class_token": settings.get("drop_vision_class_token", True),
    }


def language_config(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """What Megatron-LM's multimodal scripts make of the arguments before they build the language model."""
    changes: dict[str, Any] = {}
    if (positions := tensors.get("embedding.position_embeddings.weight")) is not None:
        changes["seq_length"] = positions.shape[0]
    if config.get("decoder_num_layers"):
        changes["num_layers"] = config["decoder_num_layers"]
    if "output_layer.weight" in tensors:
        changes["share_embeddings_and_output_weights"] = False
    if not (name := config.get("language_model_type")):
        return {**config, **changes}
    if name == "nemotron5-8b":
        changes |= {"activation_func": "squared_relu", "gated_linear_unit": False}
    elif name.startswith(_SWIGLU_MODELS):
        changes |= {"activation_func": "silu", "gated_linear_unit": True, "layernorm_zero_centered_gamma": False}
    else:
        raise UnsupportedError(f"language_model_type={name!r} is not supported; use a Llama, Mistral, Yi or Qwen.")
    if (fc2 := tensors.get("decoder.layers.0.mlp.linear_fc2.weight")) is not None:
        changes["ffn_hidden_size"] = fc2.shape[-1]
    changes["add_qkv_bias"] = "decoder.layers.0.self_attention.linear_qkv.bias" in tensors
    return {**config, **changes, "add_bias_linear": False, "bias_activation_fusion": False}


def tower_and_projector(
    config: Mapping[str, Any], kind: str, hidden: int, is_nemo: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fields of the two TransformerConfigs, for a tower of this kind and width."""
    tower, projector = _recipe(config, kind, hidden, is_nemo)
    return tower | _given(config, _TOWER, TOWER_FIELDS), projector | _given(config, _PROJECTOR, PROJECTOR_FIELDS)


def image_settings(config: Mapping[str, Any], vision: Vision, is_nemo: bool) -> dict[str, Any]:
    tiling = {name: config[name] for name in image_processors.TILING if config.get(name) is not None}
    settings = image_processors.default_settings(vision, crop=is_nemo and vision.kind == "clip")
    return settings | tiling if tiling.get("use_tiling") else settings


def to_args(vision: Vision) -> dict[str, Any]:
    """Megatron-LM's own arguments, and all else that reading the checkpoint back needs."""
    args = {
        "vision_model_type": vision.kind,
        "vision_projection_type": "mlp" if vision.projector.ffn_hidden_size else "affine",
        "img_h": vision.image_height,
        "img_w": vision.image_width,
        "patch_dim": vision.patch_size,
        "pixel_shuffle": vision.shuffle > 1,
        "disable_vision_class_token": vision.dropped_tokens > 0,
        "image_token_index": vision.image_token,
        "vision_causal": vision.causal,
        "vision_dropped_tokens": vision.dropped_tokens,
    }
    for prefix, part, names in (
        (_TOWER, vision.tower, TOWER_FIELDS),
        (_PROJECTOR, vision.projector, PROJECTOR_FIELDS),
    ):
        values = vars(part) | {"activation_func": part.activation, "bias_activation_fusion": False}
        args |= {prefix + name: values[name] for name in names}
    return args


def _recipe(config: Mapping[str, Any], kind: str, hidden: int, is_nemo: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that the training script gives the tower's config and the projector's."""
    published: dict[str, Any] = {**_PUBLISHED[kind], "num_attention_heads": _PUBLISHED_HEADS.get((kind, hidden))}
    if is_nemo or "vision_dropped_tokens" in config:  # the second is of our own writing, which gives every field
        return published, {}
    if name := config.get("language_model_type"):  # examples/multimodal
        epsilon = {"layernorm_epsilon": config.get("layernorm_epsilon")}
        activation = {"activation_func": "squared_relu" if name == "nemotron5-8b" else "gelu"}
        return epsilon | published, activation | ({} if name in ("llama3.1_8b", "llama_nemotron_8b") else epsilon)
    # pretrain_vlm.py builds both from copies of the language model's config.
    copied = {name: config.get(name) for name in (*TOWER_FIELDS, *ACTIVATION_FIELDS, "qk_l2_norm")}
    return dict(copied) if hidden == config["hidden_size"] else published, copied


def _given(config: Mapping[str, Any], prefix: str, names: tuple[str, ...]) -> dict[str, Any]:
    given = {name: config[prefix + name] for name in names if config.get(prefix + name) is not None}
    return ({"bias_activation_fusion": False} if "activation_func" in given else {}) | given
