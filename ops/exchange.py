"""Collectives between the ranks of one host, as operations of a native program (csrc/exchange.h)."""

import ctypes
from collections.abc import Callable, Sequence

from torch import Tensor

from megaroll.ops import abi, native
from megaroll.ops.program import Program, Rows

SIGNAL_BYTES = 128
_SLOT_FLOATS = 1 << 16  # more goes in several chunks, so that the slots stay in the caches
_ALL_ARRIVED = -1
_OUT_OF_STEP = -2

# It repeats an attempt, which returns the rank that it still waits for or else None. It raises if that rank is lost.
Wait = Callable[[Callable[[], int | None]], None]


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Link:
    """This rank's end of a group's shared memory, which starts as zeros. All `members` run the same collectives."""

    def __init__(self, memory: memoryview, members: Sequence[int], me: int, spin_nanoseconds: int, wait: Wait) -> None:
        assert len(memory) >= self.num_bytes(len(members))
        self.size = len(members)
        self._memory = memory
        self._members = members
        self._wait = wait
        self._struct = abi.Link(address_of(memory), members.index(me), self.size, _SLOT_FLOATS, spin_nanoseconds, 0)

    @staticmethod
    def num_bytes(size: int) -> int:
        return size * (SIGNAL_BYTES + 2 * 4 * _SLOT_FLOATS)

    def all_reduce(
        self,
        program: Program,
        rows: Rows,
        x: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> None:
        """`out = residual + (sum + bias)`, where the ranks' `x` are summed in a balanced tree. `out` may be a term."""
        width = x.shape[-1]
        terms = program.floats(x, width), program.weight(bias, width), program.floats(residual, width)
        self.append(program, abi.AllReduce, rows, *terms, width, program.floats(out, width))

    def all_gather(self, program: Program, rows: Rows, x: Tensor, out: Tensor) -> None:
        """A row of `out` is the ranks' rows of `x`, end to end."""
        width = x.shape[-1]
        self.append(
            program, abi.AllGather, rows, program.floats(x, width), width, program.floats(out, self.size * width)
        )

    def append(self, program: Program, struct: object, rows: Rows, *fields: object) -> None:
        program.append_collective(self._finish_meeting, struct, rows, ctypes.addressof(self._struct), *fields)

    def _finish_meeting(self) -> None:
        self._wait(self._late_rank)

    def _late_rank(self) -> int | None:
        late = native.await_others(self._struct)
        if late == _OUT_OF_STEP:
            raise RuntimeError(f"ranks {list(self._members)} are in collectives of different sizes")
        return None if late == _ALL_ARRIVED else self._members[late]
