"""`stock_layouts.py JOBS.json`: four ranks of stock megatron-core load checkpoints and save them on other layouts.

A job has a `source` iteration, Megatron-LM `args` with the new layout, and a `dest` for `torch_dist/` and `legacy/`.
"""

import importlib
import json
import multiprocessing
import sys
from multiprocessing.connection import wait
from pathlib import Path

import stock_megatron as stock
import torch
import torch.distributed as dist
from megatron.core import parallel_state as state

WORLD = 4
SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def resave(source, args, dest):
    stages = []
    for stage in range(virtual) if (virtual := args.get("virtual_pipeline_model_parallel_size")) else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        first, last = state.is_pipeline_first_stage(**place), state.is_pipeline_last_stage(**place)
        stages.append(stock.build(args, seed=1, pre_process=first, post_process=last, vp_stage=stage))
    stock.load_dist(stages, source)
    stock.save_dist(stages, args, Path(dest, "torch_dist"))

    # Which ranks write a legacy file, and its folder's name, are as in Megatron-LM's save_checkpoint.
    name = f"mp_rank_{state.get_tensor_model_parallel_rank():02d}"
    if state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{state.get_pipeline_model_parallel_rank():03d}"
    if state.get_expert_model_parallel_world_size() > 1:
        name += f"_{state.get_expert_model_parallel_rank():03d}"
    if state.get_expert_data_parallel_rank() == 0:
        stock.save_legacy([stage.state_dict_for_save_checkpoint() for stage in stages], args, f"{dest}/legacy", 1, name)


def run_rank(rank, path):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{path}.store", WORLD), rank=rank, world_size=WORLD)
    for job in json.loads(Path(path).read_text()):
        with stock.on_cpu(**{name: job["args"][name] for name in SIZES if name in job["args"]}):
            resave(**job)
            dist.barrier()


if __name__ == "__main__":
    # Forking imports Megatron once, not four times. Compute nothing before it: torch's threads do not survive a fork.
    importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, sys.argv[1]), daemon=True) for rank in range(WORLD)]
    for process in ranks:
        process.start()
    while running := [process.sentinel for process in ranks if process.is_alive()]:
        if any(process.exitcode for process in ranks):
            break
        wait(running)
    sys.exit(any(process.exitcode != 0 for process in ranks))
