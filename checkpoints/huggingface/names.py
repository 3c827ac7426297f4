"""Which Hugging Face tensors make up each Megatron tensor, in both directions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.huggingface.families import EXPERT, FAMILIES, Family
from megaroll.checkpoints.lazy import LazyTensor, concatenate, stack
from megaroll.models.architecture import Architecture, Vision
from megaroll.models.shapes import Shapes, tensor_shapes, vision_shapes

_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)$")  # older versions saved these constants
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert
_IN_LAYER = re.compile(r"(model\.layers\.\d+)\.(.+)")
# The tensors in which transformers keeps all experts of a layer in memory, and the module of each expert's part.
_FUSED_EXPERTS = {
    f"{block}.experts.{theirs}": f"{EXPERT}.{ours}"
    for block in ("mlp", "block_sparse_moe")
    for theirs, ours in (("gate_up_proj", "linear_fc1"), ("down_proj", "linear_fc2"))
}


@dataclass(frozen=True)
class Rule:
    """How the tensors named in `sources` become the Megatron tensor `name`."""

    name: str
    shape: tuple[int, ...]
    sources: tuple[str, ...]
    runs: tuple[int, ...]  # the rows that each part gives to a group: queries, key, value; or gate, up
    groups: int
    transposed: bool  # GPT-2 stores a linear layer's inputs first

    @property
    def source_shapes(self) -> Shapes:
        rows = [run * self.groups for run in self.runs] if len(self.sources) > 1 else [self.shape[0]]
        shapes = [(count, *self.shape[1:]) for count in rows]
        if self.transposed:
            shapes = [shape[::-1] for shape in shapes]
        return dict(zip(self.sources, shapes, strict=True))

    def join(self, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
        parts = [tensors[name].transposed() if self.transposed else tensors[name] for name in self.sources]
        if len(self.runs) == 1:
            return parts[0]
        if len(parts) == 1:  # all queries, then all keys, then all values
            sizes = [run * self.groups for run in self.runs]
            parts = [parts[0].rows(sum(sizes[:index]), size) for index, size in enumerate(sizes)]
        grouped = zip(*(part.split(self.groups) for part in parts), strict=True)
        return concatenate([run for group in grouped for run in group])

    def split(self, tensor: LazyTensor) -> dict[str, LazyTensor]:
        groups = tensor.split(self.groups)
        parts = [
            concatenate([group.rows(sum(self.runs[:index]), run) for group in groups])
            for index, run in enumerate(self.runs)
        ]
        if len(self.sources) == 1:
            parts = [concatenate(parts)]
        return dict(zip(self.sources, [part.transposed() if self.transposed else part for part in parts], strict=True))


def name_table(architecture: Architecture, model_type: str) -> list[Rule]:
    """A rule for each tensor of `tensor_shapes`. The first is that of the embeddings."""
    shapes = tensor_shapes(replace(architecture, vision=None))
    rules = rules_for(shapes, _modules(FAMILIES[model_type]), architecture, FAMILIES[model_type].transposed)
    return rules + (vision_rules(architecture.vision, architecture.hidden_size) if architecture.vision else [])


def without_numbers(module: str) -> tuple[str, list[str]]:
    """A module's name with {} for each layer and expert, as the tables have it, and those numbers."""
    return _NUMBER.sub("{}", module), _NUMBER.findall(module)


def vision_rules(vision: Vision, outputs: int) -> list[Rule]:
    return rules_for(vision_shapes(vision, outputs), vision_names.MODULES, vision.tower, False)


def rules_for(
    shapes: Shapes, modules: dict[str, list[str]], architecture: Architecture, transposed: bool
) -> list[Rule]:
    rules = []
    for name, shape in shapes.items():
        module, _, kind = name.rpartition(".")
        key, numbers = without_numbers(module)
        sources = tuple(f"{template.format(*numbers)}.{kind}" for template in modules[key])
        groups, runs = 1, (shape[0] // len(sources),) * len(sources)
        if module.endswith("linear_qkv"):
            groups, head = architecture.num_query_groups, architecture.kv_channels
            runs = (architecture.num_attention_heads // groups * head, head, head)
        rules.append(Rule(name, shape, sources, runs, groups, transposed and ".linear_" in module))
    return rules


def normalize(
    tensors: Mapping[str, LazyTensor], model_type: str, vision: Vision | None = None
) -> dict[str, LazyTensor]:
    """Bring the other spellings that transformers writes, or keeps in memory, to those of the table."""
    family, result = FAMILIES[model_type], {}
    spellings = _other_spellings(family)
    roots = (f"{family.root}.", "lm_head.", vision_names.TOWER, vision_names.PROJECTOR)
    if vision is not None:
        tensors = vision_names.used(vision_names.normalize(tensors), vision)
    for name, tensor in tensors.items():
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


def as_stored(tensors: Mapping[str, LazyTensor], model_type: str) -> dict[str, LazyTensor]:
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
    return result | {name: stack(experts) for name, experts in stacks.items()}


def is_missing_bias(config: Any, name: str) -> bool:
    """Whether `name`, of the table, is a bias that Megatron's model has and transformers' lacks. It is then zero."""
    is_bias = name.startswith("model.") and name.endswith(".bias")
    return is_bias and not FAMILIES[config.model_type].has_bias(config, in_attention=".self_attn." in name)


def _other_spellings(family: Family) -> dict[str, list[str]]:
    """Tensors of a layer that the table lacks, and the table's modules whose weights each holds."""
    spellings = {
        name: family.layer_modules[ours] for name, ours in _FUSED_EXPERTS.items() if ours in family.layer_modules
    }
    if family.has_experts:  # Mixtral's router has this name in memory
        spellings["mlp.gate.weight"] = family.layer_modules["mlp.router"]
    return spellings | {f"{stored}.weight": [module] for module, stored in family.stored_names.items()}


def _modules(family: Family) -> dict[str, list[str]]:
    modules = {ours: [f"{family.root}.{theirs}"] for ours, theirs in family.end_modules.items()}
    for ours, theirs in family.layer_modules.items():
        modules[f"decoder.layers.{{}}.{ours}"] = [f"{family.root}.{family.layers}.{{}}.{name}" for name in theirs]
    return modules | {"output_layer": ["lm_head"]}
