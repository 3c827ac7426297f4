"""The processor, and its limits as `limits.c` measures them."""

import hashlib
import os
import platform
import subprocess
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.peers.roofline import Limits


def _cpu_field(*names: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


def processor() -> str:
    return _cpu_field("model name") or platform.machine()


def features() -> set[str]:
    return set(_cpu_field("flags", "Features").split())


def available_memory_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def fingerprint() -> str:
    """Differs between processors for which a compiler would write other code."""
    kind = [processor(), _cpu_field("cpu family"), _cpu_field("model", "CPU part"), *sorted(features())]
    return hashlib.sha256(repr(kind).encode()).hexdigest()[:12]


def compile_limits(cache: Path) -> Path:
    program = cache / f"limits-{fingerprint()}"
    native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    source = Path(__file__).with_name("limits.c")
    command = [
        os.environ.get("CC", "cc"),
        "-O2",
        native,
        "-ffp-contract=fast",
        "-fopenmp",
        str(source),
        "-o",
        str(program),
    ]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"Could not compile {source}; set CC to a C compiler with OpenMP.") from error
    return program


def measure_limits(program: Path, threads: int) -> Limits:
    return Limits(*map(float, subprocess.check_output([str(program), str(threads)]).split()))
