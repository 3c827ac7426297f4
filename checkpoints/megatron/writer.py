"""Writing a `torch_dist` iteration from one process, a block of rows at a time.

The form is that of megatron-core 0.16, which later releases read too.
"""

import argparse
import io
import json
import logging
import math
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megaroll.base.writing import replace_file
from megaroll.checkpoints import architectures, image_processors
from megaroll.checkpoints.lazy import Index, row_blocks
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import runs, vision_settings
from megaroll.checkpoints.megatron.names import fused_norms
from megaroll.checkpoints.megatron.reader import NOTES_VERSION
from megaroll.checkpoints.staging import staged
from megaroll.checkpoints.tokenizers import NullTokenizer
from megaroll.models.architecture import Architecture, Vision
from megaroll.models.layers.block import Block
from megaroll.models.layers.registry import mixer_of
from megaroll.models.shapes import tensor_shapes

logger = logging.getLogger(__name__)

Read = Callable[[str, slice], torch.Tensor]  # some rows of the tensor with this name

_DATA_FILE = "__0_0.distcp"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
_IN_MTP = re.compile(r"mtp\.layers\.\d+\.transformer_layer\.")
_EXPERT = re.compile(r"local_experts\.(\d+)\.")
# Modules that have an `_extra_state`, with either spec or only with Transformer Engine's. Loading asks for each.
_STATEFUL = re.compile(
    r"(.*\.(linear_\w+|\w+_layernorm|encoder|(eh|in|out|\w+_latent)_proj|(e|h|out_|final_)norm))\.weight"
)


def save_iteration(
    architecture: Architecture,
    read: Read,
    run_folder: str | PathLike[str],
    iteration: int | str,
    tokenizer: Any = None,
    end_tokens: Sequence[int] = (),
    image_settings: Mapping[str, Any] | None = None,
    generation_config: Mapping[str, Any] | None = None,
    add_files: Callable[[Path], None] | None = None,
) -> Path:
    """Add an iteration to a run folder, mark it as the latest, and return its folder.

    `read(name, rows)` gives rows of a tensor of `tensor_shapes`. It is asked for the
    tensors in that order, each from its first row to its last. An existing iteration is an error.
    `add_files(folder)` runs after the last of them, before the folder takes its name.
    """
    iteration = runs.parse_iteration(iteration)
    run = Path(run_folder).expanduser()
    folder = run / runs.folder_name(iteration)
    args, fields = megatron_args.from_architecture(architecture)
    if fields:
        logger.warning("Megatron-LM has no argument for %s; set it in the config to train this model there.", fields)
    notes = {"version": 1, "end_tokens": list(end_tokens), "config": fields} | _unsaid(architecture, args, fields)
    with staged(folder) as staging:
        with open(staging / _DATA_FILE, "wb") as file:
            metadata, dtype = _write_tensors(file, architecture, read)
        (staging / ".metadata").write_bytes(pickle.dumps(metadata))
        if isinstance(architecture.vision, Vision):
            args |= vision_settings.to_args(architecture.vision) | {"decoder_seq_length": architecture.max_positions}
        if image_settings is not None:
            image_processors.write_settings(staging, image_settings)
        if generation_config:  # Megatron has no use for it, but a conversion back does
            (staging / "generation_config.json").write_text(json.dumps(dict(generation_config), indent=2))
        args |= _save_tokenizer(tokenizer, staging / "tokenizer") | {
            "params_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "ckpt_format": "torch_dist",
            **{f"{kind}_model_parallel_size": 1 for kind in ("tensor", "pipeline", "expert")},
        }
        common = {
            "args": argparse.Namespace(**args),
            "checkpoint_version": 3.0,
            "iteration": 0 if iteration == "release" else iteration,
            "content_metadata": {"singleton_local_shards": False, "chained_optim_avoid_prefix": True},
            "megaroll": notes,
        }
        (staging / "common.pt").write_bytes(_archive(common))
        (staging / "metadata.json").write_text(json.dumps(_BACKENDS))
        if add_files is not None:
            add_files(staging)
    replace_file(run / runs.TRACKER, [str(iteration).encode()])
    return folder


def _unsaid(architecture: Architecture, args: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Notes of what Megatron has no setting for. A release that would leave them out refuses their version."""
    rows = architecture.padded_vocab_size
    said = megatron_config.to_architecture(megatron_args.to_config(args) | dict(fields), rows, architecture.vocab_size)
    if isinstance(architecture.vision, Vision):
        said = replace(said, vision=architecture.vision)
    names = architectures.differences(architecture, said)
    if not names:
        return {}
    logger.warning(
        "Megatron-LM does not read %s from this checkpoint, and would compute another model; "
        "run it with megaroll, or convert it to Hugging Face's format.",
        ", ".join(names),
    )
    unsaid = {name: architectures.to_plain(architectures.fields_of(architecture)[name]) for name in names}
    if unsaid.keys() <= architecture.multipliers.keys():
        return {"version": 2, "multipliers": unsaid}
    return {"version": NOTES_VERSION, "architecture": unsaid}


def _write_tensors(file: IO[bytes], architecture: Architecture, read: Read) -> tuple[dcp.Metadata, torch.dtype]:
    """Returns the index, and the precision of the embeddings."""
    entries: dict[str, Any] = {}
    storage: dict[dcp.MetadataIndex, _StorageInfo] = {}

    def write(value: object) -> _StorageInfo:
        return _StorageInfo(_DATA_FILE, file.tell(), file.write(_archive(value)))

    no_state = write([None])
    for name, shape in tensor_shapes(architecture).items():
        keys, position, stack = _stored_as(name, architecture)
        first = 0
        for suffix, height in _parts(name, shape, architecture).items():
            size = torch.Size((*stack, height, *shape[1:]))
            for rows in row_blocks(height, height * math.prod(shape[1:]) * 4):
                block = read(name, slice(first + rows.start, first + rows.stop))
                block = block.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                assert block.shape == (rows.stop - rows.start, *shape[1:]), name
                block = block[(None,) * len(stack)]
                offsets, place = torch.Size((*position, rows.start, *[0] * (len(shape) - 1))), write(block)
                for key in (key + suffix for key in keys):
                    blank = dcp.TensorStorageMetadata(dcp.TensorProperties(block.dtype), size, [])
                    chunks = entries.setdefault(key, blank).chunks
                    storage[dcp.MetadataIndex(key, offsets, len(chunks))] = place
                    chunks.append(dcp.ChunkStorageMetadata(offsets, block.shape))
            first += height
        for key in _extra_states(keys, position, stack):
            entries[key], storage[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), no_state
    if architecture.is_hybrid:  # GPTModel leaves this one out
        key = "output_layer._extra_state/shard_0_1"
        entries[key], storage[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), no_state
    metadata = dcp.Metadata(entries, {key: (key,) for key in entries}, storage, dcp.StorageMeta())
    metadata.version = "1.0.0"
    return metadata, next(iter(entries.values())).properties.dtype


def _parts(name: str, shape: Index, architecture: Architecture) -> dict[str, int]:
    """What each run of a tensor's rows adds to its keys, and its height."""
    if layer := _LAYER.match(name):
        mixer = mixer_of(architecture, int(layer[1]))
        parts = mixer.stored_parts(architecture).get(name[layer.end() :].removeprefix("self_attention."))
        if parts:
            return {f".{part}": height for part, height in parts.items()}
    return {"": shape[0]}


def _stored_as(name: str, architecture: Architecture) -> tuple[list[str], Index, Index]:
    """A tensor's keys, its position in the stack of layers and experts under them, and that stack's size."""
    if architecture.vision is not None:
        return _stored_in_llava(name, replace(architecture, vision=None), architecture.vision.tower)
    if (in_mtp := _IN_MTP.match(name)) is not None:  # never stacked with other layers
        keys, at, size = _stored_as(_IN_MTP.sub("decoder.layers.0.", name), architecture.of_mtp_layer())
        return [key.replace("decoder.layers.", in_mtp[0], 1) for key in keys], at[1:], size[1:]
    experts, layer = architecture.experts, _LAYER.match(name)
    position: Index = ()
    stack: Index = ()
    if layer and _layers_are_alike(architecture):
        name, position, stack = _LAYER.sub("decoder.layers.", name), (int(layer[1]),), (architecture.num_layers,)
    if experts and (expert := _EXPERT.search(name)):
        name = _EXPERT.sub("experts.", name)
        position, stack = (*position, int(expert[1])), (*stack, experts.num_experts)
    key = name
    mixer = mixer_of(architecture, int(layer[1])) if layer else Block
    for fused, local in fused_norms([mixer]).items():
        key = key.replace(local, fused)
    key = key.replace("self_attention.", mixer.saved_as)
    if architecture.is_hybrid:
        key = key.replace(".final_layernorm.", ".final_norm.")
    # Where the two specs disagree about a norm, as before experts, both keys point at its bytes.
    twice = layer and experts and int(layer[1]) in experts.layers and "pre_mlp_layernorm" in name
    return [key, name] if twice or (mixer.saved_unfused and key != name) else [key], position, stack


def _layers_are_alike(architecture: Architecture) -> bool:
    if architecture.is_hybrid or architecture.delta_net:  # Megatron never stacks these
        return False
    if architecture.blocks:
        return len(set(architecture.blocks)) == 1
    return architecture.experts is None or len(architecture.experts.layers) == architecture.num_layers


def _stored_in_llava(name: str, language: Architecture, tower: Architecture) -> tuple[list[str], Index, Index]:
    in_tower = name.startswith("vision_model.")
    prefix = "vision_model." if in_tower else "" if name.startswith("vision_projection.") else "language_model."
    keys, position, stack = _stored_as(name.removeprefix(prefix), tower if in_tower else language)
    # LLaVA's local specs keep their own names for the norms, so those point at the same bytes.
    if prefix:
        keys += [keys[0].replace(fused, local) for fused, local in fused_norms().items() if fused in keys[0]]
    return [prefix + key for key in dict.fromkeys(keys)], position, stack


def _extra_states(keys: Sequence[str], position: Index, stack: Index) -> Iterator[str]:
    shard = "_".join(".".join(map(str, index)) for index in (position or (0,), stack or (1,)))
    return (f"{found[1]}._extra_state/shard_{shard}" for key in keys if (found := _STATEFUL.fullmatch(key)))


def _save_tokenizer(tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Returns the arguments that name it."""
    if isinstance(tokenizer, NullTokenizer):
        return {"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": tokenizer.eod}
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": None}
    if tokenizer is not None:
        logger.warning("A %s cannot be saved with the checkpoint; name it when loading.", type(tokenizer).__name__)
    return {}


def _archive(value: object) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()
