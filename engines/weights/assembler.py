"""Cuts a rank's shards out of whole tensors as they arrive, so that it never holds the whole model.

What a name means is certain only once all names are known. So a matrix is used early under the first spelling that has
all names so far, and `finish` checks a few rows of each against what `megatron_tensors` makes of the whole set.
Vectors are small, and simply wait for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES
from megaroll.checkpoints.huggingface import mtp as hf_mtp
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.lazy import Index, LazyTensor, View, in_memory, looks_equal
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.engines.weights import sources
from megaroll.models.architecture import Architecture
from megaroll.models.language_model import LanguageModel
from megaroll.models.shapes import Shapes, tensor_shapes
from megaroll.models.weights import Shard

Piece = tuple[Shard, int, Tensor]  # rows of a shard's part, and the index of the first
Tensors = Mapping[str, LazyTensor]

_PIECE_BYTES = 8 << 20
_MAX_FAILED_SEARCHES = 3  # for a spelling. Each builds every family's table, which is slow for a large model
_MISREAD = f"These names fit several model families; pass all the tensors in one dict to update_weights. {sources.KEPT}"


class _Arrived(LazyTensor):
    """A tensor of the update. Once released, it has only the boxes that were read while it was `sampling`."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = tensor.detach()
        self.sampling = False
        self.unused: set[str] = set()  # the sources in it that wait for the rest of their target
        self._samples: dict[tuple[Index, Index, Index], Tensor] = {}

    def fill(self, out: Tensor, start: Index) -> None:
        self._fill_as(self.shape, out, start)

    def reshaped(self, shape: Sequence[int]) -> LazyTensor:
        return View(shape, self.dtype, functools.partial(self._fill_as, tuple(shape)))

    def _fill_as(self, shape: Index, out: Tensor, start: Index) -> None:
        box = shape, start, tuple(out.shape)
        if self.tensor is not None:
            in_memory(self.tensor.reshape(shape)).fill(out, start)
            if self.sampling:
                self._samples[box] = out.clone()
        elif box in self._samples:
            out.copy_(self._samples[box])
        else:
            raise CheckpointError(_MISREAD)


class _Target(NamedTuple):
    """One of Megatron's tensors, and how to make it of its sources."""

    name: str
    source_shapes: Shapes
    join: Callable[[Tensors], LazyTensor]


class _Spelling(NamedTuple):
    normalize: Callable[[Tensors], Tensors]
    targets: dict[str, list[_Target]]  # by source
    tables: tuple[str, str]  # the sources of the embeddings and of the output layer


class Assembler:
    def __init__(self, model: LanguageModel, shards: Mapping[str, Shard]) -> None:
        self._architecture = model.architecture
        self._device = model.device
        self._shards = shards
        self._arrived: dict[str, _Arrived] = {}
        self._borrowed: list[_Arrived] = []  # these are still the caller's memory
        self._spelling = next(_spellings(model.architecture))
        self._searches_left = _MAX_FAILED_SEARCHES
        self._known: list[str] = []  # the matrices that any later spelling must have too
        self._waiting: dict[str, tuple[LazyTensor, _Arrived]] = {}  # by source
        self._samples: dict[str, Tensor] = {}  # by each shard that is done

    def add(self, pair: object) -> Iterator[Piece]:
        """Iterate to the end, and call `copy_waiting` before the tensor's memory is used for anything else."""
        if (checked := sources.checked_pair(pair, self._arrived)) is None:
            return
        name, tensor = checked
        arrived = self._arrived[name] = _Arrived(tensor)
        self._borrowed.append(arrived)
        if megatron_names.is_mtp(name) or hf_mtp.follows_the_model(name, self._architecture.num_layers):
            if not self._architecture.mtp_layers:  # or else it waits for `finish`
                arrived.tensor = None
            return
        if tensor.ndim < 2 or tensor.dtype not in WEIGHT_DTYPES or (found := self._sources_in(name)) is None:
            return
        if not found:  # it has no bearing on the outputs
            arrived.tensor = None
            return
        self._known.append(name)
        arrived.unused = set(found)
        for source, part in found.items():
            if source in self._waiting:  # under two spellings at once, which `finish` will sort out
                return
            self._waiting[source] = part, arrived
            yield from self._use(self._spelling, source)

    def copy_waiting(self) -> None:
        for arrived in self._borrowed:
            if arrived.tensor is not None:
                arrived.tensor = arrived.tensor.to("cpu", copy=True)
        self._borrowed.clear()

    @property
    def may_be_complete(self) -> bool:
        """A quick test, of this rank's matrices alone. `is_complete` is the real one."""
        is_lost = self._searches_left < _MAX_FAILED_SEARCHES
        matrices = (name for name, shard in self._shards.items() if shard.is_matrix and not shard.is_mtp)
        return is_lost or all(name in self._samples for name in matrices)

    def is_complete(self) -> bool:
        try:
            sources.megatron_tensors(self._arrived, self._architecture)
        except CheckpointError:
            return False
        return True

    def finish(self) -> Iterator[Piece]:
        """The rest. Raises unless exactly the model's tensors have come."""
        tensors = sources.megatron_tensors(self._arrived, self._architecture)
        for name, shard in self._shards.items():
            if shard.is_mtp and name not in tensors:
                continue
            if name not in self._samples:
                yield from self._pieces(shard, tensors[name])
            elif not torch.equal(self._samples[name], self._sample(name, tensors[name])):
                raise CheckpointError(_MISREAD)

    def _sources_in(self, name: str) -> Tensors | None:
        """None for a tensor that no spelling has, which then waits for `finish`."""
        if (found := self._read_as(self._spelling, name)) is not None or not self._searches_left:
            return found
        for spelling in _spellings(self._architecture):
            if all(self._read_as(spelling, each) is not None for each in (name, *self._known)):
                self._spelling = spelling
                return self._read_as(spelling, name)
        self._searches_left -= 1
        return None

    def _read_as(self, spelling: _Spelling, name: str) -> Tensors | None:
        try:
            found = dict(spelling.normalize({name: self._arrived[name]}))
        except (KeyError, CheckpointError):
            return None
        table, head = spelling.tables
        if self._architecture.tied_embeddings and head in found:
            found[table] = found.pop(head)
        for source, part in found.items():
            if source not in spelling.targets:
                return None
            shape = spelling.targets[source][0].source_shapes[source]
            # A table may be padded to another size.
            is_table = source in spelling.tables and part.shape[0] >= self._architecture.vocab_size
            if part.shape != shape and not (is_table and part.shape[1:] == shape[1:]):
                return None
        return found

    def _use(self, spelling: _Spelling, source: str) -> Iterator[Piece]:
        """Make the shards that `source` completes, and let go of the sources that no other shard needs."""
        touched = {source}
        for target in self._unmade(spelling, source):
            if target.source_shapes.keys() <= self._waiting.keys():
                tensor = target.join({each: self._waiting[each][0] for each in target.source_shapes})
                with self._sampling(target.source_shapes):
                    self._samples[target.name] = self._sample(target.name, tensor)
                yield from self._pieces(self._shards[target.name], tensor)
                touched.update(target.source_shapes)
        for each in touched:
            if self._unmade(spelling, each):
                continue
            if self._architecture.tied_embeddings and each == spelling.tables[0]:
                with self._sampling([each]):  # the rows by which `finish` compares it with the head
                    table = self._waiting[each][0]
                    looks_equal(table, table, self._architecture.vocab_size)
                    self._sample(sources.EMBEDDING, table)
            _, arrived = self._waiting.pop(each)
            arrived.unused.discard(each)
            if not arrived.unused:
                arrived.tensor = None

    def _unmade(self, spelling: _Spelling, source: str) -> list[_Target]:
        targets = spelling.targets[source]
        return [target for target in targets if target.name in self._shards and target.name not in self._samples]

    @contextlib.contextmanager
    def _sampling(self, names: Iterable[str]) -> Iterator[None]:
        tensors = [self._waiting[name][1] for name in names]
        for tensor in tensors:
            tensor.sampling = True
        yield
        for tensor in tensors:
            tensor.sampling = False

    def _pieces(self, shard: Shard, tensor: LazyTensor) -> Iterator[Piece]:
        part = shard.part
        step = max(1, _PIECE_BYTES // (len(part.columns) * tensor.dtype.itemsize))
        runs = [range(start, min(start + step, run.stop)) for run in part.rows for start in run[::step]]
        first_row = 0
        for run in runs or [range(0)]:  # a rank that has only the vocabulary's padding still needs its matrix
            yield shard, first_row, sources.read_part(tensor, part._replace(rows=(run,)), self._device)
            first_row += len(run)

    def _sample(self, name: str, tensor: LazyTensor) -> Tensor:
        """As bytes, so that NaN equals itself."""
        height = self._architecture.vocab_size if name == sources.EMBEDDING else tensor.shape[0]
        rows = [tensor.read(slice(row, row + 1)) for row in (height // 3, height * 5 // 7, height - 1)]
        return torch.cat(rows).float().view(torch.uint8)


def _spellings(architecture: Architecture) -> Iterator[_Spelling]:
    """Megatron's, and then that of each family of transformers which has names for all of the model's tensors."""
    num_experts = architecture.experts.num_experts if architecture.experts else 0
    yield _Spelling(
        lambda tensors: megatron_names.normalize(tensors, num_experts),
        {name: [_Target(name, {name: shape}, _only)] for name, shape in tensor_shapes(architecture).items()},
        (sources.EMBEDDING, sources.HEAD),
    )
    for model_type in sorted(FAMILIES, key=lambda each: not FAMILIES[each].may_fit(architecture)):
        try:
            rules = hf_names.name_table(architecture, model_type)
        except (KeyError, CheckpointError):
            continue
        targets: dict[str, list[_Target]] = {}
        for rule in rules:
            target = _Target(rule.name, rule.source_shapes, rule.join)
            for source in target.source_shapes:
                targets.setdefault(source, []).append(target)
        normalize = functools.partial(hf_names.normalize, model_type=model_type, architecture=architecture)
        yield _Spelling(normalize, targets, (rules[0].sources[0], "lm_head.weight"))


def _only(tensors: Tensors) -> LazyTensor:
    (tensor,) = tensors.values()
    return tensor
