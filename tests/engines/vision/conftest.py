import functools

import pytest
from support import tiny_vlm
from support.tiny_qwen_vl import save_tiny_qwen_vl


@pytest.fixture(scope="session")
def tiny_vlm_folder(tmp_path_factory):
    """`tiny_vlm_folder(kind, seed=0)`. Treat it as read-only."""
    return functools.cache(lambda kind, seed=0: tiny_vlm.save_tiny_vlm(kind, tmp_path_factory.mktemp(kind), seed))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """`qwen(model_type, seed=0)`. Treat it as read-only."""
    return functools.cache(lambda kind, seed=0: save_tiny_qwen_vl(kind, tmp_path_factory.mktemp(kind), seed))
