"""The Architecture of a Megatron model in memory, read off its configs and modules."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import architectures, unknown_settings
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import (
    custom_layers,
    known_settings,
    live_custom_layers,
    model_classes,
    native_vision,
)
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.megatron import vision as megatron_vision
from megaroll.models import compat
from megaroll.models.architecture import Architecture, Llama3Scaling, NativeVision, Vision
from megaroll.models.layers import activation, rope
from megaroll.models.layers.block import Block
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.experts import ExactRouter
from megaroll.models.layers.recurrent import RecurrentMixer

# Arguments of Megatron's recurrent modules that no config has and no tensor shows, with their defaults.
_MIXER_ARGUMENTS = {"use_qk_l2norm": True, "norm_before_gate": False}
_COPIED_SETTINGS = frozenset({"eps", "topk", "scale", "softmax_scale", "activation_func", *_MIXER_ARGUMENTS})
_MAMBA_LAYER = {"mixer": "self_attention", "norm": "input_layernorm"}


def settings_of(config: Any) -> dict[str, Any]:
    """A TransformerConfig as `config.py` reads it."""
    settings = vars(config) | {"activation_func": _name_of(config.activation_func)}
    if "yarn_correction_range_round_to_int" in settings:  # Bridge's default is None, which GPTModel takes for False
        settings["yarn_correction_range_round_to_int"] = bool(config.yarn_correction_range_round_to_int)
    return settings


def _name_of(function: Any) -> str:
    if getattr(function, "keywords", {}).get("approximate") == "tanh":
        return "gelu_tanh"
    return getattr(getattr(function, "func", function), "__name__", None) or repr(function)


def of_language_model(chunks: list[Any], overrides: Mapping[str, Any], warns: bool = True) -> Architecture:
    """Of this rank's GPTModels. All rows of the embeddings count as tokens."""
    model, modules = chunks[0], [type(module) for chunk in chunks for module in chunk.modules()]
    rotary = getattr(model, "rotary_pos_emb", None)
    settings = settings_of(model.config) | {
        "seq_length": model.max_sequence_length,
        "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
        "position_embedding_type": model.position_embedding_type,
        **(_hybrid_settings(model) if compat.is_hybrid_model(model) else _gpt_settings(model)),
        "seq_len_interpolation_factor": getattr(rotary, "seq_len_interpolation_factor", None),
        "qk_l2_norm": model.config.qk_l2_norm or any(kind.__name__ == "L2Norm" for kind in modules),
    }
    is_native = native_vision.model_type_of(model.config) is not None
    if is_native:
        settings = native_vision.language_settings(settings)
        # Qwen3-VL's max_sequence_length is a default of 2,048 that limits nothing.
        settings["seq_length"] = settings.get("max_position_embeddings") or model.config.seq_length
    if (kind := megatron_settings.chosen_mixer(settings)) and kind.has_own_rope:  # from the config alone
        settings |= {name: getattr(model.config, name) for name in ("rotary_base", "rotary_percent")}
    if (custom := live_custom_layers.find(model)) is not None:
        custom.check_classes(chunks)
    if custom is live_custom_layers.GEMMA3:
        settings["rotary_base"] = model.config.rotary_base  # GPTModel was built with one of the two
    checks.known_names("config override", overrides, sorted({*settings, *megatron_settings.defaults()}))
    settings |= overrides
    customized = custom_layers.Customized(settings)
    if custom is not None:  # its warnings guess at the trainer's release, where here the modules tell
        customized = custom_layers.read(_post_norm_settings(chunks) | settings | dict(custom.settings), overrides)
        settings = customized.settings
    model_classes.refuse_stray_yarn(settings)
    if "attn_logit_softcapping" not in {field.name for field in fields(model.config)}:  # this release ignores it
        megatron_settings.refuse_unsupported(settings, ["attn_logit_softcapping"])
    architecture = customized.apply(megatron_config.to_architecture(settings, model.vocab_size, model.vocab_size))
    if warns:
        unknown_settings.warn(known_settings.find_unknown(settings))
    if custom is live_custom_layers.GEMMA2 or custom is live_custom_layers.GEMMA3:
        _check_gemma(chunks, architecture, is_third=custom is live_custom_layers.GEMMA3)
        return architecture
    if mixer := architecture.mixer:
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            for name, value, expected in mixer.copied(layer.self_attention, architecture, settings):
                _check_equal(f"decoder.layers.{layer.layer_number - 1}.self_attention.{name}", value, expected)
    if (mixer and mixer.has_own_rope) or (model.position_embedding_type != "rope" and not is_native):
        return architecture
    for candidate in _scalings(architecture, model.rotary_pos_emb.inv_freq.cpu().double()):
        if _rope_of(candidate).matches(model.rotary_pos_emb):
            return candidate
    raise UnsupportedError(rope.OTHER_FREQUENCIES)


def _post_norm_settings(chunks: list[Any]) -> dict[str, Any]:
    """No config has the epsilon of Bridge's sandwich norms."""
    layer = next((layer for chunk in chunks for layer in chunk.decoder.layers), None)
    norm = layer and getattr(layer.self_attention.linear_proj, "post_layernorm", None)
    return {} if norm is None else {"post_norm_epsilon": norm.eps}


def _check_gemma(chunks: list[Any], architecture: Architecture, is_third: bool) -> None:
    """Bridge's modules work these out for themselves, and some releases otherwise than we do."""
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        path, core = f"decoder.layers.{layer.layer_number - 1}", layer.self_attention.core_attention
        theirs = core.config.window_size if is_third else core.window_size
        expected = architecture.window if layer.layer_number - 1 in architecture.window_layers else None
        if (window := theirs[0] + 1 if theirs and theirs[0] >= 0 else None) != expected:
            raise UnsupportedError(
                f"{path} has a window of {window} tokens, but the model's config gives {expected}. Before 0.4, "
                "Megatron-Bridge made Gemma 3's one too long; upgrade it, or give window_size in config_overrides."
            )
        if not is_third:
            softcap = architecture.attn_logit_softcapping or 0.0
            _check_equal(f"{path}.self_attention.core_attention.softcap", core.softcap, softcap)
        for name in ("self_attention.linear_proj.post_layernorm", "mlp.linear_fc2.post_layernorm"):
            epsilon = architecture.post_norm_epsilon or architecture.layernorm_epsilon
            _check_equal(f"{path}.{name}.eps", layer.get_submodule(name).eps, epsilon)
    rotary = chunks[0].rotary_pos_emb
    ropes = [(rotary, architecture.rope)]
    if is_third:
        ropes.append((rotary.rope_local, architecture.window_rope or architecture.rope))
    for module, settings in ropes if architecture.window else ropes[:1]:
        assert settings is not None
        theirs = module.inv_freq.cpu().double() / (module.seq_len_interpolation_factor or 1)
        ours = rope.RotaryEmbedding(settings, architecture.kv_channels).frequencies()
        if not torch.allclose(ours / (settings.interpolation_factor or 1), theirs, rtol=1e-5, atol=0):
            raise UnsupportedError(rope.OTHER_FREQUENCIES)


def _gpt_settings(model: Any) -> dict[str, Any]:
    rope = {"rotary_base": model.rotary_base, "rotary_percent": model.rotary_percent}
    return rope | {"rope_scaling": model.rotary_scaling}


def _hybrid_settings(model: Any) -> dict[str, Any]:
    """A HybridModel forgets RoPE's settings, but its frequencies tell them."""
    if (pattern := compat.layer_pattern(model)) is None:
        raise UnsupportedError("A HybridModel with a config for each layer is not supported; give it a layer pattern.")
    settings: dict[str, Any] = {"hybrid_layer_pattern": pattern, "rope_scaling": False}
    if model.position_embedding_type == "yarn":
        settings["rotary_base"] = model.rotary_pos_emb.rotary_base
    elif model.position_embedding_type == "rope":
        frequencies = model.rotary_pos_emb.inv_freq.double()
        pairs = len(frequencies)
        settings["rotary_percent"] = 2 * pairs / model.config.kv_channels
        if pairs > 1:
            base = frequencies[-1].item() ** (-pairs / (pairs - 1))
            roundings = [float(f"{base:.{digits}g}") for digits in range(1, 9)]
            settings["rotary_base"] = next((each for each in roundings if math.isclose(each, base, rel_tol=2e-6)), base)
    return settings


def our_name(name: str, ours: Module) -> str:
    """What `ours` calls the submodule `name` of a Mamba layer, or of a trainer's mixer. Others stay."""
    if isinstance(ours, Block) and (prefix := ours.other_names.get(f"self_attention.{name}.")):
        return prefix.split(".")[1]
    return _MAMBA_LAYER.get(name, name) if isinstance(ours, compat.TransformerLayer) else name


def of_vision(llava: Any) -> Vision | NativeVision | None:
    """Of a LLaVAModel, or of one of Bridge's Qwen-VL models. None on a pipeline stage that does not know the tower."""
    if model_type := native_vision.model_type_of(config := llava.language_model.config):
        return native_vision.of_settings(model_type, vars(config))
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


def changed_field(before: Architecture, now: Architecture) -> str | None:
    """The first that differs and bears on the language model's outputs."""
    free = {"vocab_size", "vision", "mtp_layers"} | (set() if before.learned_positions else {"max_positions"})
    return next((name for name in architectures.changes(before, now) if name not in free), None)


def check_copied_settings(theirs: Module, ours: Module, architecture: Architecture, path: str) -> None:
    """Refuse a setting that a module has copied from its config, and that was then changed in only one of the two."""
    for name, module in theirs.named_modules():
        if _COPIED_SETTINGS.isdisjoint(vars(module)):  # most are; this runs at every call
            continue
        place = f"{path}.{name}".rstrip(".")
        if "activation_func" in vars(module):
            _check_activation(module, theirs.config, architecture, place)
        elif (counterpart := _submodule(ours, name)) is not None:
            _check_numbers(module, counterpart, place)


def _submodule(root: Module, name: str) -> Module | None:
    try:
        for part in name.split("."):
            root = root.get_submodule(our_name(part, root))
    except AttributeError:
        return None
    return root


def _check_activation(mlp: Any, config: Any, architecture: Architecture, path: str) -> None:
    """An MLP has the function itself, and an expert has a whole copy of the model's `config` too."""
    for function in (mlp.activation_func, mlp.config.activation_func):
        if isinstance(function, activation.Function):
            _check_equal(f"{path}.activation_func", function.name, architecture.activation)
        elif function is not config.activation_func:
            _check_equal(f"{path}.activation_func", _name_of(function), _name_of(config.activation_func))
    if mlp.config is not config:
        for name in ("activation_func_clamp_value", "glu_linear_offset"):
            _check_equal(f"{path}.config.{name}", getattr(mlp.config, name), getattr(config, name))


def _check_numbers(theirs: Any, ours: Any, path: str) -> None:
    pairs = {"eps": (getattr(theirs, "eps", None), getattr(ours, "eps", None))}
    if isinstance(ours, ExactRouter):
        pairs["topk"] = getattr(theirs, "topk", None), ours.config.moe_router_topk
        pairs["score_function"] = getattr(theirs, "score_function", None), ours.config.moe_router_score_function
    elif isinstance(ours, RecurrentMixer):
        for name, usual in _MIXER_ARGUMENTS.items():
            if getattr(theirs, name, usual) != usual:
                raise UnsupportedError(f"{path} has {name}={not usual}, which is not supported; build it without.")
    elif isinstance(theirs, CoreAttention):
        pairs["scale"] = theirs.scale, ours.scale
    elif isinstance(ours, CoreAttention) and hasattr(theirs, "scale_mask_softmax"):
        # With apply_query_key_layer_scaling, the softmax multiplies by what the scale was divided by.
        pairs["softmax_scale"] = theirs.softmax_scale * (theirs.scale_mask_softmax.scale or 1), ours.scale
    for name, (value, expected) in pairs.items():
        if value is not None and expected is not None:
            _check_equal(f"{path}.{name}", value, expected)


def _check_equal(path: str, value: Any, expected: Any) -> None:
    are_floats = isinstance(value, float) and isinstance(expected, float)
    if value != expected and not (are_floats and math.isclose(value, expected, rel_tol=1e-6)):
        raise UnsupportedError(
            f"{path} is {value}, but the model's config gives {expected}, and megaroll follows the config. "
            "Set it in the config, before the model is built."
        )


def _scalings(architecture: Architecture, theirs: Tensor) -> Iterator[Architecture]:
    """GPTModel forgets its `rope_scaling_factor`, but the lowest frequency tells it."""
    yield architecture
    if (settings := architecture.rope) and isinstance(scaling := settings.scaling, Llama3Scaling):

        def scaled(factor: float) -> Architecture:
            return replace(architecture, rope=replace(settings, scaling=replace(scaling, factor=factor)))

        plain, floor = (_rope_of(scaled(factor)).frequencies()[-1].item() for factor in (1, math.inf))
        if theirs[-1] > floor:
            yield scaled(float(f"{(plain - floor) / (theirs[-1].item() - floor):.4g}"))


def _rope_of(architecture: Architecture) -> rope.RotaryEmbedding:
    assert architecture.rope is not None
    return rope.RotaryEmbedding(architecture.rope, architecture.kv_channels)
