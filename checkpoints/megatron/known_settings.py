"""Each config field and training argument is read, refused or harmless. Any other is unknown, and is reported."""

from collections.abc import Mapping
from typing import Any, Literal

from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.huggingface import keys as hf_keys
from megaroll.checkpoints.megatron import (
    args,
    harmless_settings,
    model_classes,
    settings,
    trainer_args,
    vision_settings,
)
from megaroll.models.layers.registry import mixer_settings

_REFUSED = {*settings.REFUSED, *vision_settings.REFUSED}
_READ = {
    *args.names(),
    "megatron_extra_kwargs",  # ms-swift 4's, in base_model.py
    "new_special_tokens",
    *trainer_args.NAMES,
    *model_classes.NAMES,
    *vision_settings.NAMES,
    *vision_settings.OTHER_ARGS,
}
# The fields that NeMo adds to a tower's and a projector's config. The tensors show those that shape the model.
_NEVA = {
    "add_class_token",
    "bias",
    "input_size",
    "layer_spec",
    "ln_post_impl",
    "ln_pre_impl",
    "num_image_embeddings_per_tile",
    "pretrained_model_name_or_path",
    "projector_type",
}
_NOT_READ_IN_NEVA = {*vision_settings.ACTIVATION_FIELDS, "qk_l2_norm", "window_size"}


def kind_of(name: str, trainer: str | None = None) -> Literal["read", "refused", "harmless"] | None:
    if name in _REFUSED:
        return "refused"
    if name in _READ or name in settings.defaults():
        return "read"
    of_mixer = any(name in mixer.harmless.split() for mixer in mixer_settings())
    return "harmless" if of_mixer or harmless_settings.is_harmless(name, trainer) else None


def find_unknown(saved: Mapping[str, object]) -> dict[str, str]:
    """The unknown settings that are set, as `Checkpoint.unknown_settings` holds them."""
    trainer = trainer_args.trainer_of(saved)
    return unknown_settings.find(saved, {name for name in saved if kind_of(str(name), trainer)})


def unknown_in_neva(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a NevaConfig's tower and projector that we do not read, each named `section.field`."""
    unknown = {}
    for section in ("vision_transformer_config", "vision_projection_config"):
        fields = config.get(section) or {}
        is_huggingface = "hidden_act" in fields
        for name, value in fields.items():
            is_known = kind_of(name) in ("read", "harmless") and name not in _NOT_READ_IN_NEVA
            if not (is_known or name in _NEVA or (is_huggingface and name in hf_keys.TOWER)):
                unknown[f"{section}.{name}"] = value
    return unknown
