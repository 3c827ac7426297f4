"""Brings Triton's interpreter closer to a GPU, and stands in for CUDA graphs there."""

import dataclasses
import gc
import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from support.paths import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ENVIRONMENT = {"TRITON_INTERPRET": "1", "MEGAROLL_KERNELS": "triton"}
INTERPRETING = all(os.environ.get(name) == value for name, value in ENVIRONMENT.items())


def install():
    """For the rest of this process.

    As it comes, the interpreter multiplies bfloat16 as integers, truncates where a GPU rounds, and leaves the order
    of a product's sum to BLAS.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    sys.path.insert(0, str(ROOT / "scripts"))
    from benchmarks.interpreter import allow_new_numpy

    allow_new_numpy()
    builder, plain_cast = interpreter.interpreter_builder, interpreter.InterpreterBuilder.cast_impl

    def floats(handle):
        return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype == tl.bfloat16 else handle.data

    def cast(self, source, to):
        if source.dtype == tl.bfloat16:
            return interpreter.TensorHandle(floats(source), tl.float32)
        if to.scalar == tl.bfloat16:
            bits = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
        return plain_cast(self, source, to)

    def dot(self, a, b, sums, *_):
        """As tensor cores do: 16 products at a time join the float32 sum."""
        left, right, total = floats(a).astype(np.float64), floats(b).astype(np.float64), sums.data
        for first in range(0, len(right), 16):
            total = (total + left[:, first : first + 16] @ right[first : first + 16]).astype(np.float32)
        return interpreter.TensorHandle(total, tl.float32)

    interpreter.InterpreterBuilder.cast_impl, interpreter.InterpreterBuilder.create_dot = cast, dot
    # For speed: no checks for integer overflow, and the language is patched once and not at every call.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    _remember_types(tl, interpreter)
    _promise_no_more_than_a_gpu(tl, interpreter)
    gc.freeze()  # or its many small objects have the collector search all that was imported, again and again
    np.seterr(all="ignore")


def _promise_no_more_than_a_gpu(tl, interpreter):
    """Programs run last to first, `/` is inexact, a claimed alignment must hold, and new memory is NaN."""
    builder = interpreter.InterpreterBuilder

    def set_program(self, *indexes):
        self.grid_idx = tuple(size - 1 - index for size, index in zip(self.grid_dim, indexes, strict=True))

    def divide(self, a, b):
        return self.binary_op(a, b, (lambda x, y: x * (1 / y)) if a.dtype == tl.float32 else np.divide)

    def multiple_of(x, factor):
        assert not (x.handle.data % factor).any(), f"not a multiple of {factor}"
        return x

    builder.set_grid_idx, builder.create_fdiv, tl.multiple_of = set_program, divide, multiple_of
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function also imports torch's compiler


def _remember_types(tl, interpreter):
    """The interpreter works out the same few types and shapes anew for every operation, in half of its time."""
    block, tensor, equal = tl.block_type.__init__, tl.tensor.__init__, tl.tuple.__eq__
    blocks, tensors, true = {}, {}, tl.constexpr(True)

    def new_block(self, element_ty, shape):
        if (key := (element_ty.name, *map(int, shape))) not in blocks:
            block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        self.__dict__.update(blocks[key])

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__.update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = new_block, new_tensor
    tl.tuple.__eq__ = lambda self, other: true if self.values == getattr(other, "values", other) else equal(self, other)
    same_type = tl.dtype.__eq__
    tl.dtype.__eq__ = lambda self, other: self is other or same_type(self, other)
    plain, dtypes = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda type: dtypes.get(type.name) or dtypes.setdefault(type.name, plain(type))


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot wait for the GPU"
        assert op is not torch.ops.aten.nonzero.default, "a capture cannot wait for the GPU"
        out = op(*args, **kwargs or {})

        def again():
            for old, new in zip(tree_leaves(out), tree_leaves(op(*args, **kwargs or {})), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return out


def record(_, function):
    """`runtime.Recorder.record` with a CUDA graph's rules: a replay runs the same operations on the same memory."""
    from triton.runtime.interpreter import InterpretedFunction

    from megaroll.ops.cuda import runtime

    tape, run = _Tape(), InterpretedFunction.run

    def noted(kernel, *args, **settings):
        tape.steps.append(lambda: run(kernel, *args, **settings))

    no_upload = mock.patch.object(runtime, "upload", side_effect=AssertionError("a replay would read freed memory"))
    with tape, mock.patch.object(InterpretedFunction, "run", noted), no_upload:
        result = function()

    def replay():
        for step in tape.steps:
            step()
        return result

    return replay
