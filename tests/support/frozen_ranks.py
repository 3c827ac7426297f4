"""What the ranks of tests/faults/test_frozen_ranks.py run. They load with the default timeout, and then shorten it."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist
from support.results import bits

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.models.stages.cpu import CpuStage

TIMEOUT_SECONDS = 4
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)


def load(folder, **options):
    engine = megaroll.load(folder, kv_cache_tokens=1024, **options)
    engine.model.ranks.heartbeat.timeout_seconds = TIMEOUT_SECONDS
    return engine


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def block(*_, **__):
    threading.Event().wait()


def before_next_step(action):
    forward = CpuStage.forward

    def hooked(*arguments):
        CpuStage.forward = forward
        action()
        return forward(*arguments)

    CpuStage.forward = hooked


def slow_but_alive(folder):
    """The results before and after a pause and a step that each outlast the timeout on rank 1."""
    with load(folder, tensor_parallel=2) as engine:
        before = bits(engine.generate([[1, 2]], sampling_params=PARAMS))
        if dist.get_rank() == 1:
            time.sleep(TIMEOUT_SECONDS + 2)
            before_next_step(lambda: time.sleep(TIMEOUT_SECONDS + 2))
        return before, bits(engine.generate([[1, 2]], sampling_params=PARAMS))


def traces_of_attach(folder):
    """The threads, signal handlers and process groups of a trainer: before `attach`, and after `close`."""
    model = rl.training_model(folder, tensor_parallel=2)

    def traces():
        names = sorted(thread.name for thread in threading.enumerate())
        handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
        return names, handlers, len(dist.distributed_c10d._world.pg_map)

    before = traces()
    with megaroll.attach(model, kv_cache_tokens=1024, timeout_seconds=900) as engine:
        engine.generate([[1, 2]], sampling_params=PARAMS)
        timeout_seconds = engine.model.ranks.heartbeat.timeout_seconds
    dist.barrier(model.pg_collection.tp)
    return before, traces(), timeout_seconds


def routes_after_the_followers_left(folder):
    """Leave a stream with a step in flight, once the other stages have closed. Returns a whole call's routes."""
    params = SamplingParams(n=2, seed=0, max_tokens=20, ignore_eos=True, routed_experts=True)
    stages = dist.get_world_size()
    with megaroll.load(folder, kv_cache_tokens=1024, pipeline_parallel=stages, speculation=False) as engine:
        routes = [result.routed_experts for result in engine.generate([[1], [2], [3]], sampling_params=params)]
        chunks = engine.stream([[1], [2], [3]], sampling_params=params)
        for _ in range(7):
            next(chunks)
        if dist.get_rank() > 0:
            chunks.close()
            engine.close()
        dist.barrier()
        chunks.close()
    return routes


def _stall(folder, reports, fault, culprit, options):
    """Each rank that gets an error saves it, and then stays, so that no other learns of the fault from its exit."""
    engine = load(folder, **options)
    me = dist.get_rank()
    if fault == "step after replica 0 left":
        dist.barrier()
        if me < 2:
            engine.close()
            block()
    if me == culprit and fault.startswith("step"):
        before_next_step(freeze)
    elif me == culprit and fault == "pause":
        freeze()
    elif me == culprit and fault == "tokenizer":
        engine.text_generation_controller.tokenize_text = block
    params = SamplingParams(max_tokens=4, logits_processor=block) if fault == "logits processor" else PARAMS
    try:
        if fault == "environment":
            rl.rollout(engine, [[1, 2]], sampling_params=params, environment=block)
        else:
            engine.generate(["a", "b", "c"], sampling_params=params)
        outcome = "no error"
    except MegarollError as error:
        outcome = f"{type(error).__name__}: {error}"
    engine.close()
    Path(reports, f"{me}.part").write_text(outcome)
    Path(reports, f"{me}.part").rename(Path(reports, f"{me}.txt"))
    block()


if __name__ == "__main__":
    _stall(*json.loads(sys.argv[1]))
