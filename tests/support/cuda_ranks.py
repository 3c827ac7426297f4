"""What each of two ranks runs for tests/ops/cuda/test_triton_ranks.py."""

import json
import os
from unittest import mock

import torch.distributed as dist
from support.results import bits
from support.triton_interpreter import INTERPRETING

import megaroll


def load(folder, **layout):
    device = "cpu" if INTERPRETING else "cuda"
    return megaroll.load(folder, device=device, dtype="bfloat16", kv_cache_tokens=256, **layout)


def run(folder, **layout):
    params = megaroll.SamplingParams(seed=0, max_tokens=2 if INTERPRETING else 40, ignore_eos=True)
    with load(folder, **layout) as engine:
        return bits(engine.generate([[1, 2], [4]], sampling_params=params))


def uneven(folder, rank, captures):
    """On rank 1 alone, a weight moves and the memory for waking is gone."""
    from megaroll.ops.cuda.cache import PagedCache

    found, params = {"error": None}, megaroll.SamplingParams.greedy(max_tokens=1)
    with load(folder, tensor_parallel=2) as engine:
        before = bits(engine.generate([[1]], sampling_params=params))
        engine.sleep()
        if rank:
            weight = engine.model.decoder.final_layernorm.weight
            weight.data = weight.data.clone()
        no_room = megaroll.MegarollError("No room.") if rank else None
        try:
            with mock.patch.object(PagedCache, "allocate", side_effect=no_room):
                engine.wake()
        except megaroll.MegarollError as error:
            found["error"] = str(error)
        engine.wake()
        captures.clear()
        found["same"] = bits(engine.generate([[1]], sampling_params=params)) == before
    return found | {"captures": len(captures)}


def main(rank, jobs, folder):
    from megaroll.ops.cuda.runtime import Recorder

    os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    # The stand-in for graphs cannot replay collectives.
    captures, record = [], (lambda _, function: function) if INTERPRETING else Recorder.record
    Recorder.record = lambda *args: captures.append(1) or record(*args)
    results = {"layouts": [run(**job) for job in jobs], "uneven": uneven(jobs[-1]["folder"], rank, captures)}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
