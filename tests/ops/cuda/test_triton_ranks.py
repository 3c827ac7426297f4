"""Several ranks: over NCCL on as many GPUs, or over gloo on the interpreter."""

import json
import time
from dataclasses import replace

import pytest
import torch
from support import command, cuda_ranks
from support.triton_interpreter import INTERPRETING

from megaroll.models.architecture import Experts

pytest.importorskip("triton")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs")]


@pytest.fixture(scope="module")
def jobs(tiny):
    dense = str(tiny("qwen3", num_key_value_heads=1))  # at TP 2, both ranks hold the one query group
    sparse = str(tiny("mixtral", num_hidden_layers=1, num_experts_per_tok=3))
    return [
        {"folder": dense, "tensor_parallel": 2},
        {"folder": dense, "pipeline_parallel": 2},
        {"folder": sparse, "tensor_parallel": 2, "scatters": True},
        {"folder": str(tiny(num_hidden_layers=1)), "tensor_parallel": 2, "filters": True},
        {"folder": sparse, "expert_parallel": 2, "ep_graphs": False},
        {"folder": sparse, "expert_parallel": 2, "ep_graphs": False, "ep_gathers": False},
        {"folder": sparse, "expert_parallel": 2},
    ]


@pytest.fixture(scope="module")
def launched(device, jobs, tmp_path_factory):
    return launch(device, 2, jobs, tmp_path_factory.mktemp("ranks"))


def launch(device, world, jobs, folder):
    if device.type == "cuda" and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    deadline = time.monotonic() + command.TIMEOUT
    method = "fork" if INTERPRETING else "spawn"  # a fork need not import again, but cannot use CUDA
    arguments = (world, jobs, folder)
    ranks = torch.multiprocessing.start_processes(cuda_ranks.main, arguments, world, join=False, start_method=method)
    try:
        while not ranks.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in ranks.processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]


def test_layouts_give_the_bits_of_one_process(launched, jobs):
    assert_bits_of_one_process(launched, jobs)


@pytest.mark.slow
def test_four_ranks_give_the_bits_of_one_process(device, tiny, tmp_path):
    sparse, plain = str(tiny("qwen3_moe")), str(tiny(num_hidden_layers=1))
    experts = Experts(num_experts=4, topk=3, ffn_hidden_size=16, layers=(0,))
    biased = {"experts": experts, "add_bias_linear": True}
    shared = {"experts": replace(experts, shared_ffn_hidden_size=16, shared_gate=True)}
    jobs = [
        {"folder": plain, "changes": biased, "tensor_parallel": 2, "expert_parallel": 2},
        {"folder": plain, "changes": shared, "tensor_parallel": 2, "scatters": True},
        {"folder": plain, "changes": shared, "expert_parallel": 2},
        {"folder": str(tiny("gpt2")), "tensor_parallel": 4, "scatters": True},
        {"folder": sparse, "tensor_parallel": 4},
        {"folder": sparse, "tensor_parallel": 2, "expert_parallel": 2, "scatters": True},
        {"folder": sparse, "pipeline_parallel": 2, "expert_parallel": 2},
        {"folder": sparse, "expert_parallel": 4},
        {"folder": plain, "changes": shared, "expert_parallel": 4, "ep_graphs": False},
        {"folder": plain, "changes": biased, "expert_parallel": 4, "ep_graphs": False},
        {"folder": plain, "changes": biased, "tensor_parallel": 2, "expert_parallel": 2, "ep_graphs": False},
        {"folder": plain, "tensor_parallel": 4, "filters": True},
    ]
    assert_bits_of_one_process(launch(device, 4, jobs, tmp_path), jobs)


@pytest.mark.slow
def test_so_do_ranks_whose_experts_cut_across_the_tree(device, tiny, tmp_path):
    experts = Experts(num_experts=6, topk=4, ffn_hidden_size=16, layers=(0,), shared_ffn_hidden_size=16)
    job = {"folder": str(tiny(num_hidden_layers=1)), "changes": {"experts": experts}, "expert_parallel": 3}
    jobs = [job, job | {"ep_graphs": False}]
    assert_bits_of_one_process(launch(device, 3, jobs, tmp_path), jobs)


def assert_bits_of_one_process(launched, jobs):
    models = [{name: job.get(name) for name in ("folder", "changes", "filters")} for job in jobs]
    alone = {name: cuda_ranks.run(**model) for name, model in {str(model): model for model in models}.items()}
    assert all(error is None for results, _ in alone.values() for *_, error, _ in results)
    for found in launched:
        assert found["layouts"] == [alone[str(model)] for model in models]


def test_ranks_wake_and_capture_together(launched):
    for found in (each["uneven"] for each in launched):
        assert "No room" in found["error"] and found["same"] and found["captures"] == 1
