"""Chained hashes of token blocks: a block's key stands for all the tokens up to its end."""

import hashlib
from array import array
from collections.abc import Sequence


def extend_keys(keys: list[bytes], tokens: Sequence[int], block_size: int, salt: bytes = b"") -> None:
    """Append to `keys` those of the full blocks of `tokens` that it lacks.

    `salt` stands for all else that shapes the KV. The hash is cryptographic, since a collision
    would give one prompt another's state.
    """
    for start in range(len(keys) * block_size, len(tokens) - block_size + 1, block_size):
        parent = keys[-1] if keys else hashlib.blake2b(salt, digest_size=16).digest()
        block = array("q", tokens[start : start + block_size]).tobytes()
        keys.append(hashlib.blake2b(parent + block, digest_size=16).digest())
