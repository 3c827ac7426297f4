import shutil

import pytest
from support.lora import save_peft
from support.server import serving

import megaroll


@pytest.fixture(scope="session")
def root(tiny, tmp_path_factory):
    """What control routes may read: the models `first` and `second`, and an `adapter` for them."""
    folder = tmp_path_factory.mktemp("root")
    shutil.copytree(tiny(), folder / "first")
    shutil.copytree(tiny(seed=1), folder / "second")
    save_peft(tiny(), folder / "adapter")
    return folder


@pytest.fixture(scope="session")
def shared_server(root):
    flags = ["--enable-control", "--control-root", root, "--lora", f"tuned={root / 'adapter'}"]
    with serving(root / "first", *flags, "--trainer-host", "127.0.0.1") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Every test leaves it as it found it, with all blocks free and no traceback in its log."""
    start = len(shared_server.log)
    yield shared_server
    shared_server.wait_until_idle()
    assert "Traceback" not in (log := shared_server.log[start:]), log


@pytest.fixture(scope="session")
def engine(root):
    with megaroll.load(root / "first", device="cpu", num_threads=1) as engine:
        yield engine


@pytest.fixture(scope="session")
def second_engine(root):
    with megaroll.load(root / "second", device="cpu", num_threads=1) as engine:
        yield engine
