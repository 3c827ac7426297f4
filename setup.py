"""Maps the top-level folders into the one `megaroll` package, and builds the CPU kernels."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

LAYERS = ["engines", "controllers", "checkpoints", "models", "ops", "base"]
FOLDERS = {"megaroll": "toolkit"} | {f"megaroll.{name}": name for name in LAYERS}

# Apple's compiler ships no OpenMP; the kernels then run on one thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]

kernels = Extension(
    "megaroll.ops._kernels",
    sources=sorted(str(path) for path in Path("ops/csrc").glob("*.cpp")),
    depends=sorted(str(path) for path in Path("ops/csrc").glob("*.h")),
    # Every fused multiply-add is spelled out; one that the compiler added would change bits.
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", *OPENMP],
    extra_link_args=OPENMP,
    language="c++",
)

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{sub}" for package, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
    ext_modules=[kernels],
)
