"""Sums across ranks."""

import sys

from support import command

FOUR_RANKS = """
import sys, torch, torch.distributed as dist
from megaroll.models.parallel import collectives

def check(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=4)
    for shape in [(3, 5), (600, 512), (601, 511)]:  # gathered; scattered; large, but not divisible
        a, b, c, d = parts = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
        assert torch.equal(collectives.add_across(parts[rank].clone(), dist.group.WORLD), (a + b) + (c + d))
    dist.barrier()

torch.multiprocessing.start_processes(check, nprocs=4, start_method="fork")
"""


def test_small_and_large_sums_follow_the_same_tree(tmp_path):
    result = command.run(sys.executable, "-c", FOUR_RANKS, tmp_path / "store", OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
