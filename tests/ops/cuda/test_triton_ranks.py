"""Two ranks: over NCCL on two GPUs, or over gloo on the interpreter."""

import json
import time

import pytest
import torch
from support import command, cuda_ranks
from support.triton_interpreter import INTERPRETING

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs")]


@pytest.fixture(scope="module")
def jobs(tiny):
    dense = str(tiny("qwen3", num_key_value_heads=1))  # at TP 2, both ranks hold the one query group
    sparse = str(tiny("mixtral", num_hidden_layers=1))
    layouts = [(dense, "tensor"), (dense, "pipeline"), (sparse, "tensor"), (sparse, "expert")]
    return [{"folder": folder, f"{kind}_parallel": 2} for folder, kind in layouts]


@pytest.fixture(scope="module")
def launched(device, jobs, tmp_path_factory):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, deadline = tmp_path_factory.mktemp("ranks"), time.monotonic() + command.TIMEOUT
    method = "fork" if INTERPRETING else "spawn"  # a fork need not import again, but cannot use CUDA
    ranks = torch.multiprocessing.start_processes(cuda_ranks.main, (jobs, folder), 2, join=False, start_method=method)
    try:
        while not ranks.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_layouts_give_the_bits_of_one_process(launched, jobs):
    alone = {folder: cuda_ranks.run(folder) for folder in {job["folder"] for job in jobs}}
    assert all(error is None for results in alone.values() for *_, error, _ in results)
    for found in launched:
        assert found["layouts"] == [alone[job["folder"]] for job in jobs]


def test_ranks_wake_and_capture_together(launched):
    for found in (each["uneven"] for each in launched):
        assert "No room" in found["error"] and found["same"] and found["captures"] == 1
