"""The Architecture of a Megatron model in memory, read off its configs and modules."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import known_settings, model_classes
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.megatron import vision as megatron_vision
from megaroll.models import compat
from megaroll.models.architecture import Architecture, Llama3Scaling, Vision
from megaroll.models.layers import rope


def settings_of(config: Any) -> dict[str, Any]:
    """A TransformerConfig as `config.py` reads it."""
    function = config.activation_func
    name = getattr(getattr(function, "func", function), "__name__", repr(function))
    tanh = getattr(function, "keywords", {}).get("approximate") == "tanh"
    settings = vars(config) | {"activation_func": "gelu_tanh" if tanh else name}
    if "yarn_correction_range_round_to_int" in settings:  # Bridge's default is None, which GPTModel takes for False
        settings["yarn_correction_range_round_to_int"] = bool(config.yarn_correction_range_round_to_int)
    return settings


def of_language_model(chunks: list[Any], overrides: Mapping[str, Any]) -> Architecture:
    """Of this rank's GPTModels. All rows of the embeddings count as tokens."""
    model, modules = chunks[0], [type(module) for chunk in chunks for module in chunk.modules()]
    rotary = getattr(model, "rotary_pos_emb", None)
    settings = settings_of(model.config) | {
        "seq_length": model.max_sequence_length,
        "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
        "position_embedding_type": model.position_embedding_type,
        "rotary_base": model.rotary_base,
        "rotary_percent": model.rotary_percent,
        "seq_len_interpolation_factor": getattr(rotary, "seq_len_interpolation_factor", None),
        "rope_scaling": model.rotary_scaling,
        "qk_l2_norm": model.config.qk_l2_norm or any(kind.__name__ == "L2Norm" for kind in modules),
    }
    checks.known_names("config override", overrides, sorted({*settings, *megatron_settings.DEFAULTS}))
    settings |= overrides
    model_classes.refuse_stray_yarn(settings)
    architecture = megatron_config.to_architecture(settings, model.vocab_size, model.vocab_size)
    unknown_settings.warn(known_settings.find_unknown(settings))
    if model.position_embedding_type != "rope":
        return architecture
    theirs = model.rotary_pos_emb.inv_freq.cpu().double()
    for candidate in _scalings(architecture, theirs):
        if torch.allclose(_frequencies(candidate), theirs, rtol=1e-5, atol=0):
            return candidate
    raise UnsupportedError(
        "The model's RoPE frequencies are not those that its settings give; describe them in config_overrides."
    )


def of_vision(llava: Any) -> Vision | None:
    """Of a LLaVAModel. None on the pipeline stages that do not hold the tower."""
    if (tower := llava.vision_model) is None:
        return None
    projection, kind = llava.vision_projection, getattr(tower.config, "vision_model_type", None)
    if not isinstance(tower, compat.CLIPViTModel) or kind not in ("clip", "siglip"):
        raise UnsupportedError(f"The tower is a {type(tower).__name__} ({kind}); only CLIP and SigLIP are supported.")
    if not isinstance(projection, compat.MultimodalProjector):
        raise UnsupportedError(f"The projector is a {type(projection).__name__}; use Megatron's MultimodalProjector.")
    for name in ("_tile_tags", "_conv_merging", "dynamic_resolution", "sound_model"):
        if getattr(llava, name, None):
            raise UnsupportedError(f"A LLaVAModel with {name.lstrip('_')} is not supported.")
    layers = megatron_vision.tower_of(settings_of(tower.config))
    unused = -1 - getattr(llava.config, "vision_feature_layer", -1)  # NeMo's setting
    has_norm = any("layer_norm_" in name for name, _ in projection.named_parameters())
    class_tokens = tower.class_token_len if tower.add_class_token else 0
    return Vision(
        kind=kind,
        tower=replace(layers, num_layers=layers.num_layers - unused),
        projector=megatron_vision.projector_of(
            settings_of(projection.config),
            projection.config.ffn_hidden_size if projection.projector_type == "mlp" else None,
            projection.config.normalization if has_norm else None,
        ),
        image_height=tower.img_h,
        image_width=tower.img_w,
        patch_size=tower.patch_dim,
        class_tokens=class_tokens,
        dropped_tokens=class_tokens if llava._drop_vision_class_token else 0,
        final_norm=tower.ln_post is not None,
        shuffle=2 if getattr(llava, "_pixel_shuffle", False) else 1,
        causal="causal" in tower.decoder.layers[0].self_attention.attn_mask_type.name,
        image_token=getattr(llava, "image_token_index", Vision.image_token),
    )


def _scalings(architecture: Architecture, theirs: Tensor) -> Iterator[Architecture]:
    """GPTModel forgets its `rope_scaling_factor`, but the lowest frequency tells it."""
    yield architecture
    if (settings := architecture.rope) and isinstance(scaling := settings.scaling, Llama3Scaling):

        def scaled(factor: float) -> Architecture:
            return replace(architecture, rope=replace(settings, scaling=replace(scaling, factor=factor)))

        plain, floor = (_frequencies(scaled(factor))[-1].item() for factor in (1, math.inf))
        if theirs[-1] > floor:
            yield scaled(float(f"{(plain - floor) / (theirs[-1].item() - floor):.4g}"))


def _frequencies(architecture: Architecture) -> Tensor:
    assert architecture.rope is not None
    settings = replace(architecture.rope, interpolation_factor=None)
    cosines, sines = rope.RotaryEmbedding(settings, architecture.kv_channels).table(2, torch.device("cpu"))[1].double()
    return torch.atan2(sines, cosines)
