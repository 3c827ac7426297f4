"""Times ranks that divide this machine's cores, beside one process that has them all.

    scripts/benchmark ranks
    MEGAROLL_SHARED_MEMORY=0 scripts/benchmark ranks      # over gloo

The model is a random bfloat16 Llama, or for `--parallel expert` a Qwen3-MoE. Keep the machine idle meanwhile.
"""

import argparse
import multiprocessing
import os
import random
import socket
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.experts import VOCAB_SIZE, tokens_per_second
from benchmarks.workloads import STANDARD, Prompts, Workload
from megaroll import load
from megaroll.base import machine

Timer = Callable[[Workload, Prompts], float]  # gives tokens a second


def write_model(folder: str, args: argparse.Namespace) -> None:
    sizes = {
        "num_hidden_layers": args.layers,
        "hidden_size": args.width,
        "num_attention_heads": args.width // 64,
        "num_key_value_heads": max(1, args.width // 128),
        "vocab_size": VOCAB_SIZE,
    }
    if args.parallel == "expert":
        routed = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": args.mlp_width // 4}
        config = AutoConfig.for_model("qwen3_moe", **sizes, **routed)
    else:
        config = AutoConfig.for_model("llama", **sizes, intermediate_size=args.mlp_width)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def run_rank(folder: str, layout: dict[str, int], environment: dict[str, str], orders: Connection) -> None:
    os.environ.update(environment)
    orders.poll(None)  # the model is written by then
    with load(folder, device="cpu", speculation=False, **layout) as engine:
        while (order := orders.recv()) is not None:
            orders.send(tokens_per_second(engine, *order))


@contextmanager
def started_ranks(folder: str, parallel: str, count: int) -> Iterator[Timer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    context = multiprocessing.get_context("fork")  # which saves the imports; nothing has computed yet
    pipes = []
    ranks = []
    for rank in map(str, range(count)):
        ours, theirs = context.Pipe()
        arguments = folder, {f"{parallel}_parallel": count}, shared | {"RANK": rank, "LOCAL_RANK": rank}, theirs
        ranks.append(context.Process(target=run_rank, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)

    def time(workload: Workload, prompts: Prompts) -> float:
        for pipe in pipes:
            pipe.send((workload, prompts))
        return min([pipe.recv() for pipe in pipes])

    yield time
    for pipe in pipes:
        pipe.send(None)
    for process in ranks:
        process.join()


def compare(timers: dict[str, Timer], workload: Workload, runs: int) -> None:
    rng = random.Random(0)
    for time in timers.values():
        time(workload.warm_up(), workload.warm_up().draw_prompts(rng, VOCAB_SIZE))
    speeds: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(runs):
        prompts = workload.draw_prompts(rng, VOCAB_SIZE)
        for name, time in timers.items():
            speeds[name].append(time(workload, prompts))
    figures = ", ".join(
        f"{name} {statistics.median(each):,.0f} ({min(each):,.0f}-{max(each):,.0f})" for name, each in speeds.items()
    )
    ranks, alone = map(statistics.median, speeds.values())
    print(f"{workload.name}: {figures} tokens a second; ratio {ranks / alone:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark ranks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default in {"ranks": 2, "layers": 28, "width": 512, "mlp-width": 2048, "runs": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--parallel", choices=["tensor", "pipeline", "expert"], default="tensor")
    parser.add_argument("--workloads", nargs="+", choices=[each.name for each in STANDARD], default=["single", "batch"])
    args = parser.parse_args()
    if not 2 <= args.ranks <= machine.usable_cores():
        parser.error(f"--ranks must be from 2 to the number of cores, which is {machine.usable_cores()}")
    os.environ.pop("OMP_NUM_THREADS", None)  # so that each rank takes its whole share
    num_threads = machine.usable_cores() // args.ranks * args.ranks
    with tempfile.TemporaryDirectory() as folder, started_ranks(folder, args.parallel, args.ranks) as on_ranks:
        write_model(folder, args)
        engine = load(folder, device="cpu", speculation=False, num_threads=num_threads)
        timers: dict[str, Timer] = {
            f"{args.ranks} ranks": on_ranks,
            "one process": lambda workload, prompts: tokens_per_second(engine, workload, prompts),
        }
        for chosen in STANDARD:
            if chosen.name in args.workloads:
                compare(timers, chosen, args.runs)
