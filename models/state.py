"""What a block keeps of the tokens that it has seen, and the memory that holds it for a stage.

Each block states its own kind of state. The engine sees only blocks of tokens and slots, the same in every layer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megaroll.base.errors import UnsupportedError
from megaroll.ops.interface import Kernels, KVCache
from megaroll.ops.recurrence import RecurrentShape, StateSlots


@dataclass(frozen=True, kw_only=True, eq=False)
class PagedKV:
    """One attention layer's keys and values on this rank. The object itself names its place in a `StageCache`."""

    num_groups: int
    key_size: int
    value_size: int
    window: int | None = None  # positions that a token sees, its own included
    dtype: torch.dtype | None = None  # if not that of the activations
    values_in_keys: bool = False  # a latent cache: a key's first channels are its value

    @property
    def latent_size(self) -> int:
        """As `Kernels.kv_cache` takes it."""
        return self.value_size if self.values_in_keys else 0


@dataclass(frozen=True, eq=False)
class Recurrent:
    """One recurrent layer's state on this rank. It has one size whatever the length, and lives in a slot."""

    shape: RecurrentShape


# The kinds of state that a block can have. Another kind joins this alias, and gets its memory in `StageCache`.
State = PagedKV | Recurrent


class CacheLayer(NamedTuple):
    cache: KVCache
    layer: int


class RecurrentCache:
    """The slots of some blocks' recurrent state. Layers of one shape share the kernels' `StateSlots`."""

    def __init__(self, states: Iterable[State], kernels: Kernels, num_slots: int) -> None:
        shapes: dict[RecurrentShape, list[Recurrent]] = {}
        for state in states:
            if isinstance(state, Recurrent):
                shapes.setdefault(state.shape, []).append(state)
        self.pools = [kernels.state_slots(len(alike), shape, num_slots) for shape, alike in shapes.items()]
        pairs = zip(self.pools, shapes.values(), strict=True)
        self._layers = {state: (pool, index) for pool, alike in pairs for index, state in enumerate(alike)}

    def __getitem__(self, state: Recurrent) -> tuple[StateSlots, int]:
        return self._layers[state]

    def release(self) -> None:
        for pool in self.pools:
            pool.release()

    def allocate(self) -> None:
        for pool in self.pools:
            pool.allocate()


def bytes_per_slot(states: Iterable[State]) -> int:
    """What a `RecurrentCache` of `states` takes."""
    return sum(4 * state.shape.state_floats for state in states if isinstance(state, Recurrent))


class StageCache:
    """The state of some blocks. Layers of one shape share a cache of the kernels'.

    With `scratch`, they also share one layer of it, for sequences that run whole and are never continued.
    With `num_window_blocks`, those with a sliding window have that many blocks, and block tables, of their own.
    """

    def __init__(
        self,
        states: Sequence[State],
        kernels: Kernels,
        dtype: torch.dtype,
        num_blocks: int,
        block_size: int,
        scratch: bool = False,
        num_window_blocks: int = 0,
        num_state_slots: int = 0,
    ) -> None:
        self.is_allocated = True
        self.recurrent = RecurrentCache(states, kernels, num_state_slots)
        self.caches: list[KVCache] = []
        self._layers: dict[State, CacheLayer] = {}
        states = list(states)
        apart = windowed(states) if num_window_blocks else []
        for some, blocks in ([each for each in states if each not in apart], num_blocks), (apart, num_window_blocks):
            for (num_groups, head_size, kv_dtype, latent_size), alike in _by_shape(some, dtype).items():
                num_layers = 1 if scratch else len(alike)
                cache = kernels.kv_cache(num_layers, num_groups, head_size, blocks, block_size, kv_dtype, latent_size)
                self.caches.append(cache)
                for index, state in enumerate(alike):
                    self._layers[state] = CacheLayer(cache, 0 if scratch else index)
        self._window_caches = {self._layers[state].cache for state in apart}

    def __getitem__(self, state: State) -> CacheLayer:
        return self._layers[state]

    def has_window_blocks(self, state: PagedKV) -> bool:
        return self._layers[state].cache in self._window_caches

    def copy_blocks(self, pairs: Sequence[tuple[int, int]], window_pairs: Sequence[tuple[int, int]] = ()) -> None:
        for cache in self.caches:
            if own := window_pairs if cache in self._window_caches else pairs:
                cache.copy_blocks(own)

    def release(self) -> None:
        self.is_allocated = False
        self.recurrent.release()
        for cache in self.caches:
            cache.release()

    def allocate(self) -> None:
        for cache in self.caches:
            cache.allocate()
        self.recurrent.allocate()
        self.is_allocated = True


def windowed(states: Iterable[State]) -> list[PagedKV]:
    return [state for state in states if isinstance(state, PagedKV) and state.window]


def bytes_per_token(states: Iterable[State], kernels: Kernels, dtype: torch.dtype) -> int:
    """What a `StageCache` of `states` takes."""
    shapes = _by_shape(states, dtype).items()
    return sum(kernels.kv_bytes_per_token(len(alike), *shape) for shape, alike in shapes)


def _by_shape(states: Iterable[State], dtype: torch.dtype) -> dict[tuple[int, int, torch.dtype, int], list[State]]:
    """By number of groups, head size, precision and latent size."""
    shapes: dict[tuple[int, int, torch.dtype, int], list[State]] = {}
    for state in states:
        if not isinstance(state, PagedKV):
            continue
        if state.key_size != state.value_size and not state.values_in_keys:
            raise UnsupportedError(
                f"A layer has keys of size {state.key_size} and values of size {state.value_size}, "
                "but the attention kernels need one size for both."
            )
        shapes.setdefault((state.num_groups, state.key_size, state.dtype or dtype, state.latent_size), []).append(state)
    return shapes
