"""Multi-token prediction (MTP) layers in Hugging Face's files.

DeepSeek and GLM store each as one more decoder layer, and Qwen its only one under `mtp.`. Either way, the decoder layer
in it has the family's own names.
"""

import re
from collections.abc import Mapping
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.checkpoint import Checkpoint, check_tensors
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.huggingface.rules import Rule
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.models.architecture import Architecture

Tensors = dict[str, LazyTensor]

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# Megatron's modules around the decoder layer, as DeepSeek and as Qwen name them.
_MODULES = {
    "enorm": ("enorm", "pre_fc_norm_embedding"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden"),
    "eh_proj": ("eh_proj", "fc"),
    "final_layernorm": ("shared_head.norm", "norm"),
}
_OURS = {theirs: ours for ours, both in _MODULES.items() for theirs in both}
# DeepSeek's files repeat these two of the model's, and vLLM reads them there.
_COPIES = {"embed_tokens.weight": "embedding.word_embeddings.weight", "shared_head.head.weight": "output_layer.weight"}
_QWEN_FAMILIES = ("qwen3_next", "qwen3_5")


def follows_the_model(name: str, num_layers: int) -> bool:
    """Whether a tensor is one of an MTP layer that is stored as a further decoder layer, or else an error."""
    found = _LAYER.fullmatch(name)
    return found is not None and int(found[1]) >= num_layers


def split(stored: Mapping[str, LazyTensor], num_layers: int) -> tuple[Tensors, list[Tensors]]:
    """The main model's tensors, and those of each MTP layer by their names within it."""
    main = {}
    layers: dict[int, Tensors] = {}
    for name, tensor in stored.items():
        found = _LAYER.fullmatch(name)
        if name.startswith("mtp."):
            layers.setdefault(num_layers, {})[name.removeprefix("mtp.").removeprefix("layers.0.")] = tensor
        elif found and int(found[1]) >= num_layers and f"model.layers.{found[1]}.eh_proj.weight" in stored:
            layers.setdefault(int(found[1]), {})[found[2]] = tensor
        else:
            main[name] = tensor
    return main, [layers[number] for number in sorted(layers)]


def megatron_tensors(layers: list[Tensors], model_type: str, architecture: Architecture, where: object) -> Tensors:
    """The layers of `split` under the names of `tensor_shapes`."""
    if not layers:
        return {}
    single = architecture.of_mtp_layer()
    rules = _rules(single, model_type)
    result = {}
    for depth, tensors in enumerate(layers):
        of_decoder = {}
        for name, tensor in tensors.items():
            module, _, kind = name.rpartition(".")
            if module in _OURS:
                result[f"mtp.layers.{depth}.{_OURS[module]}.{kind}"] = tensor
            elif name not in _COPIES:
                of_decoder[_first_layer(model_type) + name] = tensor
        found = hf_names.normalize(of_decoder, model_type, single)
        shapes = {name: shape for rule in rules for name, shape in rule.source_shapes.items()}
        check_tensors(found, shapes, f"MTP layer {depth} of {where}")
        result |= {_in_mtp(rule.name, depth): rule.join(found) for rule in rules}
    return result


def as_stored(checkpoint: Checkpoint, model_type: str) -> tuple[Tensors, dict[str, Any]]:
    """The MTP layers' tensors for the family's files, and what its config says of them."""
    architecture = checkpoint.architecture
    is_qwen = model_type.startswith(_QWEN_FAMILIES)
    if is_qwen and architecture.mtp_layers > 1:
        raise UnsupportedError(f"{model_type} models have a place for only one MTP layer; keep this one in torch_dist.")
    single = architecture.of_mtp_layer()
    result = {}
    for depth in range(architecture.mtp_layers):
        root = "mtp." if is_qwen else f"model.layers.{architecture.num_layers + depth}."
        of_decoder: Tensors = {}
        for rule in _rules(single, model_type):
            of_decoder |= rule.split(checkpoint.tensors[_in_mtp(rule.name, depth)])
        for name, tensor in hf_names.as_stored(of_decoder, model_type, single).items():
            result[root + ("layers.0." if is_qwen else "") + name.partition(".0.")[2]] = tensor
        for ours, theirs in _MODULES.items():
            for kind in ("weight", "bias"):
                if (own := checkpoint.tensors.get(f"mtp.layers.{depth}.{ours}.{kind}")) is not None:
                    result[f"{root}{theirs[is_qwen]}.{kind}"] = own
        if not (is_qwen or architecture.tied_embeddings):
            for name, original in _COPIES.items():
                result[root + name] = checkpoint.tensors[original].rows(0, architecture.vocab_size)
    return result, {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": architecture.mtp_layers}


def _rules(single: Architecture, model_type: str) -> list[Rule]:
    return [rule for rule in hf_names.name_table(single, model_type) if rule.name.startswith("decoder.layers.")]


def _first_layer(model_type: str) -> str:
    return f"{FAMILIES[model_type].root}.{FAMILIES[model_type].layers}.0."


def _in_mtp(name: str, depth: int) -> str:
    return name.replace("decoder.layers.0.", f"mtp.layers.{depth}.transformer_layer.", 1)
