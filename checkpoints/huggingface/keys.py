"""Every key of a config.json, classed as read, refused, or harmless to the output.

A key that a new release of transformers adds belongs in one of these tables, or in its family's.
Any other is reported as unknown.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.huggingface.config import NATIVE_FAMILIES, SPEECH_FAMILY, VISION_FAMILIES
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.huggingface.key_sets import ANY, NONE, Keys

# The sizes and tokens of a vision-language model are those of its language model, whatever this level repeats.
_VISION_LANGUAGE = ANY.plus(
    read="text_config vision_config image_token_id tie_word_embeddings",
    harmless="vocab_size hidden_size eos_token_id ignore_index",
)
_IDEFICS = _VISION_LANGUAGE.plus(read="scale_factor")
_NATIVE = _VISION_LANGUAGE.plus(
    read="video_token_id vision_start_token_id vision_end_token_id", harmless="vision_token_id"
)

BY_MODEL_TYPE: dict[str, Keys] = {
    **{model_type: family.keys for model_type, family in FAMILIES.items()},
    **dict.fromkeys(NATIVE_FAMILIES, _NATIVE),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": _VISION_LANGUAGE.plus(read="image_token_index projector_hidden_act multimodal_projector_bias").plus(
        read="vision_feature_layer vision_feature_select_strategy", harmless="image_seq_length"
    ),
    SPEECH_FAMILY: ANY.plus(read="text_config audio_decoder_config eos_token_id").plus(
        read="semantic_start_token_id semantic_end_token_id", harmless="audio_pad_token_id"
    ),
}
TOWER = (
    ANY.plus(read="num_hidden_layers hidden_size intermediate_size num_attention_heads hidden_act layer_norm_eps")
    .plus(read="image_size patch_size num_channels")
    # The heads after the tower, the image processor's own settings, and leftovers of a language model's config.
    .plus(harmless="projection_dim vision_use_head initializer_factor dropout size max_image_size use_base_siglip")
    .plus(harmless="vocab_size tie_word_embeddings eos_token_id")
)
NATIVE_TOWER = (
    ANY.plus(read="depth hidden_size intermediate_size num_heads hidden_act in_channels out_hidden_size")
    .plus(read="patch_size temporal_patch_size spatial_merge_size rope_parameters num_position_embeddings")
    .plus(read="window_size fullatt_block_indexes tokens_per_second deepstack_visual_indexes")
    .plus(harmless="in_chans spatial_patch_size vocab_size tie_word_embeddings eos_token_id")  # leftovers
)
ROPE = (
    NONE.plus(read="rope_type type rope_theta factor original_max_position_embeddings partial_rotary_factor")
    .plus(read="attention_factor beta_fast beta_slow mscale mscale_all_dim truncate low_freq_factor high_freq_factor")
    .plus(read="mrope_section", harmless="mrope_interleaved")  # the model's class decides the second
    .plus(harmless="short_factor long_factor")  # of a type of RoPE that we refuse
)
SPEECH_PART = (
    ANY.plus(read="n_layer dim intermediate_size n_head n_local_heads head_dim vocab_size max_seq_len norm_eps")
    .plus(read="rope_base attention_qk_norm tie_word_embeddings num_codebooks")
    .plus(refused="use_moe attention_qkv_bias attention_o_bias")
    .plus(harmless="dropout use_gradient_checkpointing text_dim audio_embed_dim audio_hidden_dim")
    .plus(harmless="num_experts num_experts_per_tok norm_topk_prob moe_intermediate_size")  # without use_moe
    .plus(harmless="use_aux_loss_free router_gamma")
)


def check(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, str]:
    """Raise for a refused key, and return the unknown ones that are set. A nested one is named `section.key`."""
    unknown: dict[str, str] = {}
    for prefix, section, keys in _sections(settings, overrides):
        refused = [key for key in sorted(keys.refused) if section.get(key)]
        if "is_causal" in keys and section.get("is_causal") is False:
            refused.append("is_causal")
        if keys is ROPE:  # a dict for each type of layer
            refused += [key for key, value in section.items() if isinstance(value, Mapping)]
        if refused:
            where = f" in {prefix.removesuffix('.')}" if prefix else ""
            raise UnsupportedError(f"{refused[0]}={section[refused[0]]!r:.80}{where} is not supported.")
        unknown |= {prefix + key: value for key, value in unknown_settings.find(section, keys).items()}
    return unknown


def without_silenced(
    settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Apply the overrides that set an unknown key to None under the name that `check` gave it, and return the rest."""
    settings, rest = copy.deepcopy(dict(settings)), dict(overrides)
    outer = BY_MODEL_TYPE[settings["model_type"]] if settings.get("model_type") in VISION_FAMILIES else None
    for name in [name for name, value in overrides.items() if value is None]:
        *path, key = name.split(".")
        section = settings
        for part in path:
            section = section.get(part) or {}
        # A vision-language model gives its other plain overrides to its language model.
        is_languages = outer is _NATIVE and key in BY_MODEL_TYPE.get(NATIVE_FAMILIES[settings["model_type"]], NONE)
        if key in section and (path or (outer is not None and key not in outer and not is_languages)):
            del section[key], rest[name]
    return settings, rest


def _sections(
    settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Iterator[tuple[str, Mapping[str, Any], Keys]]:
    """Each dict in a config, after the overrides: the prefix of its keys' names, the dict, and its keys."""

    def part(name: str) -> dict[str, Any]:
        return {**(settings.get(name) or {}), **(overrides.get(name) or {})}

    model_type = settings.get("model_type")
    if model_type == SPEECH_FAMILY:
        yield "", {**settings, **overrides}, BY_MODEL_TYPE[model_type]
        for name in ("text_config", "audio_decoder_config"):
            yield f"{name}.", part(name), SPEECH_PART
    elif model_type in NATIVE_FAMILIES:
        family = {"model_type": NATIVE_FAMILIES[model_type]}
        flat = {
            name: value for name, value in overrides.items() if name not in _NATIVE.plus(read="projector_hidden_act")
        }
        # Qwen2.5-VL's files have the language model's keys at the top, and some repeat them there.
        top = {name: value for name, value in settings.items() if name not in _NATIVE.read | _NATIVE.harmless}
        yield from _text_sections("", top | family)
        yield "vision_config.", part("vision_config"), NATIVE_TOWER
        text = {name: value for name, value in part("text_config").items() if name not in _NATIVE.read}
        yield from _text_sections("text_config.", text | flat | family)
    elif model_type in VISION_FAMILIES:
        keys = BY_MODEL_TYPE[model_type]
        yield "", settings, keys
        yield "vision_config.", part("vision_config"), TOWER
        flat = {name: value for name, value in overrides.items() if name not in keys}  # the language model's
        yield from _text_sections("text_config.", {"model_type": "llama"} | part("text_config") | flat)
    else:
        yield from _text_sections("", {**settings, **overrides})


def _text_sections(prefix: str, section: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], Keys]]:
    keys = BY_MODEL_TYPE[section["model_type"]]
    yield prefix, section, keys
    for name in ("rope_parameters", "rope_scaling"):
        if name in keys and section.get(name):
            rope = dict(section[name])
            family = FAMILIES.get(section["model_type"])
            for kind in rope.keys() & family.rope_layer_types.keys() if family else ():
                yield f"{prefix}{name}.{kind}.", rope.pop(kind) or {}, ROPE
            yield f"{prefix}{name}.", rope, ROPE
