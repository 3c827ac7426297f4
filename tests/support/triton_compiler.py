"""The stand-in for a GPU's driver, which `scripts/benchmark counts` uses too."""

import sys

from support.paths import ROOT

sys.path.insert(0, str(ROOT / "scripts"))

from benchmarks.compiler import GPUS, compiling_for

__all__ = ["GPUS", "compiling_for"]
