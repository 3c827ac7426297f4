"""What a trainer and an engine in separate jobs tell each other through the trainer's store. It is JSON, never pickle.

For each update, with keys under the update's id:

1. The sender sets OFFER, which names the update and the key of its `Manifest`.
2. An engine counts itself in CLAIMS, which gives it a slot, and sets the slot's `request`: its parts, or an error.
3. The sender sets the slot's `reply`, with the name of the process group: the engine's last, or a new one.
4. The tensors travel, as `transfer_plan` says. The engine commits, and sets the slot's `result`.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from megaroll.base import checks
from megaroll.base.errors import MegarollError, RankError, one_line
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES
from megaroll.models.parallel import transfer_plan
from megaroll.models.parallel.transfer_plan import Holders, Move
from megaroll.models.weights import Part

FORMAT_VERSION = 1
OFFER = "megaroll/offer"
CLAIMS = "claims"
CLOSED = 1 << 40  # added to CLAIMS, once the sender takes no more engines
POLL_SECONDS = 0.01
# Of a bucket. A receiver has two rounds in flight, and may join one's columns and convert its precision.
ROUNDS_PER_BUCKET = 4
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in WEIGHT_DTYPES}
_MAX_MESSAGE_BYTES = 256 << 20

Message = dict[str, Any]


class Manifest(NamedTuple):
    """What the sending job holds, and how it sends."""

    architecture: Mapping[str, Any]
    num_ranks: int
    held: Holders
    dtypes: Mapping[str, torch.dtype]
    backend: str
    bucket_bytes: int

    def encode(self) -> bytes:
        dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.dtypes.items()}
        return encode(self._asdict() | {"held": holders_to_json(self.held), "dtypes": dtypes})

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        message = decode(data)
        dtypes = {name: DTYPES[dtype] for name, dtype in message["dtypes"].items()}
        message.update(held=holders_from_json(message["held"]), dtypes=dtypes)
        return cls(**message)

    def plan(self, wanted: Holders, *, sender: int | None = None, receiver: int | None = None) -> list[list[Move]]:
        itemsizes = {name: dtype.itemsize for name, dtype in self.dtypes.items()}
        round_bytes = self.bucket_bytes // ROUNDS_PER_BUCKET
        return transfer_plan.plan(self.held, wanted, itemsizes, round_bytes, sender=sender, receiver=receiver)


def key(update: str, *words: object) -> str:
    return "/".join(map(str, ("megaroll", update, *words)))


def encode(message: Message) -> bytes:
    """Compressed, since a store takes values of at most 8 MB."""
    return zlib.compress(json.dumps({"format": FORMAT_VERSION, **message}).encode(), 1)


def decode(data: bytes) -> Message:
    message: Message = json.loads(zlib.decompressobj().decompress(data, _MAX_MESSAGE_BYTES))
    checks.format_version("The other job's weight transfer", message.pop("format"), FORMAT_VERSION)
    return message


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Around code that takes the other job's messages apart."""
    try:
        yield
    except MegarollError:
        raise
    except (zlib.error, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise RankError(
            f"The other job's message is not one of megaroll's ({one_line(error)}); check the address."
        ) from error


def holders_to_json(holders: Holders) -> Message:
    def ends(part: Part) -> list[tuple[int, int]]:
        return [(run.start, run.stop) for run in (part.columns, *part.rows)]

    return {name: [(ends(part), ranks) for part, ranks in parts.items()] for name, parts in holders.items()}


def holders_from_json(message: Message) -> Holders:
    def part(ends: list[list[int]]) -> Part:
        columns, *rows = (range(start, stop) for start, stop in ends)
        return Part(tuple(rows), columns)

    return {name: {part(ends): ranks for ends, ranks in parts} for name, parts in message.items()}
