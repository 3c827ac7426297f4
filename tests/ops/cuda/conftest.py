"""Tests marked `gpu` run on a GPU. With none, test_without_gpu.py runs those that take `device` on the interpreter."""

import os

import pytest
import torch
from support import triton_interpreter
from support.triton_interpreter import INTERPRETING


@pytest.fixture(scope="session")
def device():
    if not INTERPRETING:
        return request_gpu()
    from megaroll.ops.cuda import runtime

    triton_interpreter.install()
    runtime.Recorder.record = triton_interpreter.record
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def usable_gpu():
    """After a bad memory access every CUDA call fails. The worker then ends, and xdist starts another for the rest."""
    yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="module")
def few_programs(device):
    """Interpreting takes time by the program, and the kernels cut their work less finely for one multiprocessor."""
    from megaroll.ops.cuda import products, runtime

    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETING:
            patch.setattr(runtime, "limits", lambda _: runtime.Limits(1, 1 << 20))
        products._choose_tile.cache_clear()
        yield
    products._choose_tile.cache_clear()


@pytest.fixture(scope="module")
def graphs_on_demand():
    """Each graph that an engine captures at its start compiles kernels, and most tests use two or three."""
    from megaroll.models.stages.cuda import CudaStage

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaStage, "warm_up", lambda _: None)
        yield


@pytest.fixture(scope="session")
def gpu():
    return request_gpu()


def request_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda", 0)
