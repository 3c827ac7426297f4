"""An LRU cache for keys that clients choose."""

import hashlib
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class Recent(Generic[V]):
    """Stores a digest in place of each key, so that long keys cannot fill the memory."""

    def __init__(self, max_size: int) -> None:
        self._cache: LRUCache[bytes, V] = LRUCache(max_size)

    def __len__(self) -> int:
        return len(self._cache)

    def get(self, key: bytes) -> V | None:
        return self._cache.get(_digest(key))

    def put(self, key: bytes, value: V) -> None:
        self._cache[_digest(key)] = value


def _digest(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=16).digest()
