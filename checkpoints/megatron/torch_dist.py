"""Reading Megatron's `torch_dist` format: an index in `.metadata`, and a `torch.save` archive for each chunk.

torch's own reader would unpickle the index unrestricted, and load whole chunks to use a part.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.files import INCOMPLETE, parsing, read_json, require_size
from megaroll.checkpoints.lazy import Index, LazyTensor, Mosaic
from megaroll.checkpoints.megatron.names import is_harmless
from megaroll.checkpoints.pickles import load_archive, load_archive_at, load_pickle, refuse_tensor_object
from megaroll.checkpoints.versions import PinnedFile, pin

Extent = tuple[PinnedFile, int, int]  # a file, an offset and a length


def is_torch_dist(folder: Path) -> bool:
    return any((folder / name).exists() for name in (".metadata", "metadata.json")) or any(folder.glob("*.distcp"))


def open_torch_dist(folder: Path) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The model's tensors under their stored names, and the state that is not sharded."""
    if (folder / ".metadata").exists() and not (folder / "metadata.json").exists():
        raise CheckpointError(
            f"{folder / 'metadata.json'} is missing. {INCOMPLETE} "
            "If its format is fsdp_dtensor or torch_dcp, have Megatron save it as torch_dist."
        )
    backend = read_json(folder / "metadata.json").get("sharded_backend")  # Megatron writes this file last
    if backend != "torch_dist":
        raise UnsupportedError(f"{folder} has the {backend} format; have Megatron save it as torch_dist.")
    index = folder / ".metadata"
    with parsing(index):
        metadata = load_pickle(index).state
        extents = _extents(folder, metadata["storage_data"])
        tensors = {
            name: _assemble(name, entry.state, extents)
            for name, entry in metadata["state_dict_metadata"].items()
            if "chunks" in entry.state and not is_harmless(name)
        }
        if (folder / "common.pt").exists():
            return tensors, dict(load_archive(folder / "common.pt"))
        if inline := extents.get(("common_state/shard_0_1", None)):
            return tensors, dict(load_archive_at(*inline)[0])
    raise CheckpointError(f"{folder / 'common.pt'} is missing. {INCOMPLETE}")


class _Chunk(LazyTensor):
    """Its archive is opened on the first read, so that a rank never touches the chunks of others."""

    def __init__(self, shape: Index, dtype: torch.dtype, extent: Extent) -> None:
        super().__init__(shape, dtype)
        self._extent = extent

    @cached_property
    def _stored(self) -> LazyTensor:
        stored = load_archive_at(*self._extent)
        path = self._extent[0].path
        refuse_tensor_object(stored, "A weight", path)
        if not isinstance(stored, LazyTensor) or _long_axes(stored.shape) != _long_axes(self.shape):
            raise CheckpointError(f"{path} does not hold what .metadata says; copy the checkpoint again.")
        return stored if stored.shape == self.shape else stored.reshaped(self.shape)

    def fill(self, out: torch.Tensor, start: Index) -> None:
        self._stored.fill(out, start)


def _extents(folder: Path, storage: Mapping[Any, Any]) -> dict[tuple[str, Index | None], Extent]:
    """Where each chunk lies, by its tensor and its offset in it. Checks that all are there."""
    extents = {}
    ends: dict[str, int] = {}
    files: dict[str, PinnedFile] = {}
    for key, value in storage.items():
        name, place = key.state["fqn"], value.state
        if is_harmless(name):  # people delete files that hold only optimizer state
            continue
        if place.get("transform_descriptors"):
            raise UnsupportedError(f"{folder} is compressed ({place['transform_descriptors']}); save it plain.")
        file = place["relative_path"]
        if file not in files:
            if Path(file).name != file:
                raise ValueError("it names a file outside its folder")
            files[file] = pin(folder / file)
        extents[name, key.state.get("offset")] = (files[file], place["offset"], place["length"])
        ends[file] = max(ends.get(file, 0), place["offset"] + place["length"])
    for file, end in sorted(ends.items()):
        require_size(files[file].path, end)
    return extents


def _assemble(name: str, entry: Mapping[str, Any], extents: Mapping[tuple[str, Index | None], Extent]) -> LazyTensor:
    properties = entry["properties"].state
    shape, dtype = entry["size"], properties["dtype"] if isinstance(properties, dict) else properties[0]
    boxes = {chunk.state["offsets"]: chunk.state["sizes"] for chunk in entry["chunks"]}
    inside = all(
        0 <= first <= size - length
        for origin, sizes in boxes.items()
        for first, length, size in zip(origin, sizes, shape, strict=True)
    )
    if not inside or sum(map(math.prod, boxes.values())) != math.prod(shape):
        raise ValueError(f"the chunks of {name} do not cover it")
    return Mosaic(shape, [(origin, _Chunk(sizes, dtype, extents[name, origin])) for origin, sizes in boxes.items()])


def _long_axes(shape: Index) -> list[int]:
    return [size for size in shape if size != 1]
