"""Parts of an RL loop on the CPU: concurrent environments, and master weights at a small learning rate."""

import argparse
import asyncio
import time

import torch

import megaroll
from megaroll import SamplingParams, rl


def environments(source: str) -> None:
    async def awaited(_: rl.Sample) -> None:
        await asyncio.sleep(1)

    def plain(_: rl.Sample) -> None:
        time.sleep(1)

    params = SamplingParams(n=8, max_tokens=1)
    with megaroll.load(source, device="cpu") as engine:
        rl.rollout(engine, ["Hello"], sampling_params=params)  # warms up
        for name, environment, threads in (("async", awaited, None), ("8 threads", plain, 8), ("plain", plain, None)):
            start = time.perf_counter()
            rl.rollout(engine, ["Hello"], sampling_params=params, environment=environment, environment_threads=threads)
            print(f"8 calls of 1 s, {name}: {time.perf_counter() - start:.2f} s")


def small_steps(source: str, rate: float, steps: int) -> None:
    """On the first layer, with one fixed gradient, so that every step pushes a weight the same way."""
    for name, dtype, masters in (
        ("float32", "float32", False),
        ("bfloat16", "bfloat16", True),
        ("bfloat16 with master_weights=False", "bfloat16", False),
    ):
        model = rl.training_model(source, dtype=dtype, device="cpu", master_weights=masters)
        parameters = list(model.decoder.layers[0].parameters())
        before = torch.cat([each.detach().flatten() for each in parameters]).bfloat16()
        optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0)
        torch.manual_seed(0)
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape).bfloat16().to(parameter.dtype)
        for _ in range(steps):
            optimizer.step()
        after = torch.cat([each.detach().flatten() for each in parameters]).bfloat16()
        print(f"{steps} steps of {rate:g}, {name}: {(after != before).float().mean():.1%} of weights moved in bfloat16")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark loop", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    environments(args.model)
    small_steps(args.model, args.lr, args.steps)


if __name__ == "__main__":
    main()
