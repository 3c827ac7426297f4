"""The kernels' form of a Parameter that is being trained. A trainer and its engines share each packed copy."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megaroll.ops.backends import kernels_for
from megaroll.ops.checksums import checksums
from megaroll.ops.interface import UNROUNDED, Matrix, Operands


@dataclass
class _Entry:
    matrix: Matrix
    form: tuple[object, ...]  # while this stays the same, so can the matrix
    checksum: int | None = None  # of what it holds


_entries = WeakIdKeyDictionary()  # by weight, and then by operands: an engine may quantize where its trainer does not


def matrix_of(weight: Tensor, gated: bool, checksum: int | None = None, operands: Operands = UNROUNDED) -> Matrix:
    """A matrix with the values that `weight` has now. `checksum` is theirs, if the caller has it."""
    kernels, rows = kernels_for(weight.device), weight.detach().flatten(1)  # a convolution's has more axes
    if (view := kernels.wrap_matrix(rows, gated)) is not None:
        return view  # not kept here, where it would hold on to memory that the trainer has offloaded
    form = (weight.shape, weight.dtype, weight.device)
    entries = _entries.setdefault(weight, {})
    if (entry := entries.get(operands)) is None or entry.form != form:
        matrix = kernels.empty_matrix(rows.shape[0], rows.shape[1], weight.dtype, gated, operands)
        entry = entries[operands] = _Entry(matrix, form)
    checksum = checksums([weight])[0] if checksum is None else checksum
    if entry.checksum != checksum:
        entry.checksum = None  # in case the write is interrupted
        entry.matrix.write(0, rows)
        entry.checksum = checksum
    return entry.matrix


def forget(weight: Tensor) -> None:
    _entries.pop(weight, None)
