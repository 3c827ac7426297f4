"""What a run needs beside its weights to continue: the folder `training_state` of an iteration.

Its tensors are unsharded, so any layout reads them. Nothing in it is run: see `decode`.
"""

import io
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, InvalidInputError, one_line
from megaroll.checkpoints.files import parsing
from megaroll.checkpoints.lazy import Index, LazyTensor, View
from megaroll.checkpoints.safetensors_files import open_safetensors, write_safetensors

VERSION = 1
FOLDER = "training_state"
_STATE = "state.pt"
_TENSORS = "optimizer.safetensors"

Outline = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and precision


@dataclass(frozen=True)
class OptimizerState:
    """All of it but the tensors that have their Parameter's shape, which are named `PARAMETER/KEY`."""

    kind: str  # the optimizer's class
    groups: list[dict[str, Any]]  # their settings
    group_numbers: dict[str, int]  # by Parameter
    scalars: dict[str, dict[str, Any]]  # by Parameter, and then by key


@dataclass(frozen=True)
class TrainingState:
    optimizer: OptimizerState | None
    replicas: list[bytes]  # each data-parallel replica's own values, from `encode`


def in_file_order(outline: Outline) -> Outline:
    return dict(sorted(outline.items(), key=lambda item: (-item[1][1].itemsize, item[0])))


def write(
    iteration_folder: Path, state: TrainingState, outline: Outline, tensors: Iterator[tuple[str, Tensor]]
) -> None:
    """`tensors` yields those of `outline`, which is `in_file_order`. One at a time is in memory."""
    folder = iteration_folder / FOLDER
    folder.mkdir()
    current: dict[str, Tensor] = {}

    def streamed(name: str) -> LazyTensor:
        def fill(out: Tensor, start: Index) -> None:
            if name not in current:
                current.clear()
                current.update([next(tensors)])
            out.copy_(current[name][start[0] : start[0] + len(out)])

        return View(*outline[name], fill)

    write_safetensors(folder / _TENSORS, {name: streamed(name) for name in outline})
    replicas = [torch.from_numpy(np.frombuffer(each, np.uint8).copy()) for each in state.replicas]
    content = {"version": VERSION, "optimizer": state.optimizer and vars(state.optimizer), "replicas": replicas}
    (folder / _STATE).write_bytes(encode(content))


def read(iteration_folder: Path) -> tuple[TrainingState, Mapping[str, LazyTensor]]:
    folder = iteration_folder / FOLDER
    if not folder.is_dir():
        return TrainingState(None, []), {}
    with parsing(folder / _STATE):
        content = decode((folder / _STATE).read_bytes())
        checks.format_version(folder / _STATE, content["version"], VERSION)
        optimizer = content["optimizer"] and OptimizerState(**content["optimizer"])
        replicas = [each.numpy().tobytes() for each in content["replicas"]]
    return TrainingState(optimizer, replicas), open_safetensors(folder / _TENSORS)


def encode(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def decode(data: bytes, classes: Sequence[Any] = ()) -> Any:
    """Tensors, plain Python values, and instances of `classes`. Any other object is refused before it is built."""
    try:
        # Leaving the block takes its classes off torch's list, so it gets none that were there before.
        with torch.serialization.safe_globals(list({*classes} - {*torch.serialization.get_safe_globals()})):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise CheckpointError(f"It holds a {found[1]}, and megaroll runs no code from a checkpoint.") from error
        raise


def encode_checked(what: str, value: object, classes: Sequence[Any] = ()) -> bytes:
    """A value that could not be read again is refused now, and not when the run is to resume."""
    try:
        decode(data := encode(value), classes)
    except Exception as error:
        raise InvalidInputError(
            f"{what} cannot be saved ({one_line(error)}); use only tensors and plain Python values in it."
        ) from error
    return data
