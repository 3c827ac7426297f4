"""The ways by which weights reach an engine from another job. Arguments are plain values, as a server has them.

All ranks make the same calls. If one raises, all do.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.engines.weights.protocol import DTYPES
from megaroll.engines.weights.receiver import Receiver
from megaroll.engines.weights.update import Transaction
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.job_group import Address, JobGroup, Rendezvous, check_backend, check_timeout
from megaroll.models.shapes import tensor_shapes

if TYPE_CHECKING:
    from megaroll.engines.weights.manager import WeightManager

MAX_CONNECTIONS = 64  # of each kind: groups, and senders
_MAX_RANKS = 1 << 16
_MAX_AXES = 5


class Transfers:
    def __init__(self, manager: "WeightManager", model: LanguageModel) -> None:
        self._manager = manager
        self._model = model
        self._ranks = model.ranks
        self._groups: dict[str, JobGroup] = {}
        self._receivers: dict[Address, Receiver] = {}  # the least recently used comes first
        self._transaction: Transaction | None = None
        self._is_complete = False

    # Shards, from a megaroll sender.

    def receive(
        self, address: str, in_place: bool, timeout_seconds: float, wait_seconds: float, name: str | None = None
    ) -> bool:
        """See `Receiver.receive`."""
        with self._manager.entered():
            with self._ranks.together(self._ranks.world):
                self._manager.check_not_attached()
                parsed = Address.parse(address)
                timeout = check_timeout(timeout_seconds)
            if parsed not in self._receivers and len(self._receivers) == MAX_CONNECTIONS:
                self._receivers.pop(next(iter(self._receivers))).close()
            receiver = self._receivers.pop(parsed, None) or Receiver(self._manager, self._model, parsed, timeout)
            self._receivers[parsed] = receiver
            if receiver.timeout_seconds != timeout:
                receiver.close()
                receiver.timeout_seconds = timeout
            return receiver.receive(in_place, wait_seconds, name)

    def hang_up(self, address: str) -> None:
        if (receiver := self._receivers.pop(Address.parse(address), None)) is not None:
            receiver.close()

    # Whole tensors, which rank 0 of a group broadcasts, as slime and miles do for SGLang.

    def join_group(
        self,
        name: str,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        backend: str = "gloo",
        timeout_seconds: float = 300.0,
    ) -> None:
        """Our rank r joins as `rank_offset + r`. A trainer that makes a group has started anew, so its update ends."""
        ranks = self._ranks
        with self._manager.entered():
            with ranks.together(ranks.world):
                check_backend(backend, self._model.device)
                checks.integer("master_port", master_port, 1, 65535)
                checks.integer("rank_offset, which counts the sender as rank 0,", rank_offset, 1)
                checks.integer("world_size", world_size, rank_offset + len(ranks.world), _MAX_RANKS)
                checks.integer("The number of groups", len({*self._groups, name}), high=MAX_CONNECTIONS)
                timeout = check_timeout(timeout_seconds)
            self.abort()
            self._drop_group(name)
            # These are the prefixes under which torch puts a group that has a name of its own.
            prefixes = [name, f"{name}/", "cpu/" if backend == "gloo" else "cuda/"]
            try:
                with ranks.together(ranks.world):
                    store = Rendezvous(Address(master_address, master_port), timeout, world_size)
                    rank = rank_offset + ranks.me
                    self._groups[name] = JobGroup(store, prefixes, rank, world_size, backend, self._model.device)
            except BaseException:
                self._drop_group(name)
                raise

    def leave_group(self, name: str) -> None:
        self._group(name)
        self._drop_group(name)

    @property
    def is_open(self) -> bool:
        return self._manager.is_open(self._transaction)

    @property
    def is_complete(self) -> bool:
        """Whether every tensor of the open update has come."""
        return self.is_open and self._is_complete

    def begin(self, in_place: bool = False) -> None:
        self._is_complete = False
        self._transaction = self._manager.begin(in_place)

    def receive_bucket(self, group_name: str, names: Any, dtypes: Any, shapes: Any) -> None:
        """One broadcast for each tensor. It begins an update if none is open, and aborts it if anything fails."""
        ranks = self._ranks
        with self._manager.entered():
            if not self.is_open:
                self.begin()
            assert self._transaction is not None
            with self._transaction.aborted_on_failure():
                try:
                    with ranks.together(ranks.world):
                        group = self._group(group_name)
                        tensors = self._empty_tensors(names, dtypes, shapes, group.device)
                except BaseException:
                    self._drop_group(group_name)  # or the sender would wait for broadcasts that we do not join
                    raise
                try:
                    self._transaction.add(_broadcasts(group, names, tensors))
                except RankError:
                    self._drop_group(group_name)
                    raise
                self._is_complete = self._transaction.is_complete()

    def skip_bucket(self, group_name: str, names: Any, dtypes: Any, shapes: Any) -> None:
        """Join the broadcasts, so that the sender goes on, and use none of them."""
        ranks = self._ranks
        with self._manager.entered():
            try:
                with ranks.together(ranks.world):
                    group = self._group(group_name)
                    tensors = self._empty_tensors(names, dtypes, shapes, group.device)
                with ranks.together(ranks.world):
                    list(_broadcasts(group, names, tensors))
            except BaseException:
                self._drop_group(group_name)
                raise

    def commit(self, version: int | None = None) -> None:
        with self._manager.entered():
            if self._transaction is None or not self.is_open:
                raise InvalidInputError("No update of the weights is open, or it has failed; send every tensor again.")
            self._transaction.commit(version)

    def abort(self) -> None:
        if self._transaction is not None:
            self._manager.abort(self._transaction)

    def close(self) -> None:
        self._transaction = None
        for name in list(self._groups):
            self._drop_group(name)
        while self._receivers:
            self._receivers.popitem()[1].close()

    def _group(self, name: str) -> JobGroup:
        if name not in self._groups:
            raise InvalidInputError(f"There is no group {name!r:.60}, or it has lost its sender; create it first.")
        return self._groups[name]

    def _drop_group(self, name: str) -> None:
        if (group := self._groups.pop(name, None)) is not None:
            group.close()

    def _empty_tensors(self, names: Any, dtypes: Any, shapes: Any, device: torch.device) -> list[Tensor]:
        lists = names, dtypes, shapes
        if not all(isinstance(each, list | tuple) and len(each) == len(names) for each in lists):
            raise InvalidInputError("names, dtypes and shapes must be lists of one length.")
        specs = []
        for name, dtype, shape in zip(*lists, strict=True):
            if not (isinstance(name, str) and isinstance(shape, list | tuple) and len(shape) <= _MAX_AXES):
                raise InvalidInputError(f"A tensor has a name and a list of sizes, not {name!r:.60} and {shape!r:.60}.")
            checks.one_of(f"The dtype of {name:.100}", precision := str(dtype).removeprefix("torch."), DTYPES)
            specs.append(([checks.integer(f"A size of {name:.100}", size, 1) for size in shape], DTYPES[precision]))
        # Twice the model leaves room for a tied head, and for padding.
        most = 2 * sum(map(math.prod, tensor_shapes(self._model.architecture).values()))
        checks.integer("The number of elements in a bucket", sum(math.prod(shape) for shape, _ in specs), high=most)
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs]


def _broadcasts(group: JobGroup, names: list[str], tensors: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    works = [group.receive_broadcast(tensor) for tensor in tensors]
    for name, tensor, work in zip(names, tensors, works, strict=True):
        group.wait([work], [0])
        yield name, tensor
