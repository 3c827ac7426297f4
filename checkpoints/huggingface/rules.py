"""How some Hugging Face tensors become one of Megatron's, and back."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megaroll.checkpoints.huggingface.row_orders import fused_rows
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


@dataclass(frozen=True)
class ScatteredRule(Rule):
    """For sources whose rows lie anywhere in Megatron's tensor."""

    places: tuple[tuple[range, ...], ...]  # of each source's rows, in its order

    @property
    def source_shapes(self) -> Shapes:
        pairs = zip(self.sources, self.places, strict=True)
        return {name: (sum(map(len, runs)), *self.shape[1:]) for name, runs in pairs}

    def join(self, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
        pieces: dict[int, LazyTensor] = {}
        for name, runs in zip(self.sources, self.places, strict=True):
            firsts = itertools.accumulate(map(len, runs), initial=0)
            pieces |= {run.start: tensors[name].rows(first, len(run)) for run, first in zip(runs, firsts, strict=False)}
        return concatenate([pieces[start] for start in sorted(pieces)])

    def split(self, tensor: LazyTensor) -> dict[str, LazyTensor]:
        pairs = zip(self.sources, self.places, strict=True)
        return {name: concatenate([tensor.rows(run.start, len(run)) for run in runs]) for name, runs in pairs}


def rule_for(name: str, shape: tuple[int, ...], sources: Sequence[str], model: Architecture, transposed: bool) -> Rule:
    """Sources of equal height follow each other, but queries, keys and values alternate by query group."""
    module = name.rpartition(".")[0]
    places = tuple(tuple(fused_rows(model, source.split(".")[-2]) or ()) for source in sources)
    if all(places):
        return ScatteredRule(name, shape, tuple(sources), (), 1, False, places)
    groups, runs = 1, (shape[0] // len(sources),) * len(sources)
    if module.endswith("linear_qkv"):
        groups, head = model.num_query_groups, model.kv_channels
        runs = (model.num_attention_heads // groups * head, head, head)
    return Rule(name, shape, tuple(sources), runs, groups, transposed and ".linear_" in module)


def without_numbers(module: str) -> tuple[str, list[str]]:
    """A module's name with {} for each layer and expert, as the tables have it, and those numbers."""
    return _NUMBER.sub("{}", module), _NUMBER.findall(module)
