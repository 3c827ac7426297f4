"""Tests marked `gpu` run on a GPU. With none, test_without_gpu.py runs those that take `device` on the interpreter."""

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


@pytest.fixture(scope="session")
def gpu():
    return request_gpu()


def request_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda", 0)
