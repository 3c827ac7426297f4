"""Where the patches of some frames lie in one pass of a native-resolution tower."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megaroll.models.architecture import NativeVision


class PatchLayout(NamedTuple):
    """A token's patches are adjacent, and so are a window's tokens, and a frame's windows."""

    order: np.ndarray  # [tokens]: where each lies if the frames are read row by row
    places: np.ndarray  # [patches, (row, column)], within the frame
    sizes: np.ndarray  # [patches, (rows, columns)], of the frame
    frame_lengths: np.ndarray  # in patches
    window_lengths: np.ndarray


def patch_layout(vision: NativeVision, grids: Sequence[tuple[int, int]]) -> PatchLayout:
    """`grids` are the rows and columns of each frame's tokens."""
    side = vision.merge_size
    within = np.stack(np.divmod(np.arange(side**2), side), axis=1)
    orders, places, windows = [], [], []
    first = 0
    for rows, columns in grids:
        tokens = np.stack(np.divmod(np.arange(rows * columns), columns), axis=1)
        window = tokens // (vision.window or max(rows, columns)) @ (columns, 1)
        order = np.argsort(window, kind="stable")
        orders.append(first + order)
        places.append((tokens[order, None] * side + within).reshape(-1, 2))
        windows.append(np.unique(window, return_counts=True)[1] * side**2)
        first += len(order)
    lengths = np.array([len(each) for each in places])
    sizes = (np.array(grids) * side).repeat(lengths, axis=0)
    return PatchLayout(np.concatenate(orders), np.concatenate(places), sizes, lengths, np.concatenate(windows))


def bilinear_taps(layout: PatchLayout, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A square table stretched over each frame, corner to corner: its [4, patches] rows, and their weights."""
    at = (layout.places * (side - 1)).astype(np.float32) / np.maximum(layout.sizes - 1, 1).astype(np.float32)
    low = np.floor(at)
    rows, columns = np.minimum([low, low + 1], side - 1).astype(np.int64).transpose(2, 0, 1)
    down, across = np.stack([1 - (at - low), at - low]).transpose(2, 0, 1)
    return (rows[:, None] * side + columns).reshape(4, -1), (down[:, None] * across).reshape(4, -1)
