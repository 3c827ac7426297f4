import functools

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a random model that transformers built. Treat it as read-only."""
    from support.tiny_hf import save_tiny

    @functools.cache
    def folder(family="llama", **config):
        return save_tiny(family, tmp_path_factory.mktemp(family), **config)

    return folder
