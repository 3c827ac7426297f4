"""A weight update as a transaction: it is begun, takes its tensors in buckets, and is committed or aborted."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError, InvalidInputError
from megaroll.engines.weights import sources
from megaroll.engines.weights.assembler import Assembler
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import resharding
from megaroll.models.weights import Shard

if TYPE_CHECKING:
    from megaroll.engines.weights.manager import WeightManager


class Transaction:
    """Takes rows of this rank's shards: into the model if `in_place`, or else into host memory until the commit.

    All ranks make the same calls, except for `write`.
    """

    def __init__(self, manager: "WeightManager", model: LanguageModel, in_place: bool) -> None:
        self.in_place = in_place
        self.model = model
        self.shards = manager.shards
        self.took_the_weights = False  # whether the engine had a whole set before this began to overwrite it
        self._manager = manager
        self._staged: dict[str, Tensor] = {}
        self._num_rows: dict[str, int] = {}  # that have been written
        self._assembler: Assembler | None = None

    @contextlib.contextmanager
    def aborted_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._manager.abort(self)
            sources.say_what_is_left(error, self._manager.has_weights)
            raise

    def add(self, pairs: object) -> None:
        """Whole tensors, of which each rank keeps its part."""
        with self.aborted_on_failure():
            self.start_writing()
            assembler = self._assembler = self._assembler or Assembler(self.model, self.shards)
            # To the end, because a generator may gather each tensor from other ranks.
            with resharding.to_the_end(sources.unchecked_pairs(pairs), self.model.ranks) as rest:
                for pair in rest:
                    for piece in assembler.add(pair):
                        self.write(*piece)
                    if isinstance(pairs, Iterator):  # it may reuse its buffer for the next
                        assembler.copy_waiting()
                assembler.copy_waiting()

    def is_complete(self) -> bool:
        """Whether `add` has had every tensor."""
        if (assembler := self._assembler) is None:
            return False
        ranks = self.model.ranks
        return all(ranks.exchange(ranks.world, assembler.may_be_complete)) and assembler.is_complete()

    def start_writing(self) -> None:
        if self.in_place:
            self._manager.give_up_weights(self)

    def write(self, shard: Shard, first_row: int, rows: Tensor, is_checked: bool = False) -> None:
        """`rows` of the shard's part, which the caller may reuse afterwards. Each row comes once."""
        if not is_checked:
            sources.check_finite(self.model, [(shard, rows)])
        num_rows = self._num_rows[shard.name] = self._num_rows.get(shard.name, 0) + len(rows)
        if self.in_place and shard.is_matrix:
            with self._manager.overwriting(self):
                return weights.store(self.model, shard, rows, first_row)
        height = shard.part.shape[0]
        with torch.inference_mode(False), torch.no_grad():
            if shard.name not in self._staged:
                shape = (height, *shard.tensor.shape[1:])
                self._staged[shard.name] = torch.empty(shape, dtype=rows.dtype, device="cpu")
            place = self._staged[shard.name][first_row : first_row + len(rows)]
            place.copy_(rows.reshape(place.shape))
        if self.in_place and num_rows == height:
            with self._manager.overwriting(self):
                weights.store(self.model, shard, self._staged.pop(shard.name))

    def commit(self, version: object) -> None:
        ranks = self.model.ranks
        with self.aborted_on_failure():
            number = self._manager.agree_on_version(version)
            with ranks.together(ranks.world):
                self._manager.check_open(self)
                for piece in () if self._assembler is None else self._assembler.finish():
                    self.write(*piece)
                for name, shard in self.shards.items():
                    is_left_out = shard.is_mtp and name not in self._num_rows
                    if self._num_rows.get(name) != shard.part.shape[0] and not is_left_out:
                        raise CheckpointError(f"The update lacks {name}; send every tensor. {sources.KEPT}")
            staged = ((self.shards[name], self._staged.pop(name)) for name in list(self._staged))
            self._manager.store(staged, number, self)

    def release(self) -> None:
        self._staged = {}
        self._assembler = None


class WeightUpdate:
    """What `begin_weight_update` returns. Every rank makes the same calls, and if one raises, all do.

    A call that raises aborts the update, and so does leaving its `with` block before `commit`.
    """

    def __init__(self, manager: "WeightManager", transaction: Transaction) -> None:
        self._open: tuple[WeightManager, Transaction] | None = manager, transaction

    def add(self, tensors: Any) -> None:
        """A dict or iterable of (name, tensor): unsharded, under Megatron's or Hugging Face's names, in any order."""
        with self._calling() as transaction:
            transaction.add(tensors)

    def commit(self, version: int | None = None) -> None:
        """Check that every tensor has come, and start to use them."""
        with self._calling() as transaction:
            transaction.commit(version)
        self._open = None

    def abort(self) -> None:
        if self._open is not None:
            manager, transaction = self._open
            self._open = None
            manager.abort(transaction)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Transaction]:
        if self._open is None:
            raise InvalidInputError("This update has ended; call begin_weight_update for another.")
        manager, transaction = self._open
        with manager.entered():
            manager.check_open(transaction)
            yield transaction
