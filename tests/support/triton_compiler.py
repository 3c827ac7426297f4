"""The stand-in for a GPU's driver, which `scripts/benchmark counts` uses too."""

import importlib
import pickle
import sys

import torch
from support.paths import ROOT

sys.path.insert(0, str(ROOT / "scripts"))

from benchmarks.compiler import GPUS, compiling_for

__all__ = ["GPUS", "compile_launches", "compiling_for"]


def compile_launches(folder):
    """Repeat, under `compiling_for`, those that `triton_interpreter` kept. A tensor is there as its dtype."""
    for path in folder.glob("*.pickle"):
        with path.open("rb") as file:
            while file.peek(1):
                module, name, values, settings = pickle.load(file)
                args = [torch.empty(1, dtype=x, device="meta") if isinstance(x, torch.dtype) else x for x in values]
                getattr(importlib.import_module(module), name)[(1,)](*args, **dict(settings))
