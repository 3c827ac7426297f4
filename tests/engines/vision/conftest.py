import functools

import pytest
from support import tiny_vlm


@pytest.fixture(scope="session")
def tiny_vlm_folder(tmp_path_factory):
    """`tiny_vlm_folder(kind, seed=0)`. Treat it as read-only."""
    return functools.cache(lambda kind, seed=0: tiny_vlm.save_tiny_vlm(kind, tmp_path_factory.mktemp(kind), seed))
