"""The process groups of a layout. They are ours alone: Megatron's global parallel state is never touched."""

from datetime import timedelta

import numpy as np
import torch.distributed as dist

from megaroll.base.errors import LayoutError
from megaroll.base.options import Layout
from megaroll.models.compat import ProcessGroupCollection
from megaroll.models.parallel.collectives import Group

# In a CUDA graph, each rank of an EP group has room for the tokens of all. Beyond these, the step runs without one.
GATHERED_TOKENS = 4096
GATHERED_BYTES = 4 << 30  # the most that such room may take in a step without a graph


def check_world(layout: Layout) -> None:
    world = dist.get_world_size() if dist.is_initialized() else 1
    if world % layout.num_ranks:
        raise LayoutError(
            f"{layout} needs a multiple of {layout.num_ranks} ranks, but the world size is {world}; "
            f"start it with `torchrun --nproc-per-node {layout.num_ranks}`, or change the layout."
        )


def new_groups(
    layout: Layout, backend: str, timeout: timedelta | None = None
) -> tuple[ProcessGroupCollection, list[dist.ProcessGroup]]:
    """Megatron's groups for `layout`, and those of them to destroy afterwards. All ranks must call.

    A process outside torch.distributed gets no groups at all, and stays free to join one later.
    """
    made: dict[tuple[tuple[int, ...], ...], Group] = {}

    def along(*axes: int) -> Group:
        if not dist.is_initialized():
            return None
        shape = (layout.pipeline_parallel, -1, layout.expert_parallel, layout.tensor_parallel)  # Megatron's order
        grid = np.arange(dist.get_world_size()).reshape(shape)
        size = int(np.prod([grid.shape[axis] for axis in axes]))
        members = tuple(map(tuple, np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()))
        if members not in made:
            subgroups = [list(ranks) for ranks in members]
            made[members], _ = dist.new_subgroups_by_enumeration(subgroups, timeout, backend)
        return made[members]

    pp, dp, ep, tp = range(4)
    groups = ProcessGroupCollection()
    groups.tp = groups.expt_tp = groups.tp_cp = along(tp)
    groups.pp = along(pp)
    groups.ep = along(ep)
    groups.cp = along()
    groups.dp = groups.dp_cp = along(dp, ep)
    groups.expt_dp = along(dp)
    groups.tp_ep = along(ep, tp)
    groups.tp_dp_cp = along(dp, ep, tp)
    groups.embd = None  # each end of the pipeline reads a tied table for itself
    return groups, [group for group in made.values() if group is not None]
