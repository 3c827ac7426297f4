"""What each rank runs for tests/ops/cuda/test_triton_ranks.py."""

import json
import os
from unittest import mock

import torch
import torch.distributed as dist
from support import new_blocks
from support.results import bits
from support.triton_interpreter import INTERPRETING

import megaroll
from megaroll.ops.backends import choose_device


def load(folder, changes=None, **layout):
    """`changes` are to the architecture, which then gets random weights."""
    device = choose_device("cpu" if INTERPRETING else "cuda")
    if changes is None:
        return megaroll.load(folder, device=device, dtype="bfloat16", kv_cache_tokens=256, **layout)
    checkpoint, _ = new_blocks.with_random_tensors(folder, **changes)
    return new_blocks.engine_of(new_blocks.build(checkpoint, device, torch.bfloat16, **layout))


def run(folder, scatters=False, ep_graphs=True, ep_gathers=True, filters=False, **layout):
    """With `scatters`, every sum over the ranks counts as large. A replica is idle in the last steps."""
    from megaroll.models.executors import cuda_experts
    from megaroll.models.parallel import cuda_collectives
    from megaroll.models.stages import cuda

    counts = (1, 3) if INTERPRETING else (30, 40)
    with (
        load(folder, **layout) as engine,
        mock.patch.object(cuda_collectives, "COLLECTIVE_BYTES", 0 if scatters else cuda_collectives.COLLECTIVE_BYTES),
        mock.patch.object(cuda, "GATHERED_TOKENS", cuda.GATHERED_TOKENS if ep_graphs else 0),
        mock.patch.object(cuda_experts, "GATHERED_BYTES", cuda_experts.GATHERED_BYTES if ep_gathers else 0),
    ):
        routes = engine.model.architecture.experts is not None
        params = [megaroll.SamplingParams(seed=0, max_tokens=n, ignore_eos=True, routed_experts=routes) for n in counts]
        results = sample_in_every_way(engine) if filters else engine.generate([[1, 2], [4]], sampling_params=params)
        return [bits(results), [result.routed_experts for result in results]]


def sample_in_every_way(engine):
    """Rows change ranks as sequences end. At TP 4, a rank has no row."""
    from megaroll.models.stages.cuda import CudaStage

    kinds = [
        {"max_tokens": 1, "top_k": 5, "top_logprobs": 2, "n": 2},
        {"max_tokens": 2, "frequency_penalty": 2.0, "logit_bias": {3: 20.0}, "logprobs_mode": "sampled"},
        {"max_tokens": 2, "top_p": 0.9, "structured_output": megaroll.Regex("[a-f]+")},
    ]
    params = [megaroll.SamplingParams(seed=index, **kind) for index, kind in enumerate(kinds)]
    with mock.patch.object(CudaStage, "logits", None if dist.is_initialized() else CudaStage.logits):  # no gathering
        results = engine.generate([[1], [4], [5]], sampling_params=params)
        engine._driver.loop.runner.sampler.max_rows = 2
        scored = megaroll.SamplingParams(seed=0, max_tokens=1, prompt_logprobs=True)
        return results + engine.generate([[7, 300, 2, 9]], sampling_params=scored)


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


def rehearsed(_, function):
    """The stand-in for graphs cannot replay collectives. This one at least runs them once more, as a capture does."""
    function()
    return function


def main(rank, world, jobs, folder):
    from megaroll.models.stages import cuda
    from megaroll.ops.cuda.runtime import Recorder

    cuda.MIN_SHARDED_ROWS = 2
    os.environ["LOCAL_RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    captures, record = [], rehearsed if INTERPRETING else Recorder.record
    Recorder.record = lambda *args: captures.append(1) or record(*args)
    results = {"layouts": [run(**job) for job in jobs]}
    if world == 2:
        results["uneven"] = uneven(jobs[-1]["folder"], rank, captures)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
