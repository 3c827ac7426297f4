"""Writing a checkpoint as a Hugging Face folder."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.architectures import differences, fields_of
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.huggingface import mtp as hf_mtp
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface import native_vision as hf_native
from megaroll.checkpoints.huggingface import vision as hf_vision
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.safetensors_files import write_safetensors
from megaroll.checkpoints.tokenizers import load_tokenizer
from megaroll.models.architecture import Architecture, NativeVision

logger = logging.getLogger(__name__)

_SHARD_BYTES = 5 * 10**9
_SAMPLE = "The 3 cafés  don't open\nuntil 10:45, 東京 time."


def save_huggingface(
    checkpoint: Checkpoint, folder: Path, tokenizer: Any, end_tokens: list[int], generation_config: Mapping[str, Any]
) -> None:
    """Fill `folder`. Padding rows are left out, since transformers would sample them."""
    architecture = replace(checkpoint.architecture, padded_vocab_size=checkpoint.architecture.vocab_size)
    config, vision = matching_config(architecture), architecture.vision
    tokens = {
        "bos_token_id": getattr(tokenizer, "bos_token_id", None),
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else end_tokens or None,
    }
    config.update(tokens | {"dtype": checkpoint.dtype, "architectures": [FAMILIES[config.model_type].model_class]})
    settings = _as_json(config)
    if epsilon := settings.get("post_norm_epsilon"):
        logger.warning(
            "This model's sandwich norms have an epsilon of %g. Only megaroll reads that from the folder, as "
            "post_norm_epsilon; transformers gives them rms_norm_eps.",
            epsilon,
        )
    if isinstance(vision, NativeVision):
        settings = hf_native.matching_settings(architecture, settings)
    elif vision is not None:
        settings = hf_vision.matching_settings(vision, settings)

    tensors: dict[str, LazyTensor] = {}
    for rule in hf_names.name_table(architecture, config.model_type):
        tensors |= rule.split(checkpoint.tensors[rule.name].rows(0, rule.shape[0]))
    for name in [name for name in tensors if hf_names.is_missing_bias(config, name)]:
        if tensors.pop(name).read().any():
            raise UnsupportedError(f"{config.model_type} models have no place for {name}; keep this one in torch_dist.")
    tensors = hf_names.as_stored(tensors, config.model_type, architecture)
    if isinstance(vision, NativeVision):
        tensors = hf_native.published_tensors(tensors, architecture, settings["model_type"])
        hf_native.write_processor(folder, checkpoint.image_settings or {}, settings["model_type"])
    elif vision is not None:
        tensors = hf_vision.published_tensors(tensors, vision, settings["model_type"])
        hf_vision.write_processor(folder, vision, checkpoint.image_settings or {}, settings["model_type"])
    if architecture.mtp_layers:
        mtp_tensors, mtp_settings = hf_mtp.as_stored(checkpoint, config.model_type)
        tensors |= mtp_tensors
        settings.get("text_config", settings).update(mtp_settings)
    _write_shards(folder, tensors)
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))
    (folder / "generation_config.json").write_text(json.dumps(tokens | dict(generation_config), indent=2))
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
        if load_tokenizer(folder).encode(_SAMPLE) != tokenizer.encode(_SAMPLE):
            logger.warning(
                "AutoTokenizer cuts text its own way for %s models, which is not how this one was trained; "
                "load the tokenizer with PreTrainedTokenizerFast.",
                config.model_type,
            )


def matching_config(architecture: Architecture) -> Any:
    """The config of the first family that reads back as this architecture's language model."""
    vision, architecture = architecture.vision, replace(architecture, vision=None)
    if isinstance(vision, NativeVision):  # each tower goes with one family, though others may compute the same
        candidates = [hf_config.NATIVE_FAMILIES[hf_native.model_type_of(vision, architecture)]]
    else:
        candidates = [model_type for model_type, family in FAMILIES.items() if family.may_fit(architecture)]
    misfits = {}
    for model_type in candidates:
        family = FAMILIES[model_type]
        # A family's defaults may lie outside the vocabulary.
        no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        config = hf_config.parse_config({"model_type": model_type, **no_tokens, **family.settings(architecture)})
        misfits[model_type] = differences(architecture, family.architecture(config))
        if not misfits[model_type]:
            return config
    nearest = min(misfits, key=lambda model_type: len(misfits[model_type]))
    lacks = ", ".join(f"{name}={fields_of(architecture)[name]}" for name in misfits[nearest])
    raise UnsupportedError(
        f"No Hugging Face family has this architecture: the nearest, {nearest}, cannot have {lacks}. "
        "megaroll runs the checkpoint as it is."
    )


def _as_json(config: Any) -> dict[str, Any]:
    """RoPE goes under its older names too: transformers 4 would take its defaults without a word."""
    settings: dict[str, Any] = json.loads(config.to_json_string())
    if rope := settings.get("rope_parameters"):
        if base_keys := FAMILIES[config.model_type].rope_layer_types:
            settings |= {key: rope[kind]["rope_theta"] for kind, key in base_keys.items()}
            rope = rope["full_attention"]
        if "partial_rotary_factor" in rope:
            settings["partial_rotary_factor"] = rope["partial_rotary_factor"]
        settings |= {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}
    return settings


def _write_shards(folder: Path, tensors: Mapping[str, LazyTensor]) -> None:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.num_bytes > _SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.num_bytes
    if len(shards) == 1:
        return write_safetensors(folder / "model.safetensors", tensors)
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(tensor.num_bytes for tensor in tensors.values())}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
