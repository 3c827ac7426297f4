"""Rank 0 of a named group, made by torch's own helper as RL trainers do it. Nothing of megaroll is imported here.

`whole_tensor_sender.py PORT NAME FIRST SECOND` broadcasts the tensors of one model, and dies amid those of the other.
"""

import os
import signal
import sys

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from transformers import AutoModelForCausalLM


def main(port, name, first, second):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    store, rank, size = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 2))
    group, _ = c10d._new_process_group_helper(
        size, rank, [], c10d.Backend("gloo"), dist.PrefixStore(name, store), name, timeout=dist.default_pg_timeout
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    whole, partial = (
        list(AutoModelForCausalLM.from_pretrained(each).state_dict().values()) for each in (first, second)
    )
    for tensor in whole + partial[:5]:
        dist.broadcast(tensor, 0, group)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
