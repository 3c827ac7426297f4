"""What the ranks of test_shared_memory.py run."""

import gc
import os
import random
import re
import resource
import signal
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from support.new_blocks import build, engine_of, with_random_tensors
from support.results import bits

import megaroll
from megaroll import SamplingParams, rl
from megaroll.base import machine
from megaroll.models.parallel import host
from megaroll.models.parallel.collectives import tree_sum
from megaroll.models.parallel.ranks import MODEL_INPUT, Ranks
from megaroll.ops import native
from megaroll.ops.program import Program, Rows

PARAMS = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, prompt_logprobs=True)
# With 65,536 floats a slot: less than a vector; too few for a second thread; one chunk; several, cut within rows.
SHAPES = [(1, 3), (7, 100), (33, 1001), (3, 70_001)]
LONGER_THAN_A_NATIVE_WAIT = 0.15


@contextmanager
def linked():
    with closing(Ranks()) as ranks:
        group = dist.new_group()
        ranks.locate(SimpleNamespace(tp=group), [group])
        yield ranks, ranks.shared_memory.link_for(group)


@contextmanager
def without_gloo():
    names = ("all_reduce", "all_gather", "all_to_all_single", "isend", "recv")
    with mock.patch.multiple(dist, **dict.fromkeys(names)):
        yield


def segments():
    """Those that this process has mapped or open."""
    files = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
    return set(re.findall(r"memfd:megaroll-\w+", " ".join([*files, Path("/proc/self/maps").read_text()])))


def segments_left():
    gc.collect()
    return segments()


def wrong_collectives():
    """The cases that differ from torch's results. In half of them a rank is so late that the program must resume."""
    wrong = []
    with linked() as (ranks, link):
        for number, (rows, width) in enumerate(SHAPES * 2):
            generator = torch.Generator().manual_seed(number)
            *parts, residual, biases = torch.randn(link.size + 2, rows, width, generator=generator)
            ours = parts[ranks.me].clone()
            gathered = torch.empty(rows, link.size * width)
            out = residual.clone()
            program = Program()
            link.all_reduce(program, Rows(rows), ours, out, biases[0], out)
            link.all_gather(program, Rows(rows), ours, gathered)
            link.all_reduce(program, Rows(rows), ours, ours)
            if number >= len(SHAPES) and ranks.me == number % link.size:
                time.sleep(LONGER_THAN_A_NATIVE_WAIT)
            with native.using_threads(1 + (number + ranks.me) % 3):
                program.run()
            total = tree_sum(parts)
            expected = total, residual + (total + biases[0]), torch.cat(parts, 1)
            if not all(map(torch.equal, (ours, out, gathered), expected)):
                wrong.append((number, rows, width))
    return wrong


def sum_of_unequal_sizes():
    with linked() as (ranks, link):
        x = torch.ones(2, 4)
        program = Program()
        link.all_reduce(program, Rows(1 + ranks.me), x, x)
        try:
            program.run()
        except RuntimeError as error:
            return str(error)


def messages_arrive_in_order():
    """More than there are slots, and some too long for one."""
    messages = [random.Random(length).randbytes(length) for length in (0, 5, 300_000, 7, 262_000, 262_144, 1, 2)]
    with linked() as (ranks, _):
        if ranks.me == 0:
            for message in messages:
                ranks.send(message, [1], MODEL_INPUT)
        arrived = ranks.me == 0 or [ranks.receive(0, MODEL_INPUT) for _ in messages] == messages
        return ranks.exchange(ranks.world, arrived)


def waits_that_rank_1_never_ends():
    """On rank 0, for a message and in a program: what Ctrl-C gave, and the share of the time that was on a CPU."""
    outcomes = []
    for in_program in (False, True):
        with linked() as (ranks, link):
            x = torch.ones(64, 512)
            program = Program()
            link.all_reduce(program, Rows(len(x)), x, x)
            if ranks.me == 0:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                threading.Timer(0.8, os.kill, (os.getpid(), signal.SIGINT)).start()
                start = time.monotonic(), time.process_time()
                try:
                    with native.using_threads(2):
                        program.run() if in_program else ranks.exchange(ranks.world, None)
                except KeyboardInterrupt:
                    outcomes.append((time.process_time() - start[1]) / (time.monotonic() - start[0]) < 0.5)
            dist.barrier()
    return outcomes


def generate(folder, layout, setting="shared"):
    """The results, and whether this rank had a segment."""
    me = dist.get_rank() if dist.is_initialized() else 0
    with ExitStack() as stack:
        if setting == "off" and me == 1:
            stack.enter_context(mock.patch.dict(os.environ, MEGAROLL_SHARED_MEMORY="0"))
        elif setting == "no room" and me == 0:
            stack.callback(
                resource.setrlimit, resource.RLIMIT_FSIZE, before := resource.getrlimit(resource.RLIMIT_FSIZE)
            )
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, before[1]))
        elif setting == "forbidden" and me == 1:  # as for another user's process
            stack.enter_context(mock.patch.object(host.Segment, "open", side_effect=PermissionError("denied")))
        elif setting == "two hosts":
            stack.enter_context(mock.patch.object(host, "host_id", lambda: f"host {me // 2}"))
        earlier = segments()
        engine = stack.enter_context(megaroll.load(folder, kv_cache_tokens=512, **layout))
        has_segment = bool(segments() - earlier)
        with without_gloo() if setting == "shared" else ExitStack():
            found = bits(engine.generate([[1, 2, 3], [4] * 40, [5]], sampling_params=PARAMS))
    return found, has_segment


def random_experts(folder, seed, changes, layout):
    checkpoint, _ = with_random_tensors(folder, seed, **changes)
    model = build(checkpoint, dtype=None, **layout)
    rng = random.Random(seed)
    # Unequal loads: a replica's steps outgrow the other's, and then it has none while the other goes on.
    prompts = [rng.choices(range(300), k=length) for length in (2, 240, 1, 200)]
    params = [SamplingParams(max_tokens=count, seed=1, ignore_eos=True, prompt_logprobs=True) for count in (6, 2, 4, 1)]
    with closing(model.ranks), engine_of(model, num_threads=1 + seed % 2) as engine, without_gloo():
        return bits(engine.generate(prompts, sampling_params=params))


def cores_of(thread):
    try:
        return tuple(sorted(os.sched_getaffinity(thread)))
    except ProcessLookupError:  # it has ended since it was listed
        return None


def placement(folder, how):
    """The processors of this process's threads, and its share of the cores: before, with an engine, and after."""

    def state():
        return {cores for each in psutil.Process().threads() if (cores := cores_of(each.id))}, machine.cores_per_rank()

    options = {"kv_cache_tokens": 64, "num_threads": machine.usable_cores() if how == "all threads" else None}
    everywhere = os.sched_getaffinity(0)
    if how == "by the user" and dist.get_rank() == 1:
        os.sched_setaffinity(0, {min(everywhere)})
    before = state()
    with mock.patch.dict(
        os.environ, {"off": {"MEGAROLL_PIN_RANKS": "0"}, "OpenMP": {"OMP_PLACES": "cores"}}.get(how, {})
    ):
        if how == "attach":
            engine = megaroll.attach(rl.training_model(folder, tensor_parallel=2), **options)
        else:
            engine = megaroll.load(folder, tensor_parallel=2, **options)
    with engine:
        during = state()
    after = state()
    os.sched_setaffinity(0, everywhere)
    return before, during, after
