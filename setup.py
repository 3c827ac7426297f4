"""Maps the top-level folders into the one `megaroll` package, and builds the CPU kernels."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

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


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        """Name a missing tool in one line, where the compiler's own failure would take a screen."""
        if sys.platform == "win32":
            raise PlatformError("megaroll does not run on Windows; install it under WSL.")
        compiler = self.compiler.compiler_cxx[0]
        if shutil.which(compiler) is None:
            raise PlatformError(
                f"megaroll needs a C++ compiler, and {compiler} was not found; install g++ or clang, or set CXX."
            )
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise PlatformError("megaroll needs Python's headers; install them (on Debian: python3-dev).")
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **settings: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **settings)[0], sources))

        self.compiler.compile = compile_side_by_side  # setuptools itself does so only for several extensions
        super().build_extensions()


setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{package}.{sub}" for package, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildKernels},
)
