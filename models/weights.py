"""Which part of each unsharded tensor a rank holds, and loading those parts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megaroll.models import collectives
from megaroll.models.attention import PagedAttention
from megaroll.models.language_model import LanguageModel
from megaroll.models.linear import ColumnLinear, Embedding, HasMatrix, RowLinear

# (name, rows, columns) to that part of the tensor, under the names of `Architecture.tensor_shapes`.
Read = Callable[[str, slice, slice], Tensor]

_EMBEDDING = "embedding.word_embeddings.weight"
_READ_ELEMENTS = 4 << 20  # at a time, so that loading needs little beside the weights


@dataclass(frozen=True)
class Shard:
    """A parameter or buffer of this rank: the runs `rows` of the unsharded tensor `name`, one after another."""

    module: torch.nn.Module
    attribute: str
    name: str
    rows: tuple[range, ...]  # fewer than the parameter has, where TP pads the vocabulary
    columns: slice

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.module, HasMatrix) and self.attribute == "weight"


def shards(model: LanguageModel) -> Iterator[Shard]:
    shapes = model.architecture.tensor_shapes()
    for path, module in model.named_modules():
        for attribute, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            name = _unsharded_name(model, f"{path}.{attribute}")
            total, local = shapes[name][0], tensor.shape[0]
            rank = collectives.rank_in(getattr(module, "tp_group", model.pg_collection.tp))
            rows, columns = [range(total)], slice(None)
            if isinstance(module, ColumnLinear | Embedding | PagedAttention):
                parts = 2 if getattr(module, "gated", False) else 1
                starts = [(part * total + rank * local) // parts for part in range(parts)]
                rows = [range(start, min(start + local // parts, total)) for start in starts]
            elif isinstance(module, RowLinear) and attribute == "weight":
                columns = slice(rank * tensor.shape[1], (rank + 1) * tensor.shape[1])
            yield Shard(module, attribute, name, tuple(rows), columns)


def load(model: LanguageModel, read: Read, dtype: torch.dtype | None) -> None:
    """Give `model` its weights, in `dtype` or else as stored. Matrices are kept only in the kernels' form."""
    for shard in shards(model):
        if shard.is_matrix:
            _load_matrix(model, shard, read, dtype)
            continue
        value = torch.cat([read(shard.name, slice(run.start, run.stop), shard.columns) for run in shard.rows])
        if isinstance(getattr(shard.module, shard.attribute), torch.nn.Parameter):
            value = torch.nn.Parameter(value.to(model.device, dtype), requires_grad=False)
        setattr(shard.module, shard.attribute, value.to(model.device))
    if model.post_process and model.output_layer.weight is None:
        model.output_layer.matrix = model.embedding.word_embeddings.matrix


def _load_matrix(model: LanguageModel, shard: Shard, read: Read, dtype: torch.dtype | None) -> None:
    module = shard.module
    assert isinstance(module, HasMatrix)
    outputs, inputs = module.weight.shape
    dtype = dtype or read(shard.name, slice(0, 1), slice(0, 1)).dtype
    module.matrix = model.kernels.empty_matrix(outputs, inputs, dtype, module.gated)
    step, written = max(1, _READ_ELEMENTS // inputs), 0
    for run in shard.rows:
        for start in run[::step]:
            rows = read(shard.name, slice(start, min(start + step, run.stop)), shard.columns)
            module.matrix.write(written, rows)
            written += len(rows)


def _unsharded_name(model: LanguageModel, name: str) -> str:
    """Number layers and experts across all ranks."""
    if name == "output_layer.weight" and model.architecture.tied_embeddings:
        return _EMBEDDING
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        return name
    layer, rest = model.decoder.layers[int(match[1])], match[2]
    rest = re.sub(r"(?<=local_experts\.)\d+", lambda found: str(layer.mlp.local_expert_indices[int(found[0])]), rest)
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"
