"""`scripts/benchmark host`, which also builds the CUDA path's engine on float16 weights."""

import sys

import pytest
from support.command import ROOT, run


@pytest.mark.heavy
@pytest.mark.triton
def test_every_case_is_measured():
    done = run(sys.executable, "-m", "benchmarks.host", "--new-tokens", 16, PYTHONPATH=str(ROOT / "scripts"))
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("%") == 6
