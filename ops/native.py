"""The compiled kernels: loading them, choosing an instruction set, and their threads."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch  # before the library loads, so that both use torch's OpenMP threads

from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.ops import abi

VARIABLE = "MEGAROLL_KERNELS"
_OMP_PAUSE_SOFT = 1
_FASTEST_FIRST = ("avx512", "avx2", "neon", "portable")
_threads: ContextVar[int | None] = ContextVar("threads", default=None)


class InstructionSet(NamedTuple):
    name: str
    handle: int
    panel_outputs: int
    tile_rows: int  # up to this many rows cost little more than one
    # Whether the processor's dot-product instructions are used. Without them the bits are the same.
    bfloat16_dot: bool = False
    int8_dot: bool = False


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("megaroll.ops._kernels")
    if spec is None or spec.origin is None:
        raise MegarollError("The native kernels are not built; run `pip install .` with a C++ compiler installed.")
    library = ctypes.CDLL(spec.origin)
    library.megaroll_instruction_set.restype = ctypes.c_void_p
    if any(library.megaroll_size_of(ctypes.c_int64(kind)) != ctypes.sizeof(op) for op, kind in abi.KINDS.items()):
        raise MegarollError("The native kernels were built from other sources; install megaroll again.")
    address = ctypes.c_void_p
    number = ctypes.c_int64
    signatures: list[tuple[Any, list[Any], Any]] = [
        (library.megaroll_resume, [address, address, number, ctypes.c_int, address], ctypes.c_bool),
        (library.megaroll_await_others, [address], number),
        (library.megaroll_raise_to, [address, number], None),
        (library.megaroll_wait_for, [address, number, number], ctypes.c_bool),
    ]
    for function, argtypes, restype in signatures:
        function.argtypes = argtypes
        function.restype = restype
    # GNU OpenMP's threads do not survive a fork, and a child would wait for them for ever, in our kernels or in
    # torch's. Ending the forking thread's idle ones first lets each process start its own when it next needs them.
    if (end_idle_threads := getattr(library, "omp_pause_resource_all", None)) is not None:
        os.register_at_fork(before=functools.partial(end_idle_threads, _OMP_PAUSE_SOFT))
    return library


@functools.cache
def available() -> dict[str, InstructionSet]:
    """The instruction sets that this processor has, fastest first."""
    found = {}
    for name in _FASTEST_FIRST:
        if handle := _library().megaroll_instruction_set(name.encode()):
            _, panel_outputs, tile_rows = (ctypes.c_int64 * 3).from_address(handle)
            plain = InstructionSet(name, handle, panel_outputs, tile_rows)
            if name == "avx512" and (dots := _library().megaroll_dot_products()):
                found[name] = plain._replace(bfloat16_dot=bool(dots & 1), int8_dot=bool(dots & 2))
                plain = plain._replace(name="avx512-nodot")
            found[plain.name] = plain
    return found


def chosen() -> InstructionSet:
    """The one that MEGAROLL_KERNELS names, or else the fastest."""
    sets = available()
    name = os.environ.get(VARIABLE, "").strip().lower() or next(iter(sets))
    if name not in sets:
        raise InvalidInputError(f"{VARIABLE} is {name!r}, but this processor runs {', '.join(sets)}; choose one.")
    return sets[name]


def instruction_set() -> str:
    return chosen().name


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Run kernels on `count` threads here, without touching torch's setting."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


def run(kernels: InstructionSet, ops: Any, count: int, position: Any = None) -> None:
    """From an `abi.Position`, which it moves to `count`, or else to a collective that still waits for another rank."""
    position = abi.Position() if position is None else position
    threads = _threads.get() or torch.get_num_threads()
    if not _library().megaroll_resume(kernels.handle, ops, count, threads, ctypes.addressof(position)):
        raise MemoryError("The kernels could not get scratch memory; lower max_batch_tokens or free some memory.")


# The next three are those of csrc/signals.h. Their waits give up after a tenth of a second.


def await_others(link: Any) -> int:
    return _library().megaroll_await_others(ctypes.addressof(link))


def raise_to(signal: int, count: int) -> None:
    _library().megaroll_raise_to(signal, count)


def wait_for(signal: int, count: int, spin_nanoseconds: int) -> bool:
    return _library().megaroll_wait_for(signal, count, spin_nanoseconds)
