"""The memory that work on meta tensors would take on a device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ledger(TorchDispatchMode):
    """The bytes of the new tensors that are alive, whoever holds them. Meta tensors refuse to be read by the host."""

    def __init__(self):
        super().__init__()
        self.bytes = self.peak = self.operations = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        self.operations += not op.is_view
        for storage in _storages(out):
            if id(storage) not in given:
                given.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return out

    def _add(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)


def _storages(values):
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return [
        each.untyped_storage() for each in tensors if each.is_meta and not (each.is_sparse or each._is_zerotensor())
    ]
