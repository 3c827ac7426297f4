"""Megatron checkpoints that do not describe their own model: those of verl, and of ms-swift 4.

Both build the model from a Hugging Face config, so that config gives the architecture and its folder the tokenizer.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError
from megaroll.checkpoints import architectures, hub, unknown_settings
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.files import parsing, read_json
from megaroll.checkpoints.huggingface import native_vision as hf_native
from megaroll.checkpoints.huggingface import reader as hf_reader
from megaroll.checkpoints.huggingface.config import NATIVE_FAMILIES
from megaroll.checkpoints.lazy import LazyTensor, looks_equal
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import known_settings, model_classes, native_vision
from megaroll.checkpoints.megatron import mtp as megatron_mtp
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.models.architecture import Architecture, NativeVision, Vision

_EMBEDDINGS, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
# Megatron's config has no place for these, or one that each bridge fills in its own way.
_LEFT_TO_THE_BASE = ("vocab_size", "seq_length", "activation_func")
# The fields that scale RoPE, with the values that leave it alone.
_NO_ROPE_SCALING = {
    "position_embedding_type": "rope",
    "rope_scaling": False,
    "scale_factor": None,
    "seq_len_interpolation_factor": None,
}
_ROPE_SCALING_PREFIXES = (*_NO_ROPE_SCALING, "yarn_", "low_freq_factor", "high_freq_factor", "old_context_len")
_HF_ROPE_KEYS = {"rope_scaling", "rope_parameters"}


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    """The Hugging Face model that a trainer started from, and what the trainer changed in it."""

    folder: Path  # of config.json and the tokenizer
    config_changes: dict[str, Any] = field(default_factory=dict)  # under the names of config.json
    megatron_fields: dict[str, Any] = field(default_factory=dict)  # under those of TransformerConfig
    added_tokens: tuple[str, ...] = ()
    rope_scaling: Literal["as config.json", "as Megatron's config", "unknown"] = "as config.json"
    unknown_arguments: dict[str, Any] = field(default_factory=dict)


def find(folder: Path, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> BaseModel | None:
    """That of the iteration in `folder`, or None if its saved arguments or the overrides describe the model."""
    if saved.get("num_layers") or "num_layers" in overrides:
        return None
    with parsing(folder):
        if not saved and folder.name == "dist_ckpt":
            return _of_verl(folder.absolute())
        if "model_dir" in saved or ("model" in saved and "tuner_type" in saved):
            return _of_swift(folder.absolute(), saved)
    return None


def open_checkpoint(
    base: BaseModel,
    folder: Path,
    stored: Mapping[str, LazyTensor],
    iteration: int | str | None,
    overrides: Mapping[str, Any],
) -> Checkpoint:
    """An override goes to config.json, and to Megatron's config if the trainer saved a field of that name."""
    megatron_fields = _followed_fields(base, overrides)
    arguments = {name: overrides.get(name, value) for name, value in base.unknown_arguments.items()}
    settings = read_json(base.folder / "config.json")
    if settings.get("model_type") in NATIVE_FAMILIES and megatron_fields:
        megatron_fields = native_vision.language_settings(megatron_fields)
    config_keys = settings.keys()
    other_names = {*megatron_fields, *arguments} - config_keys
    config_changes = {name: value for name, value in overrides.items() if name not in other_names}
    config, architecture, unknown = hf_reader.read_config(base.folder, base.config_changes | config_changes)
    if isinstance(architecture.vision, Vision) or architecture.speech:
        raise UnsupportedError(
            f"Only a text model or Qwen-VL is read from {folder}; have the trainer export Hugging Face weights."
        )
    if multipliers := architecture.multipliers:
        raise UnsupportedError(
            f"config.json has {multipliers}, and {folder} does not show how Megatron applied them; "
            "have the trainer export Hugging Face weights."
        )

    original = architecture
    if config_changes:
        with suppress(MegarollError):  # the overrides may be what makes the config readable
            original = hf_reader.read_config(base.folder, base.config_changes).architecture
    overridden = architectures.changes(original, architecture)
    changes = {name: value for name, value in _differences(original, megatron_fields).items() if name not in overridden}
    architecture = architectures.with_fields(architecture, changes)
    warnings = [f"Megatron's saved config differs from config.json, and is followed: {changes}."] if changes else []
    is_scaled = architecture.rope is not None and architecture.rope.scaling is not None
    if base.rope_scaling == "unknown" and is_scaled and not overrides.keys() & _HF_ROPE_KEYS:
        raise _unknown_scaling(config.rope_parameters)

    num_experts = architecture.experts.num_experts if architecture.experts else 0
    tensors = megatron_names.normalize(stored, num_experts)
    if _EMBEDDINGS not in tensors:
        raise CheckpointError(
            f"{folder} holds no model, and {base.folder} has not all of its weights. If they are still being written, "
            "wait; otherwise have the trainer save the model."
        )
    image_settings = None
    if isinstance(vision := architecture.vision, NativeVision):
        if not native_vision.has_their_tower(tensors):
            architecture = replace(architecture, vision=native_vision.as_trained(vision))
        tensors = native_vision.with_our_names(tensors, vision, architecture.hidden_size)
        image_settings = hf_native.image_settings(base.folder, vision)
    rows = tensors[_EMBEDDINGS].shape[0]
    vocab_size = max(rows, architecture.vocab_size) if base.added_tokens else architecture.vocab_size
    architecture = replace(architecture, vocab_size=vocab_size, padded_vocab_size=max(rows, vocab_size))
    if architecture.tied_embeddings and _HEAD in tensors:
        is_copy = looks_equal(tensors[_HEAD], tensors[_EMBEDDINGS], rows)
        architecture = replace(architecture, tied_embeddings=is_copy)
        if is_copy:
            del tensors[_HEAD]
    return Checkpoint(
        path=folder,
        format="torch_dist",
        iteration=iteration,
        architecture=architecture,
        tensors=tensors,
        find_mtp=lambda: megatron_mtp.normalize(stored, num_experts),
        tokenizer_source=TokenizerSource(
            places=(base.folder,), kind="HuggingFaceTokenizer", special_tokens=base.added_tokens
        ),
        image_settings=image_settings,
        end_tokens=hf_reader.end_tokens(base.folder, config, vocab_size, overrides),
        saved_layout=megatron_settings.saved_layout(base.megatron_fields) if base.megatron_fields else None,
        unknown_settings=unknown | known_settings.find_unknown(megatron_fields) | unknown_settings.find(arguments, ()),
        warnings=tuple(warnings),
    )


def _followed_fields(base: BaseModel, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of Megatron's saved config that take precedence over config.json, with the overrides in place."""
    names = [name for name in base.megatron_fields if name not in _LEFT_TO_THE_BASE]
    saved = {name: overrides.get(name, base.megatron_fields[name]) for name in names}
    # Bridge 0.3 saves YaRN without its parameters, which it took from config.json.
    lacks_yarn = saved.get("position_embedding_type") == "yarn" and not saved.get("yarn_rotary_scaling_factor")
    if base.rope_scaling == "as Megatron's config" and not lacks_yarn and not overrides.keys() & _HF_ROPE_KEYS:
        return model_classes.with_rope_fields(_NO_ROPE_SCALING | saved)
    return {name: value for name, value in saved.items() if not name.startswith(_ROPE_SCALING_PREFIXES)}


def _unknown_scaling(rope_parameters: Mapping[str, Any]) -> CheckpointError:
    as_saved = {name: value for name, value in rope_parameters.items() if name != "rope_theta"}
    linear = {"rope_type": "linear", "factor": as_saved.get("factor")}
    flags = [megatron_settings.override_flags({"rope_scaling": each}) for each in (linear, as_saved, None)]
    return CheckpointError(
        f"config.json scales RoPE by {as_saved['rope_type']}, and verl's files do not show what training made of that. "
        f"Pass {flags[0]} for verl's own forward pass without a bridge, which scales linearly whatever the type, "
        f"or {flags[1]} for the model as its rollouts ran it, or {flags[2]} if a bridge left the scaling out."
    )


def _of_verl(dist_ckpt: Path) -> BaseModel:
    actor = dist_ckpt.parents[1] if dist_ckpt.parent.name == "model" else dist_ckpt.parent
    step = actor.parent if actor.name == "actor" else actor
    folder = _first_with_config([dist_ckpt.with_name("huggingface"), step.parent])
    if folder is None:  # verl 0.9 writes the config only with Hugging Face weights
        raise CheckpointError(
            f"{dist_ckpt} does not describe its model, and there is no huggingface/config.json beside it. If it is "
            f"still being written, wait; otherwise copy the base model's config.json and tokenizer into {step.parent}."
        )
    path = actor / "transformer_config.json"
    saved = read_json(path) if path.exists() else {}
    # Only Megatron-Bridge's config has the fields of RoPE.
    if "rotary_base" in saved:
        return BaseModel(folder=folder, megatron_fields=saved, rope_scaling="as Megatron's config")
    return BaseModel(folder=folder, megatron_fields=saved, rope_scaling="unknown")


def _of_swift(iteration: Path, arguments: Mapping[str, Any]) -> BaseModel:
    if arguments.get("task_type") not in (None, "causal_lm"):
        raise UnsupportedError(f"task_type={arguments['task_type']!r:.40} is not supported; only causal_lm is.")
    step = iteration.parent
    run = step.parent if step.name.startswith("checkpoint-") else step
    named = [arguments[name] for name in ("model_dir", "model") if arguments.get(name)]
    folder = _first_with_config([step, run, *map(Path, named)])
    if folder is None and arguments.get("use_hf") and hub.is_hub_name(name := arguments.get("model", "")):
        files = [*hub.CONFIG_FILES, *hub.TOKENIZER_FILES]
        folder = _first_with_config([hub.cached(name, files)]) or hub.download(name, files)
    if folder is None:
        raise CheckpointError(
            f"{iteration} does not describe its model, and its base model is not at {' or '.join(named)}; "
            f"copy that model's config.json and tokenizer into {run}."
        )
    known = megatron_settings.defaults()
    stated = {name: value for name, value in arguments.items() if name in known and value is not None}
    extra_fields = arguments.get("megatron_extra_kwargs") or {}
    unknown = {name: value for name, value in arguments.items() if not known_settings.kind_of(name, "ms-swift")}
    # The scaling comes from config.json, so one that these fields set is reported.
    unknown |= {name: value for name, value in extra_fields.items() if name.startswith(_ROPE_SCALING_PREFIXES)}
    return BaseModel(
        folder=folder,
        config_changes={"rope_scaling": arguments["rope_scaling"]} if arguments.get("rope_scaling") else {},
        megatron_fields=stated | extra_fields,
        unknown_arguments=unknown,
        added_tokens=tuple(arguments.get("new_special_tokens") or ()),
    )


def _first_with_config(folders: list[Path | None]) -> Path | None:
    """A saved path may lead into a folder that we may not search, which `os.path` takes for a missing one."""
    return next((folder for folder in folders if folder and os.path.isfile(folder / "config.json")), None)


def _differences(architecture: Architecture, megatron_fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `architecture` that Megatron's config sets otherwise, with those values.

    A trainer's overrides can do that, and so can its own reading of a family.
    """
    arguments, extra_fields = megatron_args.from_architecture(architecture)
    described = megatron_args.to_config(arguments) | extra_fields
    sizes = (architecture.padded_vocab_size, architecture.vocab_size)
    before = megatron_config.to_architecture(described, *sizes)
    # Unless it says otherwise, Megatron derives these of a mixer from other fields, whatever transformers does.
    own = architecture.mixer.defaults if architecture.mixer else {}
    derived = {name: None for name in extra_fields if name in own and own[name] is None}
    after = megatron_config.to_architecture({**described, **derived, **megatron_fields}, *sizes)
    return architectures.changes(before, after)
