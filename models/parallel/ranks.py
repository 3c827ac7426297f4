"""Who is who among the ranks, and the small messages between them."""

import contextlib
import functools
import os
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megaroll.base import affinity
from megaroll.base.errors import MegarollError, RankError, one_line
from megaroll.base.options import EngineOptions
from megaroll.models.parallel.heartbeat import PATIENCE, Heartbeat, Stall, disconnect
from megaroll.models.parallel.host import SharedMemory, share_of_cpus
from megaroll.models.parallel.mailbox import Route

T = TypeVar("T")

# Tags: messages of one kind between two ranks arrive in order.
MODEL_INPUT = 1
MODEL_OUTPUT = 2
ROUTES = 3
SERVER = 4
_EXCHANGE = 5
HIDDEN = 6
# The longest that go through shared memory. Beside the work that a longer one stands for, gloo costs little.
_MESSAGE_BYTES = 256 << 10
_HIDDEN_BYTES = 2 << 20
_MIN_JOIN_SECONDS = 120  # ranks have no heartbeat before they have joined, and their imports take unequal times


def join_world(timeout_seconds: float = EngineOptions.timeout_seconds) -> None:
    """Join the ranks that torchrun started, unless there are none or this process already has."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        with _joining(timeout_seconds) as limit:
            dist.init_process_group("gloo", timeout=limit)


@contextmanager
def _joining(timeout_seconds: float) -> Iterator[timedelta]:
    seconds = max(timeout_seconds, _MIN_JOIN_SECONDS)
    try:
        yield timedelta(seconds=seconds)
    except RuntimeError as error:
        raise RankError(
            f"The ranks could not join each other ({one_line(error)}); "
            f"all must arrive within {seconds:.0f} s, so look for a missing one, or raise timeout_seconds."
        ) from error


def timeout_message(stall: Stall) -> str:
    return f"{stall}; find what holds it up and start the job again, or raise timeout_seconds (--timeout-seconds)."


class Ranks:
    """This rank's view of the others. All ranks must construct it, and then call `locate`.

    Their heartbeat runs until `close`. Ranks that nobody will close do without, and only `group_timeout` bounds a wait.
    """

    def __init__(self, timeout_seconds: float = EngineOptions.timeout_seconds, *, beats: bool = True) -> None:
        self.me = dist.get_rank() if dist.is_initialized() else 0
        self.world = list(range(dist.get_world_size() if dist.is_initialized() else 1))
        self.replica = [self.me]  # the ranks that run one batch together
        self.ep_group = [self.me]  # the replicas that share experts, and so step together
        self.stage_peers = [self.me]  # the ranks of those replicas that have our pipeline stage
        self.leaders = [self.me]  # each replica's scheduling rank
        self.leader = self.sampler = self.me  # the sampler is the rank that has the replica's logits
        self.num_stages = 1
        self.heartbeat = Heartbeat(self.me, timeout_seconds)
        # For the model's collectives. It is longer than the heartbeat's timeout, whose error says more.
        self.group_timeout = max(dist.default_pg_timeout, timedelta(seconds=2 * timeout_seconds))
        self.shared_memory = SharedMemory()
        self._beats = beats
        self._pinning = contextlib.ExitStack()
        self._control: dist.ProcessGroup | None = None
        self._owned: list[dist.ProcessGroup] = []
        self._used: list[dist.ProcessGroup] = []
        self._unsent: dict[tuple[int, int], deque[Any]] = defaultdict(deque)
        self.broken = False  # disconnected from the others, for good
        self._timed_out: Stall | None = None  # why, if it was for a stall
        self._fatal_blocks: list[None] = []  # an entry for each that is open, in any thread
        if len(self.world) > 1:
            self._connect(timeout_seconds, beats)

    @property
    def is_leader(self) -> bool:
        return self.me == self.leader

    @property
    def ep_leaders(self) -> list[int]:
        """The leaders of the replicas in our EP group."""
        return [rank for rank in self.leaders if rank in self.ep_group]

    @property
    def replica_index(self) -> int:
        return self.leaders.index(self.leader)

    def locate(self, groups: Any, owned: Sequence[dist.ProcessGroup] = ()) -> None:
        """Work out the replicas from a model's process groups. `close` destroys those in `owned`."""
        self._owned += owned
        if self._control is None:
            return
        kinds = {name: getattr(groups, name, None) for name in ("tp", "pp", "ep", "expt_tp")}
        self._used += [group for group in kinds.values() if group is not None]
        ours = {name: dist.get_process_group_ranks(group) if group else [self.me] for name, group in kinds.items()}
        table = self.exchange(self.world, ours)

        def reached(*names: str) -> list[int]:
            found = set[int]()
            new = {self.me}
            while new:
                found |= new
                new = {other for rank in new for name in names for other in table[rank][name]} - found
            return sorted(found)

        self.replica = reached("tp", "pp")
        self.ep_group = reached(*kinds)
        self.stage_peers = reached("tp", "ep", "expt_tp")
        self.leaders = [rank for rank in self.world if table[rank]["tp"][0] == table[rank]["pp"][0] == rank]
        self.leader = next(rank for rank in self.leaders if rank in self.replica)
        self.sampler = table[self.leader]["pp"][-1]
        self.num_stages = len(ours["pp"])
        if self._beats:  # the others serve a training pass, whose collectives are torch's
            self._share_memory(ours)

    def pin(self, num_threads: int | None) -> None:
        """Until `close`, keep this process to its share of the host's cores. All ranks must call; None stays free."""
        if self._control is None:
            return
        if cpus := share_of_cpus(functools.partial(self.exchange, self.world), self.me, num_threads):
            self._pinning.enter_context(affinity.pinned(cpus))

    def bulk_route(self, device: torch.device) -> tuple[dist.ProcessGroup | None, torch.device]:
        """The group of all ranks, and the device, by which tensors on `device` travel fastest. All ranks must call."""
        if self._control is None or device.type != "cuda" or "nccl" not in dist.get_backend():
            return self._control, torch.device("cpu")
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects a group's ranks only in a call that all make
        return dist.group.WORLD, device

    def send(self, value: object, ranks: Sequence[int], tag: int) -> None:
        """Start sending, and return at once."""
        message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        with self.fatal():
            mailboxes = {rank: self.shared_memory.mailboxes.get((self.me, rank, tag)) for rank in ranks}
            by_gloo = [rank for rank, mailbox in mailboxes.items() if mailbox is None or not mailbox.put(message)]
        if not by_gloo:
            return
        payload = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        for rank in by_gloo:
            for tensor in (torch.tensor([len(payload)], device="cpu"), payload):
                self.send_tensor(tensor, rank, self._control, tag)

    def send_tensor(self, tensor: torch.Tensor, rank: int, group: Any, tag: int = 0) -> None:
        unsent = self._unsent[rank, tag]
        with self.fatal():
            unsent.append(dist.isend(tensor, rank, group, tag))
            # No more than one message a stage is ever unread, so this wait is over already.
            if len(unsent) > 2 * (self.num_stages + 2):
                unsent.popleft().wait()

    def receive(self, rank: int, tag: int) -> Any:
        with self.fatal():
            if (mailbox := self.shared_memory.mailboxes.get((rank, self.me, tag))) is not None:
                return mailbox.get(pickle.loads, lambda: self._receive_by_gloo(rank, tag))
        return self._receive_by_gloo(rank, tag)

    def _receive_by_gloo(self, rank: int, tag: int) -> Any:
        with self.fatal():
            size = torch.empty(1, dtype=torch.int64, device="cpu")
            dist.recv(size, rank, self._control, tag)
            payload = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            dist.recv(payload, rank, self._control, tag)
        return pickle.loads(payload.numpy().data)

    def exchange(self, ranks: Sequence[int], value: T) -> list[T]:
        """The `value` of each of `ranks`, which must all call."""
        root, *others = ranks
        if not others:
            return [value]
        with self.fatal():
            if self.me == root:
                values = [value, *(self.receive(rank, _EXCHANGE) for rank in others)]
                self.send(values, others, _EXCHANGE)
            else:
                self.send(value, [root], _EXCHANGE)
                values = self.receive(root, _EXCHANGE)
            for rank in ranks:  # the caller may exit next
                while unsent := self._unsent[rank, _EXCHANGE]:
                    unsent.popleft().wait()
        return values

    @contextmanager
    def together(self, ranks: Sequence[int]) -> Iterator[None]:
        """If the block raises on any of `ranks`, it raises on all. Raising must leave no other rank waiting in it."""
        try:
            yield
        except Exception as error:
            ours = isinstance(error, MegarollError)
            if not self.broken:  # or the others have been disconnected, and know
                self.exchange(ranks, (type(error), str(error)) if ours else (RankError, repr(error)))
            raise
        for rank, failure in zip(ranks, self.exchange(ranks, None), strict=True):
            if failure is not None:
                kind, message = failure
                raise kind(f"On rank {rank}: {message}")

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """A block that other ranks depend on. If it fails we disconnect, so that they fail too and do not hang.

        We also disconnect if a rank stalls for the timeout meanwhile, which ends any wait within the block.
        """
        self.raise_if_timed_out()
        if self.broken:
            raise RankError("This engine lost its other ranks earlier; start the job again.")
        self._fatal_blocks.append(None)
        try:
            yield
            self.raise_if_timed_out()
        except BaseException as error:
            stall = self.heartbeat.stall
            if not self.broken and stall is not None and stall.seconds >= self.heartbeat.timeout_seconds / 2:
                self._timed_out = stall  # another rank's timeout came a moment before ours
            self._hang_up()
            if isinstance(error, MegarollError) or not isinstance(error, Exception):
                raise
            self.raise_if_timed_out()
            cause = str(error).strip().partition("\n")[0][:300]
            raise RankError(
                f"Rank {self.me} failed, or lost another rank ({type(error).__name__}: {cause}); "
                "look for the first error among the ranks, and start the job again."
            ) from error
        finally:
            self._fatal_blocks.pop()

    def raise_if_timed_out(self) -> None:
        """Call it before trusting a result: an aborted NCCL collective returns, and leaves garbage in its output."""
        if self._timed_out is not None:
            raise RankError(timeout_message(self._timed_out))

    def close(self) -> None:
        self.heartbeat.stop()
        self.shared_memory.leave()
        self.shared_memory = SharedMemory()
        self._pinning.close()
        self._unsent.clear()
        while self._owned and dist.is_initialized():
            with contextlib.suppress(ValueError):  # the whole world was destroyed and made anew meanwhile
                dist.destroy_process_group(self._owned.pop())

    def _connect(self, timeout_seconds: float, beats: bool) -> None:
        with _joining(timeout_seconds) as limit:
            self._owned = [dist.new_group(backend="gloo", timeout=limit) for _ in range(2 if beats else 1)]
        self._control = self._owned[0]
        self._used = [self._control]
        # Ranks wait on the control group while others work or idle.
        dist.distributed_c10d._set_pg_timeout(PATIENCE if beats else self.group_timeout, self._control)
        if beats:
            self.heartbeat.start(self._owned[1], self._on_timeout)

    def _share_memory(self, groups: dict[str, list[int]]) -> None:
        me = self.me
        ends = [(self.leader, me, MODEL_INPUT), (self.sampler, self.leader, MODEL_OUTPUT)]
        for root in (self.world[0], self.ep_group[0], self.leader):
            ends += [(root, me, _EXCHANGE), (me, root, _EXCHANGE)]
        num_slots = self.num_stages + 2  # no more than one message a stage is ever unread
        routes = [Route(*each, num_slots, _MESSAGE_BYTES) for each in ends]
        later_stages = groups["pp"][groups["pp"].index(me) + 1 :]
        routes += [Route(me, rank, HIDDEN, num_slots, _HIDDEN_BYTES) for rank in later_stages[:1]]
        linked = [tuple(groups[name]) for name in ("tp", "ep", "expt_tp")]
        exchange = functools.partial(self.exchange, self.world)
        self.shared_memory = SharedMemory.connect(exchange, me, linked, routes, self.group_timeout)

    def _on_timeout(self, stall: Stall) -> None:
        """In the heartbeat's thread. Between our calls the process groups are left alone: a trainer may be using them.

        A rank that is itself stuck keeps its connections, so that the others hear why.
        """
        if self._fatal_blocks and stall.rank != self.me and not self.broken:
            self._timed_out = stall
            self._hang_up()

    def _hang_up(self) -> None:
        if self.broken:
            return
        self.broken = True
        self.shared_memory.leave()
        for group in self._used:
            if dist.get_backend(group) == "nccl":
                group.abort()
            else:
                disconnect(group)
