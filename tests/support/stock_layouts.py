"""Ranks of stock megatron-core load a checkpoint and save it on another layout."""

from pathlib import Path

import torch.distributed as dist
from megatron.core import parallel_state as state
from support import stock_megatron as stock

SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


def resave(source, args, dest):
    """`source` is an iteration, `args` are Megatron-LM's with the new layout, and `dest` gets both formats."""
    with stock.on_cpu(**{name: args[name] for name in SIZES if name in args}):
        _resave(source, args, dest)
        dist.barrier()


def _resave(source, args, dest):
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
