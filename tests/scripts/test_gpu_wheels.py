"""`scripts/gpu-wheels` with the real pip, on a folder of empty wheels in place of an index."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.paths import ROOT

PYPROJECT = """
build-system.requires = ["setuptools>=77"]
project.dependencies = ["torch>=2.11", "megatron-core>=0.16", "llguidance>=1.9", "newcomer<2"]
"""


def write_wheel(folder, name, version, tag="py3-none-any", requires=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a recent bash")
@pytest.mark.heavy
def test_it_gathers_what_the_project_requires_whatever_its_tag(tmp_path):
    index, scripts = tmp_path / "index", tmp_path / "scripts"
    index.mkdir()
    scripts.mkdir()
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    for name in ("setuptools", "pytest", "pytest_xdist", "pydantic", "torch", "sympy", "newcomer"):
        write_wheel(index, name, "99")
    write_wheel(index, "newcomer", "1", requires="Requires-Dist: sympy\n")
    write_wheel(index, "megatron_core", "99", requires="Requires-Dist: torch\n")
    write_wheel(index, "llguidance", "1.6.1", "cp39-abi3-manylinux_2_17_x86_64")
    write_wheel(index, "llguidance", "1.9.0", "cp39-abi3-manylinux_2_31_x86_64")
    variables = {"PYTHON": sys.executable, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    subprocess.run([shutil.copy(ROOT / "scripts/gpu-wheels", scripts)], env=os.environ | variables, check=True)
    gathered = dict(path.name.split("-")[:2] for path in (tmp_path / ".whl").iterdir())
    assert (gathered["llguidance"], gathered["newcomer"], gathered["megatron_core"]) == ("1.9.0", "1", "99")
    assert not {"torch", "sympy"} & set(gathered)
