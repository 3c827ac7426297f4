"""How some Hugging Face tensors become one of Megatron's, and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megaroll.checkpoints.lazy import LazyTensor, concatenate
from megaroll.models.architecture import Architecture
from megaroll.models.shapes import Shapes

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert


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


def rule_for(name: str, shape: tuple[int, ...], sources: Sequence[str], model: Architecture, transposed: bool) -> Rule:
    """Sources of equal height follow each other, but queries, keys and values alternate by query group."""
    module = name.rpartition(".")[0]
    groups, runs = 1, (shape[0] // len(sources),) * len(sources)
    if module.endswith("linear_qkv"):
        groups, head = model.num_query_groups, model.kv_channels
        runs = (model.num_attention_heads // groups * head, head, head)
    return Rule(name, shape, tuple(sources), runs, groups, transposed and ".linear_" in module)


def without_numbers(module: str) -> tuple[str, list[str]]:
    """A module's name with {} for each layer and expert, as the tables have it, and those numbers."""
    return _NUMBER.sub("{}", module), _NUMBER.findall(module)
