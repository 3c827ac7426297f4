"""An engine's end of a sharded weight transfer: each rank receives its own part from the ranks that hold it."""

import contextlib
import itertools
import math
import time
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base.errors import CheckpointError, RankError, one_line
from megaroll.base.rounding import round_up
from megaroll.engines.weights import protocol, sources
from megaroll.engines.weights.protocol import Manifest, Message, key
from megaroll.engines.weights.update import Transaction
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.job_group import Address, JobGroup, Rendezvous, check_backend
from megaroll.models.parallel.transfer_plan import Move, holders_of

if TYPE_CHECKING:
    from megaroll.engines.weights.manager import WeightManager

_ALIGNMENT = 64
_TELLING_SECONDS = 10.0


class _Claim(NamedTuple):
    """An update in which this engine has a slot."""

    update: str
    slot: int
    version: object
    manifest_key: str
    manifest: bytes | None  # unless it is the one that we have


class _Round(NamedTuple):
    moves: list[Move]
    tensors: list[Tensor]
    works: list[dist.Work]


class Receiver:
    """All ranks of the engine make the same calls. Only the first talks to the store, except to join the group."""

    def __init__(self, manager: "WeightManager", model: LanguageModel, address: Address, timeout: float) -> None:
        self.timeout_seconds = timeout
        self._manager = manager
        self._model = model
        self._ranks = model.ranks
        self._is_first = self._ranks.me == self._ranks.world[0]
        self._address = address
        parts = {name: shard.part for name, shard in manager.shards.items()}
        self._wanted = holders_of(self._ranks.exchange(self._ranks.world, parts))
        self._rendezvous: Rendezvous | None = None
        self._last_update: str | None = None
        self._manifest_key: str | None = None
        self._manifest: Manifest
        self._rounds: list[list[Move]] = []
        self._group_name: str | None = None
        self._group: JobGroup | None = None

    def receive(self, in_place: bool, wait_seconds: float, name: str | None = None) -> bool:
        """Take the sender's next update, if it offers one within `wait_seconds`. It knows a server by its `name`."""
        ranks = self._ranks
        claim = None
        try:
            with ranks.together(ranks.world):
                if self._is_first:
                    with protocol.reading():
                        claim = self._claim(wait_seconds, was_called=name is not None)
            if (claim := ranks.exchange(ranks.world, claim)[0]) is None:
                return False
            group = self._connect(claim, name)
            transaction = self._manager.begin(in_place)
            # In place, other threads' calls wait for the new weights, rather than being refused meanwhile.
            with self._manager.holding_calls() if transaction.in_place else contextlib.nullcontext():
                with transaction.aborted_on_failure():
                    transaction.start_writing()
                    with ranks.together(ranks.world):
                        self._take_rounds(group, transaction)
                transaction.commit(claim.version)
        except BaseException as error:
            if claim is not None:
                self._tell(claim, ("request", "result"), {"name": name, "error": one_line(error)})
            self.close()
            sources.say_what_is_left(error, self._manager.has_weights)
            raise
        self._tell(claim, ("result",), {"error": None})
        return True

    def close(self) -> None:
        """The next `receive` dials again."""
        if self._group is not None:
            self._group.close()
        self._rendezvous = self._group = self._group_name = self._manifest_key = None

    def _claim(self, wait_seconds: float, was_called: bool) -> _Claim | None:
        deadline = time.monotonic() + wait_seconds
        store = self._store(was_called)
        while True:
            offer = protocol.decode(data) if (data := store.get(protocol.OFFER)) else {}
            if offer.get("update") not in (None, self._last_update):
                update = self._last_update = str(offer["update"])
                if (slot := store.add(key(update, protocol.CLAIMS), 1)) < protocol.CLOSED:
                    manifest = None if offer["manifest"] == self._manifest_key else store.get(offer["manifest"]) or b""
                    return _Claim(update, slot, offer["version"], offer["manifest"], manifest)
            if time.monotonic() >= deadline:
                return None
            time.sleep(protocol.POLL_SECONDS)

    def _store(self, was_called: bool) -> Rendezvous:
        """A sender may not have started yet, unless it has called us. One that has gone may have started again."""
        if self._rendezvous is None:
            self._rendezvous = Rendezvous(self._address, self.timeout_seconds, waits=not was_called)
            return self._rendezvous
        try:
            self._rendezvous.get(protocol.OFFER)
        except RankError as error:
            if error.__cause__ is None:  # it is frozen, and would not answer a new connection either
                raise
            self._rendezvous = Rendezvous(self._address, self.timeout_seconds, waits=False)
        return self._rendezvous

    def _connect(self, claim: _Claim, name: str | None) -> JobGroup:
        """Check the offer, answer it, and join the group. The old weights are untouched so far."""
        ranks = self._ranks
        with ranks.together(ranks.world), protocol.reading():
            if claim.manifest is not None:
                self._study(Manifest.decode(claim.manifest))
                self._manifest_key = claim.manifest_key
        with ranks.together(ranks.world), protocol.reading():
            group_name = self._request(claim, name) if self._is_first else None
        group_name = ranks.exchange(ranks.world, group_name)[0]
        with ranks.together(ranks.world):
            if self._group is None or group_name != self._group_name:
                if self._group is not None:
                    self._group.close()
                num_senders = self._manifest.num_ranks
                self._group = JobGroup(
                    Rendezvous(self._address, self.timeout_seconds, waits=False),
                    [str(group_name)],
                    num_senders + ranks.me,
                    num_senders + len(ranks.world),
                    self._manifest.backend,
                    self._model.device,
                )
                self._group_name = group_name
        return self._group

    def _study(self, manifest: Manifest) -> None:
        """Plan this rank's moves, and see that they fill its shards, but for the vocabulary's padding."""
        architecture = self._model.architecture
        sources.check_description(architecture, manifest.architecture, knows_vocab_size=False)
        check_backend(manifest.backend, self._model.device)
        rounds = manifest.plan(self._wanted, receiver=self._ranks.me)
        filled = Counter[str]()
        for move in itertools.chain.from_iterable(rounds):
            filled[move.name] += math.prod(move.shape)
        for shard in self._manager.shards.values():
            if shard.is_mtp and shard.name not in manifest.held:
                continue
            height, width = shard.part.shape
            needed = height
            if shard.name in (sources.EMBEDDING, sources.HEAD):
                needed = sum(len(range(run.start, min(run.stop, architecture.vocab_size))) for run in shard.part.rows)
            if shard.name not in manifest.held or not needed * width <= filled[shard.name] <= height * width:
                raise CheckpointError(f"The sender's ranks do not hold all of {shard.name}; pass them the whole model.")
        self._manifest = manifest
        self._rounds = rounds

    def _request(self, claim: _Claim, name: str | None) -> str:
        """Returns the name of the group to use."""
        assert self._rendezvous is not None
        request = {
            "name": name,
            "error": None,
            "num_ranks": len(self._ranks.world),
            "group": self._group_name,
            "wanted": protocol.holders_to_json(self._wanted),
        }
        self._rendezvous.set(key(claim.update, claim.slot, "request"), protocol.encode(request))
        deadline = time.monotonic() + self.timeout_seconds
        while (data := self._rendezvous.get(key(claim.update, claim.slot, "reply"))) is None:
            if time.monotonic() > deadline:
                raise self._rendezvous.no_answer()
            time.sleep(protocol.POLL_SECONDS)
        return str(protocol.decode(data)["group"])

    def _tell(self, claim: _Claim, words: tuple[str, ...], message: Message) -> None:
        """Our outcome stands whether or not the sender lives to hear it."""
        if self._is_first and self._rendezvous is not None:
            seconds = min(_TELLING_SECONDS, self.timeout_seconds)
            with contextlib.suppress(RankError):
                for word in words:
                    self._rendezvous.set(key(claim.update, claim.slot, word), protocol.encode(message), seconds)

    def _take_rounds(self, group: JobGroup, transaction: Transaction) -> None:
        """One round is written while the next arrives."""
        try:
            size = max((sum(map(self._num_bytes, moves)) for moves in self._rounds), default=0)
            buffers = [torch.empty(size, dtype=torch.uint8, device=group.device) for _ in range(2)]
            rounds = (self._post(group, moves, buffers[index % 2]) for index, moves in enumerate(self._rounds))
            arriving = next(rounds, None)
            heights = Counter[str]()
            while arriving is not None:
                following = next(rounds, None)
                group.wait(arriving.works, {move.sender for move in arriving.moves})
                self._write(arriving, transaction, heights)
                arriving = following
        except BaseException:
            group.close()  # or the senders would wait for us, and our other ranks for them
            raise
        for name, shard in transaction.shards.items():
            height, width = shard.part.shape
            # We may pad the vocabulary further than the sender does.
            if name in self._manifest.held and (heights[name] < height or not height):
                padding = torch.zeros(height - heights[name], width, dtype=self._manifest.dtypes[name], device="cpu")
                transaction.write(shard, heights[name], padding)

    def _num_bytes(self, move: Move) -> int:
        return round_up(math.prod(move.shape) * self._manifest.dtypes[move.name].itemsize, _ALIGNMENT)

    def _post(self, group: JobGroup, moves: list[Move], buffer: Tensor) -> _Round:
        sizes = list(map(self._num_bytes, moves))
        tensors = [
            place.view(self._manifest.dtypes[move.name])[: math.prod(move.shape)].view(move.shape)
            for move, place in zip(moves, buffer[: sum(sizes)].split(sizes), strict=True)
        ]
        works = [group.receive(tensor, move.sender) for move, tensor in zip(moves, tensors, strict=True)]
        return _Round(moves, tensors, works)

    def _write(self, arrived: _Round, transaction: Transaction, heights: Counter[str]) -> None:
        pairs = zip(arrived.moves, arrived.tensors, strict=True)
        for (name, first_row), run in itertools.groupby(pairs, lambda pair: (pair[0].name, pair[0].written[0].start)):
            columns = [tensor for _, tensor in run]
            rows = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
            shard = transaction.shards[name]
            # The sender has found them finite, but they may overflow in another precision.
            is_checked = weights.precision_for(self._model, shard, rows.dtype) == rows.dtype
            transaction.write(shard, first_row, rows, is_checked)
            heights[name] += len(rows)
