"""Where the repository is, and the reference data that may lie beside it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
FIXTURES = Path(os.environ.get("MEGAROLL_FIXTURES") or SHARED / "fixtures")  # checkpoints that other programs wrote


def needs(path):
    """A mark that skips a test where this reference data is absent."""
    return pytest.mark.skipif(not path.exists(), reason=f"needs the reference data in {path}")
