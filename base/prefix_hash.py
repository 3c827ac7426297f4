"""Chained hashes of token blocks: a block's key stands for all the tokens up to its end."""

import hashlib
from array import array
from collections.abc import Sequence

Salt = tuple[int, bytes]  # a position, and a digest of something beside the tokens that shapes the KV from there on


def extend_keys(keys: list[bytes], tokens: Sequence[int], block_size: int, salts: Sequence[Salt] = ()) -> None:
    """Append to `keys` those of the full blocks of `tokens` that it lacks.

    The hash is cryptographic, since a collision would give one prompt another's state.
    """
    for start in range(len(keys) * block_size, len(tokens) - block_size + 1, block_size):
        parent = keys[-1] if keys else bytes(16)
        block = array("q", tokens[start : start + block_size]).tobytes()
        if salts and (here := [salt for salt in salts if start <= salt[0] < start + block_size]):
            block += repr(sorted(here)).encode()
        keys.append(hashlib.blake2b(parent + block, digest_size=16).digest())
