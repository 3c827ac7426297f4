"""A speech model's codec.pth, read without running its code."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.files import parsing
from megaroll.checkpoints.huggingface.speech import without_buffers
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.pickles import load_archive
from megaroll.models.architecture import Speech
from megaroll.models.speech.codec import Codec

FILE = "codec.pth"
_TRAINED = "generator."  # a training run keeps the codec under this name, beside its discriminators


def open_codec(folder: Path) -> dict[str, LazyTensor]:
    with parsing(folder / FILE):
        stored = load_archive(folder / FILE)
        stored = stored.get("state_dict", stored)
        tensors = {name: value for name, value in stored.items() if isinstance(value, LazyTensor)}
        trained = {name.removeprefix(_TRAINED): value for name, value in tensors.items() if name.startswith(_TRAINED)}
        return without_buffers(trained or tensors)


def load_codec(folder: Path, tensors: Mapping[str, LazyTensor], speech: Speech, device: torch.device) -> Codec:
    """`tensors` are those that `open_codec` found in `folder`."""
    path = folder / FILE
    unread: dict[str, Callable[[], torch.Tensor]] = {name: each.read for name, each in tensors.items()}
    with parsing(path):
        try:
            codec = Codec(unread, device)
        except KeyError as error:
            raise CheckpointError(f"{path} lacks the tensor {error.args[0]}; use the model's own codec.") from None
        if unread:
            raise CheckpointError(f"{path} has the unknown tensor {min(unread)}; use the model's own codec.")
        sizes = codec.codebook_sizes
        if len(sizes) != speech.num_codebooks or not sizes[0] == max(sizes) == speech.codebook_size:
            raise CheckpointError(
                f"{path} has codebooks of sizes {sizes}, but the model makes {speech.num_codebooks} codes "
                f"below {speech.codebook_size}; use the model's own codec."
            )
        # The widths come from the tensors, so only a frame's way there and back shows that they fit together.
        next(codec.decode(codec.encode(np.zeros(1)), {}))
    return codec
