"""Which slices of the weights go from each rank of one job to each rank of another. It is all integers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from megaroll.models.parallel.resharding import Box, overlaps
from megaroll.models.weights import Part

Holders = dict[str, dict[Part, list[int]]]  # for each tensor, its distinct parts and the ranks that have each


class Move(NamedTuple):
    name: str
    sender: int  # a rank of the sending job
    receiver: int  # a rank of the receiving job
    read: Box  # of the sender's part
    written: Box  # of the receiver's

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.read
        return rows.stop - rows.start, columns.stop - columns.start


def holders_of(parts_by_rank: Iterable[Mapping[str, Part]]) -> Holders:
    holders: Holders = {}
    for rank, parts in enumerate(parts_by_rank):
        for name, part in parts.items():
            holders.setdefault(name, {}).setdefault(part, []).append(rank)
    return holders


def plan(
    held: Holders,
    wanted: Holders,
    itemsizes: Mapping[str, int],
    round_bytes: int,
    *,
    sender: int | None = None,
    receiver: int | None = None,
) -> list[list[Move]]:
    """The moves of one sender or one receiver, in rounds of at most `round_bytes` (or one row) of whole tensors.

    All ranks see their moves in one order, so none waits for a message that its peer has not come to. A rank skips the
    rounds in which it has no part, which lets pipeline stages and experts travel at the same time.
    Moves that fill the same rows of a receiver are adjacent, from the left.
    """
    rounds: list[list[Move]] = [[]]
    total = 0
    for name, parts in held.items():
        height = max(run.stop for part in parts for run in part.rows)
        row_bytes = max(part.columns.stop for part in parts) * itemsizes[name]
        step = max(1, round_bytes // row_bytes)
        for start in range(0, height, step):
            rows = range(start, min(start + step, height))
            total += len(rows) * row_bytes
            if total > round_bytes:
                total = len(rows) * row_bytes
                rounds.append([])
            for part, receivers in wanted.get(name, {}).items():
                if receiver is None or receiver in receivers:
                    chosen = receivers if receiver is None else [receiver]
                    moves = _moves(name, parts, part, rows, chosen)
                    rounds[-1] += [move for move in moves if sender in (None, move.sender)]
    return [moves for moves in rounds if moves]


def _moves(
    name: str, held: Mapping[Part, list[int]], wanted: Part, rows: range, receivers: list[int]
) -> Iterator[Move]:
    boxes = [(holders, *pair) for part, holders in held.items() for pair in overlaps(part, wanted, rows)]
    boxes.sort(key=lambda each: (each[2][0].start, each[2][1].start))
    for receiver in receivers:
        for holders, read, written in boxes:
            yield Move(name, holders[receiver % len(holders)], receiver, read, written)
