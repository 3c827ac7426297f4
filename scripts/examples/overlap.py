"""Rollouts that overlap training: a second engine samples the next batch while the trainer learns from this one.

python scripts/examples/overlap.py [--sequential]

Each batch is one step off policy, and the loss corrects for that. Weights change only between batches, so
--sequential gives the same numbers, and shows the time that the overlap saves. It runs in one process.
"""

import argparse
import asyncio
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import megaroll
from megaroll import SamplingParams, rl

SAMPLED = SamplingParams(n=8, max_tokens=4)
MAX_RATIO = 2.0  # of truncated importance sampling


def sample_batch(engine: megaroll.TextEngine, step: int, args: argparse.Namespace) -> tuple[rl.Rollouts, torch.Tensor]:
    """The rollouts of one step, and their rewards."""
    rewards = torch.zeros(args.prompts, SAMPLED.n)

    async def grade(sample: rl.Sample) -> None:
        await asyncio.sleep(args.latency)  # where a real grader would run tests, or ask a judge
        largest = max(re.findall(r"\d+", sample.prompt), key=int)
        rewards[sample.prompt_index, sample.sample_index] = re.findall(r"\d+", sample.text)[:1] == [largest]

    generator = random.Random(step)
    triples = [generator.sample(range(10, 100), 3) for _ in range(args.prompts)]
    prompts = [f"The largest of the numbers {a}, {b} and {c} is" for a, b, c in triples]
    return rl.rollout(engine, prompts, sampling_params=SAMPLED, environment=grade, step=step), rewards


def update(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, rollouts: rl.Rollouts, rewards: torch.Tensor
) -> dict:
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens)
    values = torch.nn.utils.rnn.pad_sequence(values, batch_first=True).cpu()
    ratios = (values.detach() - rollouts.log_probs).exp()  # all of their distance from 1 is the one step's
    (-ratios.clamp(max=MAX_RATIO) * advantages.view(-1, 1) * values)[rollouts.mask].mean().backward()
    rl.finalize_grads(model)
    norm = rl.clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"reward": rewards.mean().item(), "max_ratio": ratios[rollouts.mask].max().item(), "norm": norm.item()}


def main(args: argparse.Namespace) -> None:
    model = rl.training_model(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    with megaroll.load(args.model, device=args.engine_device, random_seed=0) as engine, ThreadPoolExecutor(1) as pool:
        batch = sample_batch(engine, 0, args)
        for step in range(args.steps):
            start = time.perf_counter()
            following = pool.submit(sample_batch, engine, step + 1, args)
            if args.sequential:
                following.result()
            row = {"step": step, "sampled_at": batch[0].weight_versions.max().item()} | update(model, optimizer, *batch)
            batch = following.result()
            engine.update_weights(model)
            print(json.dumps(row | {"seconds": round(time.perf_counter() - start, 3)}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a hub name")
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps")
    parser.add_argument("--prompts", type=int, default=16, help="prompts a step")
    parser.add_argument("--lr", type=float, default=1e-5, help="learning rate")
    parser.add_argument("--latency", type=float, default=2.0, help="seconds that grading a sample takes")
    parser.add_argument("--engine-device", default="auto", help="such as cuda:1, to sample on a device of its own")
    parser.add_argument("--sequential", action="store_true", help="wait for each batch before training")
    main(parser.parse_args())
