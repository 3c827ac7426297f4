"""GRPO on SmolLM2: learn to name the largest of three numbers.

python scripts/examples/grpo.py --output grpo-run [--resume]
torchrun --nproc-per-node 2 scripts/examples/grpo.py --output grpo-run [--pp 2]
"""

import argparse
import itertools
import json
import random
import re
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist

import megaroll
from megaroll import SamplingParams, rl

SAMPLED = SamplingParams(n=8, max_tokens=4)


def question(numbers: tuple[int, ...]) -> str:
    return "The largest of the numbers {}, {} and {} is".format(*random.sample(numbers, 3))


def largest(prompt: str) -> str:
    return max(re.findall(r"\d+", prompt), key=int)


def reward(prompt: str, answer: str) -> float:
    return float(re.findall(r"\d+", answer)[:1] == [largest(prompt)])


def mean_over_ranks(values: list[float]) -> float:
    totals = torch.tensor([sum(values), len(values)], dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(totals)
    return round((totals[0] / totals[1]).item(), 4)


def update(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rollouts: rl.Rollouts) -> dict:
    rewards = torch.tensor([[reward(sample.prompt, sample.text) for sample in group] for group in rollouts.groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens)
    log_ratios = torch.nn.utils.rnn.pad_sequence(values, batch_first=True).cpu() - rollouts.log_probs
    # The ratios are exactly 1, so with one update a batch there is nothing to clip or correct.
    (-log_ratios.exp() * advantages.view(-1, 1))[rollouts.mask].mean().backward()
    rl.finalize_grads(model)
    rl.clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"reward": mean_over_ranks(rewards.flatten().tolist()), "mismatch": log_ratios.abs().max().item()}


def plot(log: list[dict], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    for key, label, style in (("reward", "training samples", "-"), ("unseen", "unseen prompts, greedy", "o-")):
        axes.plot(*zip(*((row["step"], row[key]) for row in log if key in row), strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="reward", ylim=(0, 1))
    axes.legend(loc="lower right")
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a new folder for checkpoints, log and plot")
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in --output")
    for name, default, meaning in (
        ("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a checkpoint or a hub name"),
        ("steps", 30, "optimizer steps"),
        ("prompts", 48, "prompts a step, for each replica"),
        ("unseen", 100, "prompts to evaluate on"),
        ("every", 6, "steps between evaluations and checkpoints"),
        ("lr", 1e-5, "learning rate"),
        ("tp", 1, "tensor-parallel ranks"),
        ("pp", 1, "pipeline stages"),
    ):
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args()
    for name in (name for name, value in vars(args).items() if type(value) is int and value < 1):
        parser.error(f"--{name}: must be 1 or more")
    # Before the ranks meet, so that none sees what the first has just written.
    if not args.resume and args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        parser.error(f"{args.output} already exists; pass --resume, or choose another --output.")
    return args


def main(args: argparse.Namespace) -> None:
    model = rl.training_model(args.model, tensor_parallel=args.tp, pipeline_parallel=args.pp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    done, _, log = rl.load_checkpoint(model, args.output, optimizer=optimizer) if args.resume else (-1, None, [])
    replica, replicas = (group.rank(), group.size()) if (group := model.pg_collection.dp) else (0, 1)
    random.seed(0)
    triples = list(itertools.combinations(range(10, 100), 3))
    random.shuffle(triples)
    unseen = [question(numbers) for numbers in triples[: args.unseen]]
    answers = [{"prompt": text, "answer": largest(text)} for text in unseen]  # for `megaroll eval --answers`

    with megaroll.attach(model, random_seed=0) as engine:
        for step in range(done + 1, args.steps + 1):
            log.append(row := {"step": step})
            if step:
                start = time.perf_counter()
                random.seed(f"{step} {replica}")  # so that a resumed run has the same prompts
                prompts = [question(numbers) for numbers in random.sample(triples[args.unseen :], args.prompts)]
                row |= update(model, optimizer, rl.rollout(engine, prompts, sampling_params=SAMPLED, step=step))
                row["seconds"] = round(time.perf_counter() - start, 3)
            if step % args.every == 0 or step == args.steps:
                greedy = SamplingParams.greedy(max_tokens=SAMPLED.max_tokens)
                results = engine.generate(unseen[replica::replicas], sampling_params=greedy)
                row["unseen"] = mean_over_ranks([reward(result.prompt, result.generated_text) for result in results])
                rl.save_checkpoint(model, args.output, step, optimizer=optimizer, extra=log)
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(json.dumps(row), flush=True)
                for name, rows in (("log.jsonl", log), ("unseen.jsonl", answers)):
                    (args.output / name).write_text("".join(json.dumps(each) + "\n" for each in rows))
                if step == args.steps:
                    plot(log, args.output / "reward.svg")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except megaroll.MegarollError as error:
        sys.exit(f"Error: {error}")
