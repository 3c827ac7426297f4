"""Choosing a worker. Nothing here waits or reads a clock, so a simulation runs the same code."""

import secrets
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from megaroll.router.options import RouterOptions
from megaroll.router.prefix_tree import PrefixTree

MAX_BLOCKS = 2048  # of a prompt, which bounds the work of a decision


def block_keys(tokens: Sequence[int], block_size: int, scope: bytes = b"") -> Sequence[int]:
    """The tree's keys for a prompt. Prompts of different scopes share none.

    The engine's block hash is cryptographic, and takes four times as long. A collision here costs only a cache miss.
    """
    num_blocks = min(len(tokens) // block_size, MAX_BLOCKS)
    num_bytes = 4 * block_size
    data = struct.pack(f"={num_blocks * block_size}i", *tokens[: num_blocks * block_size])
    keys = array("Q")
    key = xxh3_64_intdigest(scope)
    for start in range(0, len(data), num_bytes):
        keys.append(key := xxh3_64_intdigest(data[start : start + num_bytes], key))
    return keys


@dataclass(frozen=True)
class Demand:
    """What a request asks of a worker."""

    keys: Sequence[int] = ()  # of its first prompt
    num_tokens: int = 0  # of all its prompts
    num_sequences: int = 1


@dataclass(eq=False)
class Load:
    """What the policy knows of a worker."""

    num_sequences: int = 0  # in flight through this router, as is `num_tokens`
    num_tokens: int = 0
    num_other_sequences: int = 0  # what the worker's metrics showed beyond ours
    last_turn: int = 0
    tag: int = field(default_factory=lambda: secrets.randbits(64))

    @property
    def total(self) -> int:
        return self.num_sequences + self.num_other_sequences

    def add(self, demand: Demand, sign: int = 1) -> None:
        self.num_sequences += sign * demand.num_sequences
        self.num_tokens += sign * demand.num_tokens

    def forget_prefixes(self) -> None:
        """The entries under the old tag match nothing, and age out."""
        self.tag = secrets.randbits(64)


W = TypeVar("W", bound=Load)


@dataclass(frozen=True)
class Decision(Generic[W]):
    worker: W
    rule: str  # the policy's name, or "imbalance"
    num_hit_blocks: int = 0


class Policy:
    def __init__(self, options: RouterOptions) -> None:
        self._options = options
        self._turn = 0
        self.tree = PrefixTree(options.tree_size, options.tree_ttl)

    def choose(self, workers: Sequence[W], demand: Demand, now: float) -> Decision[W]:
        """Pick one of `workers`, and remember that it has seen the prompt. The caller counts the load."""
        if self._options.policy == "round-robin":
            decision = Decision(min(workers, key=lambda worker: worker.last_turn), "round-robin")
        elif self._options.policy == "least-tokens":
            decision = Decision(min(workers, key=_tie_break), "least-tokens")
        else:
            decision = self._by_cache(workers, demand.keys, now)
            self.tree.insert(demand.keys, decision.worker.tag, now)
        decision.worker.last_turn = self._turn = self._turn + 1
        return decision

    def _by_cache(self, workers: Sequence[W], keys: Sequence[int], now: float) -> Decision[W]:
        options = self._options
        loads = [worker.total for worker in workers]
        max_load = max(loads)
        gap = max_load - min(loads)
        if gap > options.absolute_threshold and gap / max_load > options.relative_threshold:
            worker = min(workers, key=_tie_break)
            return Decision(worker, "imbalance", self.tree.match(keys, worker.tag, now))
        # In this order a worker can win only with more hits than all before it, which takes one look-up to rule out.
        load_costs = [load / (max_load or 1) * options.load_weight for load in loads]
        ranked = sorted(zip(load_costs, map(_tie_break, workers), range(len(workers)), strict=True))
        contenders = []
        hits = -1
        for load_cost, tie_break, index in ranked:
            tag = workers[index].tag
            if hits < 0 or (hits < len(keys) and self.tree.holds(keys[hits], tag, now)):
                hits = self.tree.match(keys, tag, now)
                cost = (1 - hits / (len(keys) or 1)) * options.hit_weight + load_cost
                contenders.append((cost, tie_break, index, hits))
        *_, index, hits = min(contenders)
        return Decision(workers[index], "cache-aware", hits)


def _tie_break(worker: Load) -> tuple[int, int]:
    # Idle workers take turns, or the first would get every new prefix and the other caches would stay empty.
    return worker.num_tokens, worker.last_turn
