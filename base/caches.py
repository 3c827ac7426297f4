"""An LRU cache with a budget in bytes."""

from collections.abc import Callable
from typing import TypeVar

from cachetools import LRUCache

V = TypeVar("V")


def lru_by_bytes(max_bytes: int, num_bytes: Callable[[V], int]) -> LRUCache[bytes, V]:
    """A value that is larger than the whole budget is kept alone, where a plain `LRUCache` would raise."""
    return LRUCache(max_bytes, getsizeof=lambda value: min(num_bytes(value), max_bytes))
