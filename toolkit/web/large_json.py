"""JSON that is too large for one call into pydantic-core, which holds the GIL and so stops every other thread."""

import gc
import io
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import pydantic_core

MAX_VALUES_AT_ONCE = 200_000  # a few hundredths of a second of parsing
_ROWS_AT_ONCE = 128
_NUMBERS_AT_ONCE = 16_384


def parse(text: bytes) -> Any:
    """Like `from_json`. A text of many values is parsed by a child process, and read back a piece at a time."""
    if len(text) <= MAX_VALUES_AT_ONCE or sum(map(text.count, b",[{")) <= MAX_VALUES_AT_ONCE:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    # Its own session, so that the Ctrl-C that starts a drain does not reach it. -P keeps this folder off its path.
    command = [sys.executable, "-P", __file__]
    child = subprocess.run(command, input=text, stdout=subprocess.PIPE, check=True, start_new_session=True)
    value = pickle.load(_Frames(child.stdout))
    if isinstance(value, ValueError):
        raise value
    return value


def encode(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def encode_in_pieces(value: Any) -> bytes:
    """The same bytes as `encode`, for a response of many samples, or of samples with long lists."""
    return b"".join(_pieces(value, within_list=False))


def _pieces(value: Any, within_list: bool) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode({key: 0})[1:-2]
            yield from _pieces(item, within_list)
        yield b"}"
    elif isinstance(value, list) and value:
        holds_rows = isinstance(value[-1], dict | list)
        if holds_rows and not within_list:  # the samples, each of which may be large
            for index, item in enumerate(value):
                yield b"," if index else b"["
                yield from _pieces(item, within_list=True)
        else:
            step = _ROWS_AT_ONCE if holds_rows else _NUMBERS_AT_ONCE
            for start in range(0, len(value), step):
                yield (b"," if start else b"[") + encode(value[start : start + step])[1:-1]
        yield b"]"
    else:
        yield encode(value)


class _Frames:
    """The unpickler asks for 64 KiB at a time, and each call into Python lets the other threads take the GIL."""

    def __init__(self, data: bytes) -> None:
        self._data = io.BytesIO(data)

    def read(self, size: int) -> bytes:
        return self._data.read(size)

    def readline(self) -> bytes:
        return self._data.readline()


def _parse_standard_input() -> None:
    gc.disable()  # JSON has no cycles, and collections would take most of the time
    try:
        value = pydantic_core.from_json(sys.stdin.buffer.read(), allow_inf_nan=False)
    except ValueError as error:
        value = error
    pickler = pickle.Pickler(sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # no memo, which the reader would have to grow in large steps
    pickler.dump(value)


if __name__ == "__main__":
    _parse_standard_input()
