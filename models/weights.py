"""Which part of each unsharded tensor a rank holds, and loading those parts."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaroll.base import machine
from megaroll.base.errors import UnsupportedError
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.experts import ExactRouter
from megaroll.models.layers.linear import HasMatrix
from megaroll.models.parallel import collectives
from megaroll.models.shapes import tensor_shapes, tp_axis
from megaroll.models.training import live_matrices

# (name, rows, columns) to that part of the tensor, under the names of `tensor_shapes`.
Read = Callable[[str, slice, slice], Tensor]

_EMBEDDING = "embedding.word_embeddings.weight"
_READ_ELEMENTS = 1 << 20  # at a time, so that loading needs little beside the weights


class Part(NamedTuple):
    """The runs `rows` of an unsharded tensor, one after another. A vector has one column."""

    rows: tuple[range, ...]
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Part":
        return cls((range(shape[0]),), range(math.prod(shape[1:])))


@dataclass(frozen=True)
class Shard:
    """A parameter or buffer of this rank, at `path`: a part of the unsharded tensor `name`."""

    module: Any
    path: str
    name: str
    part: Part  # has fewer rows than the parameter, where TP pads the vocabulary

    @functools.cached_property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.module, HasMatrix) and self.attribute == "weight"

    @property
    def is_mtp(self) -> bool:
        """An update may leave these out. They then keep their values, which can only cost speed."""
        return self.name.startswith("mtp.")

    @property
    def keeps_precision(self) -> bool:
        """Whether it is never rounded to the model's precision. Buffers and a recurrence's few numbers are not."""
        return not isinstance(self.tensor, torch.nn.Parameter) or getattr(self.module, "keeps_precision", False)

    @property
    def dtype(self) -> torch.dtype:
        return self.module.matrix_dtype if self.tensor.is_meta else self.tensor.dtype

    def value(self) -> Tensor:
        return self.module.matrix.unpack() if self.tensor.is_meta else self.tensor.detach()

    def read(self, read: Read, rows: range) -> Tensor:
        return read(self.name, slice(rows.start, rows.stop), slice(self.part.columns.start, self.part.columns.stop))


def shards(model: LanguageModel) -> Iterator[Shard]:
    shapes = tensor_shapes(model.architecture)
    for prefix, module in model.named_modules():
        if prefix.startswith("lora."):  # an adapter in training lists its own
            continue
        for attribute, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if attribute in module._non_persistent_buffers_set:
                continue
            path = f"{prefix}.{attribute}"
            name = _unsharded_name(model, path)
            axis = tp_axis(name)
            if name not in shapes or (axis is None and tensor.shape != shapes[name]):
                raise UnsupportedError(
                    f"The model has a tensor {path} of shape {list(tensor.shape)}, which its architecture does not "
                    "describe; remove it."
                )
            rank = collectives.rank_in(getattr(module, "tp_group", model.pg_collection.tp))
            yield Shard(module, path, name, _own_part(shapes[name], tensor.shape, axis, rank, module))


def _own_part(whole: tuple[int, ...], local: tuple[int, ...], axis: int | None, rank: int, module: Any) -> Part:
    part = Part.whole(whole)
    if axis is None:
        return part
    if axis == 1:
        return part._replace(columns=range(rank * local[1], (rank + 1) * local[1]))
    if sizes := getattr(module, "tp_parts", None):
        firsts = itertools.accumulate((size * whole[0] // local[0] for size in sizes), initial=0)
        pairs = zip(firsts, sizes, strict=False)
        return part._replace(rows=tuple(range(first + rank * size, first + (rank + 1) * size) for first, size in pairs))
    # A gated layer has its share of the gate rows, and then of the up rows.
    num_runs = 2 if getattr(module, "gated", False) else 1
    starts = [(run * whole[0] + rank * local[0]) // num_runs for run in range(num_runs)]
    return part._replace(rows=tuple(range(start, min(start + local[0] // num_runs, whole[0])) for start in starts))


@torch.inference_mode(False)  # so that an update can overwrite them
def load(model: LanguageModel, read: Read, dtype: torch.dtype | None) -> None:
    """Give `model` its weights, in `dtype` or else as stored. Matrices are kept only in the kernels' form."""
    model.chosen_dtype = dtype
    if model.mtp is not None:
        model.mtp.add_embeddings(model)
    for shard in shards(model):
        if not shard.is_matrix:
            store(model, shard, torch.cat([shard.read(read, run) for run in shard.part.rows]))
            continue
        _make_matrix(model, shard, precision_for(model, shard, read(shard.name, slice(0, 1), slice(0, 1)).dtype))
        step = max(1, _READ_ELEMENTS // len(shard.part.columns))
        written = 0
        for run in shard.part.rows:
            for start in run[::step]:
                rows = shard.read(read, range(start, min(start + step, run.stop)))
                shard.module.matrix.write(written, rows)
                written += len(rows)
        machine.trim_heap()
    tie(model)


def load_for_training(model: LanguageModel, read: Read, dtype: torch.dtype) -> None:
    """Give `model` ordinary Parameters, with the marks by which Megatron's optimizers count each of them once."""
    shapes = tensor_shapes(model.architecture)
    for shard in shards(model):
        blank = shard.tensor
        is_parameter = isinstance(blank, torch.nn.Parameter)
        value: Any = torch.zeros(
            blank.shape, dtype=torch.float32 if shard.keeps_precision else dtype, device=model.device
        )
        value[: shard.part.shape[0]] = torch.cat([shard.read(read, run) for run in shard.part.rows])
        if is_parameter:
            value = torch.nn.Parameter(value, not shard.is_mtp)  # no loss of ours reaches the MTP layers
            vars(value).update(vars(blank), tensor_model_parallel=blank.shape != shapes[shard.name])
            if shard.name == _EMBEDDING and model.architecture.tied_embeddings and model.ranks.num_stages > 1:
                value.shared_embedding = True
                value.shared = model.post_process
        setattr(shard.module, shard.attribute, value)
    for module in model.modules():
        if isinstance(module, ExactRouter) and module.expert_bias is not None:
            module.local_tokens_per_expert = torch.zeros_like(module.expert_bias)


def precision_for(model: LanguageModel, shard: Shard, given: torch.dtype) -> torch.dtype:
    """The precision in which `model` keeps a weight that comes in `given`."""
    if shard.keeps_precision:
        return given
    fits = model.kernels.activation_dtype(given) == model.activation_dtype
    return model.chosen_dtype or (given if fits else model.config.params_dtype)


def store(model: LanguageModel, shard: Shard, value: Tensor, first_row: int = 0) -> None:
    """Overwrite one weight, or some rows of a matrix, in place where its precision allows. Then call `tie`."""
    dtype = precision_for(model, shard, value.dtype)
    old = shard.tensor
    if shard.is_matrix:
        if shard.module.matrix is None or shard.dtype != dtype:
            _make_matrix(model, shard, dtype)
        shard.module.matrix.write(first_row, value)
    elif old.is_meta or old.dtype != dtype:
        value = value.to(model.device, dtype, copy=True)
        is_parameter = isinstance(old, torch.nn.Parameter)
        setattr(shard.module, shard.attribute, torch.nn.Parameter(value, False) if is_parameter else value)
    else:
        old.copy_(value)


def tie(model: LanguageModel) -> None:
    if model.post_process and model.output_layer.weight is None:
        model.output_layer.matrix = model.embedding.word_embeddings.matrix


def drop_matrices(model: LanguageModel) -> None:
    """All but those of the MTP layers, which the next update need not bring."""
    for name, module in model.named_modules():
        if isinstance(module, HasMatrix) and not name.startswith("mtp.layers."):
            module.matrix = None
            if module.weight is not None:
                live_matrices.forget(module.weight)


def _make_matrix(model: LanguageModel, shard: Shard, dtype: torch.dtype) -> None:
    outputs, inputs = shard.tensor.shape
    module = shard.module
    module.matrix = model.kernels.empty_matrix(outputs, inputs, dtype, module.gated, module.operands)
    module.matrix_dtype = dtype


def _unsharded_name(model: LanguageModel, name: str) -> str:
    """Number layers and experts across all ranks."""
    if name == "mtp.word_embeddings.weight" or (name == "output_layer.weight" and model.architecture.tied_embeddings):
        return _EMBEDDING
    if match := re.fullmatch(r"(mtp\.layers\.\d+)\.transformer_layer\.(.*)", name):
        inner = _unsharded_name(model.get_submodule(match[1]).body, f"decoder.layers.0.{match[2]}")
        return inner.replace("decoder.layers.0", f"{match[1]}.transformer_layer", 1)
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        return name
    layer = model.decoder.layers[int(match[1])]
    rest = match[2]
    rest = re.sub(r"(?<=local_experts\.)\d+", lambda found: str(layer.mlp.local_expert_indices[int(found[0])]), rest)
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"
