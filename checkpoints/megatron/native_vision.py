"""Megatron-Bridge's Qwen-VL models, saved or in training.

Its Qwen3-VL tower is of Megatron's layers, under our names. Its Qwen2.5-VL tower is transformers' own, as `visual`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints import image_processors, native_processors
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface import native_vision as hf_native
from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import vision as megatron_vision
from megaroll.checkpoints.megatron.yaml_configs import short_name
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.models.architecture import NativeVision
from megaroll.models.parallel import collectives, mappings
from megaroll.models.shapes import tp_axis

Tensors = dict[str, LazyTensor]

_PROVIDERS = {
    "Qwen25VLModelProvider": "qwen2_5_vl",
    "Qwen3VLModelProvider": "qwen3_vl",
    "Qwen3VLMoEModelProvider": "qwen3_vl_moe",
    "Qwen35VLModelProvider": "qwen3_5",
    "Qwen35VLMoEModelProvider": "qwen3_5_moe",
}
# The providers' own fields. We read the first line; their models read the rest only for speed, or not at all.
_FIELDS = re.compile(
    r"vision_config|hf_text_config|mrope_section|(image|video|vision_start|vision_end)_token_id"
    r"|(audio|bos|eos|vision)_token_id|language_max_sequence_length|head_dim|pretrained_model_name|return_dict"
    r"|(temporal_)?patch_size|in_channels|spatial_merge_size|num_position_embeddings|out_hidden_size"
    r"|deepstack_visual_indexes|mlp_only_layers|decoder_sparse_step|apply_rotary_pos_emb_in_fp32|use_hf_vision_model"
    r"|freeze_(language|vision)_\w+|vision_dp_when_cp|dist_train|add_(en|de)coder|(max_)?vision_cuda_graph_\w+"
)
_VISUAL = re.compile(r"^(visual\.)+")  # ms-swift has it twice


def model_type_of(config: Any) -> str | None:
    """Of a provider, or of its saved settings. None for any other config."""
    if isinstance(config, Mapping):
        return _PROVIDERS.get(short_name(config.get("_target_")) or "")
    return next((_PROVIDERS[kind.__name__] for kind in type(config).__mro__ if kind.__name__ in _PROVIDERS), None)


def of_settings(model_type: str, settings: Mapping[str, Any]) -> NativeVision:
    """From a provider's fields."""
    if lacking := [
        name for name in ("vision_config", "mrope_section", *hf_native.TOKENS) if settings.get(name) is None
    ]:
        raise CheckpointError(f"The model's settings lack {lacking[0]}; give it in config_overrides.")
    given = _plain(settings["vision_config"])
    given = {
        name: value for name, value in given.items() if name not in ("_target_", "model_type", "dtype", "torch_dtype")
    }
    config = hf_config.new_config(f"{model_type}_vision", given)
    return as_trained(hf_native.of_config(model_type, config, settings, settings["mrope_section"], "gelu"))


def as_trained(vision: NativeVision) -> NativeVision:
    """Bridge's Qwen3-VL tower has its own constants. Its mergers approximate GELU, which transformers' do not."""
    if vision.kind == "qwen2_5_vl":
        return vision
    tower = replace(vision.tower, activation="gelu_tanh")
    return replace(vision, tower=tower, merger_activation="gelu_tanh", rope_base=NativeVision.rope_base)


def language_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A provider's fields as those of a plain GPTModel, to which it is equal on text."""
    kept = {name: value for name, value in settings.items() if not _FIELDS.fullmatch(str(name))} | {"_target_": None}
    if limit := _plain(settings.get("hf_text_config") or {}).get("max_position_embeddings"):
        kept["max_position_embeddings"] = limit
    if kept.get("position_embedding_type", "mrope") != "mrope":
        raise UnsupportedError(
            f"position_embedding_type={kept['position_embedding_type']!r:.40} is not supported in Qwen-VL; use mrope."
        )
    for name in ("rope_scaling", "seq_len_interpolation_factor", "rotary_interleaved"):
        if kept.get(name):
            raise UnsupportedError(f"{name} is not supported with mRoPE.")
    return kept | {"position_embedding_type": "rope"}


def has_their_tower(tensors: Mapping[str, object]) -> bool:
    return any(map(_VISUAL.match, tensors))


def with_our_names(tensors: Tensors, vision: NativeVision, outputs: int) -> Tensors:
    """`tensors` are normalized already, but may hold transformers' tower."""
    theirs = {_VISUAL.sub(vision_names.TOWER, name): tensors[name] for name in tensors if _VISUAL.match(name)}
    ours = {name: tensor for name, tensor in tensors.items() if not _VISUAL.match(name)}
    rules = hf_names.vision_rules(vision, outputs)
    for rule in rules:
        for name, shape in rule.source_shapes.items():
            if name in theirs and theirs[name].shape != shape:
                raise CheckpointError(
                    f"{name} is {list(theirs[name].shape)}, not {list(shape)}; correct vision_config."
                )
    return ours | megatron_vision.joined(theirs, rules)


def image_settings(folder: Path, tokenizer: TokenizerSource, vision: NativeVision) -> tuple[dict[str, Any], list[str]]:
    """Bridge saves none, but the folder of the tokenizer may have them. Also returns warnings."""
    for place in (folder, *tokenizer.places):
        if isinstance(place, Path) and place.is_dir() and (found := image_processors.read_native_settings(place)):
            return found, []
    warning = f"{folder} has no {image_processors.FILE}, so images are processed as for the published models."
    return native_processors.default_settings(vision), [warning]


@torch.inference_mode(False)
def of_their_tower(visual: torch.nn.Module, vision: NativeVision, outputs: int, group: Any) -> dict[str, Tensor]:
    """This rank's tensors of our tower, as differentiable functions of the Parameters that every rank has whole."""
    theirs = {vision_names.TOWER + name: parameter for name, parameter in visual.named_parameters()}
    size, rank = collectives.size_of(group), collectives.rank_in(group)
    found: dict[str, Tensor] = {}
    for rule in hf_names.vision_rules(vision, outputs):
        if not all(name in theirs and theirs[name].shape == shape for name, shape in rule.source_shapes.items()):
            continue  # `LiveModel.bind` reports it
        parts: list[Tensor] = [theirs.pop(name) for name in rule.sources]
        if rule.groups > 1:  # all queries, then all keys, then all values
            parts = [parts[0].unflatten(0, (len(rule.runs), rule.groups, -1)).transpose(0, 1).flatten(0, 2)]
        if size > 1 and (axis := tp_axis(rule.name)) is not None:
            parts = [mappings.copy_to_region(part, group).chunk(size, axis)[rank] for part in parts]
        found[rule.name] = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
    return found | theirs


def _plain(config: Any) -> dict[str, Any]:
    """A config of transformers, or either form in which Bridge saves one."""
    return dict(config.get("config_dict", config) if isinstance(config, Mapping) else config.to_dict())
