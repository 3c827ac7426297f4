"""Times a mixture of experts beside the dense model that has its active parameters.

    scripts/benchmark experts

Both are random bfloat16 Qwen3 models. Keep the machine idle meanwhile.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import STANDARD, Workload
from megaroll import SamplingParams, TextEngine, load

VOCAB_SIZE = 16384


def write_models(folder: Path, args: argparse.Namespace) -> None:
    shared = {
        "num_hidden_layers": args.layers,
        "hidden_size": args.width,
        "num_attention_heads": args.width // 64,
        "num_key_value_heads": max(1, args.width // 192),
        "head_dim": 64,
        "vocab_size": VOCAB_SIZE,
    }
    routed = {"num_experts": args.experts, "num_experts_per_tok": args.topk, "moe_intermediate_size": args.expert_width}
    configs = {
        "experts": AutoConfig.for_model("qwen3_moe", **shared, **routed),
        "dense": AutoConfig.for_model("qwen3", **shared, intermediate_size=args.topk * args.expert_width),
    }
    for name, config in configs.items():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)


def tokens_per_second(engine: TextEngine, workload: Workload, prompts: list[list[int]]) -> float:
    params = SamplingParams(
        n=workload.samples, max_tokens=workload.new_tokens, temperature=workload.temperature, ignore_eos=True
    )
    start = time.perf_counter()
    results = engine.generate(prompts, sampling_params=params)
    seconds = time.perf_counter() - start
    if error := next((result.error for result in results if result.error), None):
        raise SystemExit(error)
    return workload.counted_tokens / seconds


def compare(engines: dict[str, TextEngine], workload: Workload, runs: int) -> None:
    rng = random.Random(0)
    for engine in engines.values():
        tokens_per_second(engine, workload.warm_up(), workload.warm_up().draw_prompts(rng, VOCAB_SIZE))
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(runs):
        prompts = workload.draw_prompts(rng, VOCAB_SIZE)
        for name, engine in engines.items():
            speeds[name].append(tokens_per_second(engine, workload, prompts))
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    figures = ", ".join(
        f"{name} {medians[name]:,.0f} ({min(each):,.0f}-{max(each):,.0f})" for name, each in speeds.items()
    )
    print(f"{workload.name}: {figures} tokens a second; ratio {medians['experts'] / medians['dense']:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark experts", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, default in {"layers": 12, "width": 768, "experts": 64, "expert-width": 256, "topk": 8, "runs": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument(
        "--workloads", nargs="+", choices=[each.name for each in STANDARD], default=["single", "prefill"]
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder), args)
        loaded = {name: load(Path(folder, name), device="cpu", speculation=False) for name in ("experts", "dense")}
    for chosen in STANDARD:
        if chosen.name in args.workloads:
            compare(loaded, chosen, args.runs)
