"""Pickles and `torch.save` archives, read without importing or calling what they name.

A name on the short allow-list becomes a plain container, a dtype or a tensor left on disk. Any
other becomes a `Stub`, which only keeps what it was given.
"""

import io
import pickle
import pickletools
import re
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.files import parsing
from megaroll.checkpoints.lazy import FileTensor
from megaroll.checkpoints.versions import PinnedFile, pin

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
# A run of the opcodes that have a fixed size and need no check. Stepping over them in Python would be slow.
_OPCODES_OF_SIZE = {
    size: "".join(
        opcode.code
        for opcode in pickletools.opcodes
        if (opcode.arg.n if opcode.arg else 0) == size and opcode.name not in ("STOP", "FRAME", "LONG_BINPUT")
    )
    for size in (0, 1, 2, 4, 8)
}
_PLAIN_OPCODE = "|".join(f"[{re.escape(codes)}].{{{size}}}" for size, codes in _OPCODES_OF_SIZE.items())
_PLAIN_OPCODES = re.compile(f"(?:{_PLAIN_OPCODE})*+".encode("latin-1"), re.DOTALL)


class Stub:
    """Stands in for an object, or, as a class, for a function. Attributes land in `state`."""

    origin = ""  # the module and name that the pickle asked for
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Stub":
        stub = super().__new__(cls)
        stub.arguments, stub.state = arguments, {}
        return stub

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Stub":
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Subclasses of dict are filled through this, and those of list through `extend`."""

    def extend(self, items: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"{self.origin}{self.arguments or ''}"


class _Dict(dict[Any, Any]):
    """Unlike a plain dict it takes attributes, as a state dict's `_metadata` needs."""


# A pickle can set attributes on what it builds. It must not be able to point these two at another file.
class _Storage(NamedTuple):
    file: PinnedFile
    offset: int
    num_bytes: int
    dtype: torch.dtype


class _Tensor(FileTensor):
    def __setstate__(self, state: Any) -> None:
        raise ValueError("it sets attributes on a tensor")


def load_pickle(path: Path) -> Any:
    with parsing(path), pin(path).open() as file:
        return _Unpickler(_checked(file.read())).load()


def load_archive(path: Path) -> Any:
    """What `torch.save` wrote to a file, with a FileTensor for each tensor."""
    with parsing(path):
        pinned = pin(path)
    return load_archive_at(pinned, 0, pinned.size)


def load_archive_at(pinned: PinnedFile, offset: int, length: int) -> Any:
    """The same for an archive that is a stretch of a file."""
    path = pinned.path
    with parsing(path), pinned.open() as file:
        window = _Window(file, offset, length)
        if window.read(4) == b"\x80\x02\x8a\x0a":
            raise UnsupportedError(f"{path} has the format of PyTorch before 1.6; load and save it with a newer one.")
        with zipfile.ZipFile(window) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
                raise ValueError("it is compressed, which torch.save never does")

            def storage(key: str, dtype: torch.dtype) -> _Storage:
                entry = entries[f"data/{key}"]
                window.seek(entry.header_offset)
                signature, name, extra = _ZIP_HEADER.unpack(window.read(_ZIP_HEADER.size))
                if signature != b"PK\x03\x04":
                    raise ValueError("a tensor's bytes are not where its index says")
                return _Storage(pinned, offset + window.tell() + name + extra, entry.file_size, dtype)

            class Unpickler(_Unpickler):
                def persistent_load(self, reference: Any) -> _Storage:
                    _, kind, key, *_ = reference
                    return storage(key, kind if isinstance(kind, torch.dtype) else torch.uint8)

            if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
                raise UnsupportedError(f"{path} was written on a big-endian machine; save it on another.")
            return Unpickler(_checked(archive.read(entries["data.pkl"]))).load()


def refuse_tensor_object(value: object, name: str, path: Path) -> None:
    """A subclass of tensor pickles itself as a call of its own library, which has become a Stub."""
    if isinstance(value, Stub):
        raise UnsupportedError(
            f"{name} in {path} is no plain tensor; Transformer Engine saves FP8, FP4 and single grouped weights that "
            "way. Save the model as torch_dist with megatron-core 0.17 or newer, which writes plain tensors."
        )


def _checked(data: bytes) -> IO[bytes]:
    """One wrong byte can name a place in the memo so high that the unpickler fills gigabytes to reach it.

    Frames are left out: after one of a wrong length, the unpickler would see other opcodes than we did.
    """
    stream, pieces, start = io.BytesIO(data), [], 0
    while plain := _PLAIN_OPCODES.match(data, stream.tell()):
        stream.seek(plain.end())
        opcode, argument, _ = next(pickletools.genops(stream))
        if opcode.name == "STOP":
            break
        if opcode.name.endswith("PUT") and (argument or 0) > len(data):
            raise ValueError("it numbers more objects than it has bytes")
        if opcode.name == "FRAME":
            pieces.append(data[start : plain.end()])
            start = stream.tell()
    return io.BufferedReader(io.BytesIO(b"".join([*pieces, data[start:]])))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (dtype := _DTYPES.get(name, _STORAGES.get(name))) is not None:
            return dtype
        origin = f"{module}.{name}"
        if origin in _ALLOWED:
            return lambda *arguments: _ALLOWED[origin](*arguments)  # a fresh one, as a pickle can set attributes
        return type("Stub", (Stub,), {"origin": origin})


def _tensor(storage: _Storage, first: int, shape: Any, strides: Any, dtype: torch.dtype) -> FileTensor:
    if not isinstance(storage, _Storage) or not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no storage")
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(first, *shape, *strides, 0) < 0 or (all(shape) and (last + 1) * dtype.itemsize > storage.num_bytes):
        raise ValueError("a tensor is larger than its storage")
    return _Tensor(storage.file, storage.offset + first * dtype.itemsize, shape, dtype, strides)


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": _Dict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor_v2": lambda *parts: _tensor(parts[0], parts[1], parts[2], parts[3], parts[0].dtype),
    "torch._utils._rebuild_tensor_v3": lambda *parts: _tensor(parts[0], parts[1], parts[2], parts[3], parts[6]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}


class _Window(io.RawIOBase):
    """A stretch of a file, seen as a whole one."""

    def __init__(self, file: IO[bytes], offset: int, length: int) -> None:
        self._file, self._offset, self._length, self._position = file, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, distance: int, whence: int = 0, /) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + distance)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self._length - self._position)
        self._file.seek(self._offset + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
