"""Which Hugging Face tensors make up each Megatron tensor, in both directions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.huggingface.families import EXPERT, FAMILIES, Family
from megaroll.checkpoints.huggingface.rules import Rule, rule_for, without_numbers
from megaroll.checkpoints.lazy import LazyTensor, stack
from megaroll.models.architecture import Architecture, NativeVision, Vision
from megaroll.models.shapes import Shapes, tensor_shapes, vision_shapes

_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)$")  # older versions saved these constants
_IN_LAYER = re.compile(r"(model\.layers\.\d+)\.(.+)")
# The tensors in which transformers keeps all experts of a layer in memory, and the module of each expert's part.
_FUSED_EXPERTS = {
    f"{block}.experts.{theirs}": f"{EXPERT}.{ours}"
    for block in ("mlp", "block_sparse_moe")
    for theirs, ours in (("gate_up_proj", "linear_fc1"), ("down_proj", "linear_fc2"))
}


def name_table(architecture: Architecture, model_type: str) -> list[Rule]:
    """A rule for each tensor of `tensor_shapes`. The first is that of the embeddings."""
    shapes = tensor_shapes(replace(architecture, vision=None, mtp_layers=0))
    rules = [FAMILIES[model_type].rule(architecture, name, shape) for name, shape in shapes.items()]
    return rules + (vision_rules(architecture.vision, architecture.hidden_size) if architecture.vision else [])


def vision_rules(vision: Vision | NativeVision, outputs: int) -> list[Rule]:
    return rules_for(vision_shapes(vision, outputs), vision_names.modules_of(vision), vision.tower, False)


def rules_for(
    shapes: Shapes, modules: dict[str, list[str]], architecture: Architecture, transposed: bool
) -> list[Rule]:
    rules = []
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        key, numbers = without_numbers(module)
        sources = [f"{template.format(*numbers)}.{kind}" for template in modules[key]]
        rules.append(rule_for(name, shape, sources, architecture, transposed))
    return rules


def normalize(tensors: Mapping[str, LazyTensor], model_type: str, architecture: Architecture) -> dict[str, LazyTensor]:
    """Bring the other spellings that transformers writes, or keeps in memory, to those of the table."""
    family, result = FAMILIES[model_type], {}
    spellings = _other_spellings(family)
    roots = (f"{family.root}.", "lm_head.", vision_names.TOWER, vision_names.PROJECTOR)
    if (vision := architecture.vision) is not None:
        tensors = vision_names.used(vision_names.normalize(tensors), vision)
    if isinstance(vision, NativeVision) and architecture.experts is not None:
        tensors = _with_outputs_first(tensors, architecture.hidden_size, architecture.experts.ffn_hidden_size)
    for name, tensor in family.from_stored(architecture, dict(tensors)).items():
        if _BUFFERS.search(name):
            continue
        if not name.startswith(roots):  # the model was saved without its head
            name = f"{family.root}.{name}"
        layer, inner = found.groups() if (found := _IN_LAYER.fullmatch(name)) else ("", "")
        templates = spellings.get(inner, [])
        is_stacked = any("{}" in template for template in templates)
        if is_stacked and len(tensor.shape) == 3:
            for number, expert in enumerate(tensor.unbind()):
                for template, part in zip(templates, expert.split(len(templates)), strict=True):
                    result[f"{layer}.{template.format(number)}.weight"] = part
        elif templates and not is_stacked:
            result[f"{layer}.{templates[0]}.weight"] = tensor
        else:
            result[name] = tensor
    return result


def as_stored(tensors: Mapping[str, LazyTensor], model_type: str, architecture: Architecture) -> dict[str, LazyTensor]:
    """The tensors of the table, in its order, as the family's files hold them."""
    stored_names = FAMILIES[model_type].stored_names
    result: dict[str, LazyTensor] = {}
    stacks: dict[str, list[LazyTensor]] = {}
    for name, tensor in tensors.items():
        layer, inner = found.groups() if (found := _IN_LAYER.fullmatch(name)) else ("", "")
        module, numbers = without_numbers(inner)
        stored = stored_names.get(module.removesuffix(".weight"))
        if stored is None:
            result[name] = tensor
        elif numbers:
            stacks.setdefault(f"{layer}.{stored}.weight", []).append(tensor)
        else:
            result[f"{layer}.{stored}.weight"] = tensor
    result |= {name: stack(experts) for name, experts in stacks.items()}
    return FAMILIES[model_type].to_stored(architecture, result)


def spelled_like(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> str | None:
    """For tensors that come without a config: the model_type whose names for `architecture` are nearest to theirs."""
    theirs = {without_numbers(name)[0] for name in tensors}

    def promise(model_type: str) -> tuple[bool, int]:
        family = FAMILIES[model_type]
        modules = [module for group in family.layer_modules.values() for module in group]
        return family.may_fit(architecture), sum(any(f".{each}." in name for name in theirs) for each in modules)

    misfits = {}
    for model_type in sorted(FAMILIES, key=promise, reverse=True):  # a large model's table takes long to build
        try:
            wanted = {name for rule in name_table(architecture, model_type) for name in rule.sources}
            found = normalize(tensors, model_type, architecture).keys()
        except (KeyError, CheckpointError):
            continue
        # A tied head may come along, and a bias that the family lacks is zero.
        odd = [name for name in found - wanted if name != "lm_head.weight"]
        misfits[model_type] = len(odd) + sum(not name.endswith(".bias") for name in wanted - found)
        if not misfits[model_type]:
            break
    return min(misfits, key=misfits.__getitem__, default=None)


def is_missing_bias(config: Any, name: str) -> bool:
    """Whether `name`, of the table, is a bias that Megatron's model has and transformers' lacks. It is then zero."""
    is_bias = name.startswith("model.") and name.endswith(".bias")
    return is_bias and not FAMILIES[config.model_type].has_bias(config, in_attention=".self_attn." in name)


def _with_outputs_first(tensors: Mapping[str, LazyTensor], hidden_size: int, width: int) -> dict[str, LazyTensor]:
    """Qwen3-VL's published experts have their inputs first. One of the two matrices may be square, but never both."""
    shapes = {".experts.gate_up_proj": (hidden_size, 2 * width), ".experts.down_proj": (width, hidden_size)}
    stacked = {name: shape for name in tensors for ending, shape in shapes.items() if name.endswith(ending)}
    if any(tensors[name].shape[1:] != shape for name, shape in stacked.items()):
        return dict(tensors)
    return {**tensors, **{name: stack([each.transposed() for each in tensors[name].unbind()]) for name in stacked}}


def _other_spellings(family: Family) -> dict[str, list[str]]:
    """Tensors of a layer that the table lacks, and the table's modules whose weights each holds."""
    spellings = {
        name: family.layer_modules[ours] for name, ours in _FUSED_EXPERTS.items() if ours in family.layer_modules
    }
    if family.has_experts:  # Mixtral's router has this name in memory
        spellings["mlp.gate.weight"] = family.layer_modules["mlp.router"]
    return spellings | {f"{stored}.weight": [module] for module, stored in family.stored_names.items()}
