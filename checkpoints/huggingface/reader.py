"""Opening a Hugging Face folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from megaroll.base import checks
from megaroll.base.errors import CheckpointError
from megaroll.checkpoints import codec, image_processors
from megaroll.checkpoints.checkpoint import Checkpoint, check_architecture, check_tensors
from megaroll.checkpoints.files import INCOMPLETE, parsing, read_json
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.huggingface import keys as hf_keys
from megaroll.checkpoints.huggingface import mtp as hf_mtp
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface import native_vision as hf_native
from megaroll.checkpoints.huggingface import quantized
from megaroll.checkpoints.huggingface import speech as hf_speech
from megaroll.checkpoints.huggingface import vision as hf_vision
from megaroll.checkpoints.lazy import LazyTensor, looks_equal, zeros
from megaroll.checkpoints.pickles import load_archive
from megaroll.checkpoints.safetensors_files import open_safetensors
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.models.architecture import Architecture, NativeVision, Vision

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # best first; each may be sharded under an index
_TEXT_ONLY = (
    "This model's vision tower is not supported, so megaroll runs, trains and converts only its language model."
)


class Description(NamedTuple):
    """What a config.json says."""

    config: Any  # transformers' config object; of a vision-language model, the language model's
    architecture: Architecture
    unknown_settings: dict[str, str]


def open_huggingface(folder: Path, overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    config, architecture, unknown = read_config(folder, overrides)
    if architecture.speech is not None:
        return _open_speech(folder, architecture, unknown)
    vision = architecture.vision
    plain = quantized.expanded(open_weights(folder), read_json(folder / "config.json"), config.dtype)
    stored, mtp_layers = hf_mtp.split(plain, architecture.num_layers)
    stored = hf_names.normalize(stored, config.model_type, architecture)
    if architecture.tied_embeddings and "lm_head.weight" in stored:
        architecture = replace(architecture, tied_embeddings=_head_is_copy(stored, config.model_type, architecture))
        if architecture.tied_embeddings:
            del stored["lm_head.weight"]
    rules = hf_names.name_table(architecture, config.model_type)
    shapes = {name: shape for rule in rules for name, shape in rule.source_shapes.items()}
    dtype = next((tensor.dtype for tensor in stored.values()), torch.float32)
    stored = {name: zeros(shapes[name], dtype) for name in shapes if hf_names.is_missing_bias(config, name)} | stored
    check_tensors(stored, shapes, folder)
    return Checkpoint(
        path=folder,
        format="huggingface",
        architecture=architecture,
        tensors={rule.name: rule.join(stored) for rule in rules},
        find_mtp=lambda: hf_mtp.megatron_tensors(mtp_layers, config.model_type, architecture, folder),
        tokenizer_source=TokenizerSource(
            places=(folder,), chat_template=image_processors.read_chat_template(folder) if vision else None
        ),
        image_settings=hf_vision.image_settings(folder, vision) if vision else None,
        end_tokens=end_tokens(folder, config, architecture.vocab_size, overrides or {}),
        unknown_settings=unknown,
        warnings=(_TEXT_ONLY,) if _is_text_part(read_json(folder / "config.json")) else (),
    )


def _is_text_part(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("model_type")) in hf_config.TEXT_PARTS


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> Description:
    settings = read_json(folder / "config.json")
    with parsing(folder / "config.json"):
        if _is_text_part(settings):
            settings = hf_config.text_part(settings)
        settings, overrides = hf_keys.without_silenced(settings, overrides or {})
        if settings.get("model_type") == hf_config.SPEECH_FAMILY:  # transformers has no class for it
            merged = hf_speech.overridden(settings, overrides)
            hf_config.refuse_quantized(merged)
            unknown = hf_keys.check(settings, overrides)
            config = SimpleNamespace(dtype=getattr(torch, str(merged.get("dtype")), None))
            architecture = hf_speech.to_architecture(merged)
        else:
            settings = quantized.without_quantization(settings)
            vision: Vision | NativeVision | None
            if settings.get("model_type") in hf_config.NATIVE_FAMILIES:
                config, vision = hf_native.parse(settings, overrides)
            elif settings.get("model_type") in hf_config.VISION_FAMILIES:
                config, vision = hf_vision.parse(settings, overrides)
            else:
                config, vision = hf_config.parse_config(settings, overrides), None
            unknown = hf_keys.check(settings, overrides)
            architecture = replace(hf_config.to_architecture(config), vision=vision)
    check_architecture(architecture)
    return Description(config, architecture, unknown)


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    """Every tensor of a folder's weight files, under its stored name."""
    for name in WEIGHT_FILES:
        if files := [name] if (folder / name).exists() else shard_names(folder, name):
            return {key: tensor for file in files for key, tensor in _open_file(folder / file).items()}
    raise CheckpointError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}, nor an index of shards. {INCOMPLETE}")


def has_weights(folder: Path) -> bool:
    """Whether the folder has a weight file, or every shard of one."""
    return any(all((folder / file).exists() for file in shard_names(folder, name) or [name]) for name in WEIGHT_FILES)


def shard_names(folder: Path, weight_file: str) -> list[str]:
    index = folder / f"{weight_file}.index.json"
    if not index.exists():
        return []
    with parsing(index):
        names = sorted(set(read_json(index)["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it names a file outside its folder")
        return names


def _open_speech(folder: Path, architecture: Architecture, unknown: dict[str, str]) -> Checkpoint:
    return Checkpoint(
        path=folder,
        codec_tensors=codec.open_codec(folder),
        format="huggingface",
        architecture=architecture,
        tensors=hf_speech.megatron_tensors(open_weights(folder), architecture, folder),
        tokenizer_source=TokenizerSource(places=(folder,), reads_config=False),
        unknown_settings=unknown,
    )


def _open_file(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return open_safetensors(path)
    with parsing(path):
        return {name: value for name, value in load_archive(path).items() if isinstance(value, LazyTensor)}


def _head_is_copy(stored: dict[str, LazyTensor], model_type: str, architecture: Architecture) -> bool:
    """Like transformers, keep a head that was trained apart although the config says tied."""
    head = stored["lm_head.weight"]
    table = stored.setdefault(hf_names.name_table(architecture, model_type)[0].sources[0], head)
    return looks_equal(head, table, architecture.vocab_size)


def end_tokens(folder: Path, config: Any, vocab_size: int, overrides: Mapping[str, Any]) -> tuple[int, ...]:
    path, tokens = folder / "generation_config.json", config.eos_token_id
    if path.exists() and "eos_token_id" not in overrides:
        tokens = read_json(path).get("eos_token_id", tokens)
    tokens = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    return tuple(token for token in tokens if 0 <= checks.integer(f"eos_token_id of {folder}", token) < vocab_size)
