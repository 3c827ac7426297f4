"""Safetensors files as lazy tensors, in both directions.

The safetensors library maps a file to read it and wants every tensor in memory to write one. Both
would count against a rank's memory, and the format is only a JSON header before the bytes.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.files import parsing, require_size
from megaroll.checkpoints.lazy import FileTensor, LazyTensor, as_bytes
from megaroll.checkpoints.versions import pin

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    with parsing(path), (pinned := pin(path)).open() as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"it has no safetensors header of up to {_MAX_HEADER_BYTES:,} bytes")
        require_size(path, 8 + header_bytes)
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise UnsupportedError(f"{name} is stored as {entry['dtype']}; use an unquantized checkpoint.")
            first, end = entry["data_offsets"]
            tensors[name] = FileTensor(pinned, 8 + header_bytes + first, entry["shape"], _DTYPES[entry["dtype"]])
            if first < 0 or end - first != tensors[name].num_bytes:
                raise ValueError(f"the size of {name} does not match its shape")
        require_size(path, 8 + header_bytes + max((entry["data_offsets"][1] for entry in header.values()), default=0))
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name in names:
        tensor = tensors[name]
        extent = [position, position := position + tensor.num_bytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": extent}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            for _, block in tensors[name].blocks():
                file.write(as_bytes(block))
