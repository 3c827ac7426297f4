"""What each of four ranks of test_collectives.py runs."""

import torch
import torch.distributed as dist

from megaroll.models.parallel import collectives


def sum_follows_the_tree(shape):
    a, b, c, d = parts = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    return torch.equal(collectives.add_across(parts[dist.get_rank()].clone(), dist.group.WORLD), (a + b) + (c + d))
