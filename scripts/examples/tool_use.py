"""Multi-turn GRPO with a tool: a LoRA adapter learns to multiply by calling a calculator.

python scripts/examples/tool_use.py --output tool-run

It runs in one process. Repeat the command to continue the run from its last step.
"""

import argparse
import asyncio
import functools
import json
import random
import re
import time
from pathlib import Path

import torch

import megaroll
from megaroll import SamplingParams, rl

SAMPLED = SamplingParams(n=8, max_tokens=16)
KL_WEIGHT = 0.02
MAX_CALLS = 2
DEMONSTRATION = [
    {"role": "system", "content": "Call multiply(a, b), and then answer with its result."},
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "multiply(12, 34)"},
    {"role": "tool", "content": "408"},
    {"role": "assistant", "content": "408"},
]


def question() -> list[dict]:
    a, b = random.sample(range(11, 100), 2)
    return [*DEMONSTRATION, {"role": "user", "content": f"What is {a} times {b}?"}]


async def calculator(sample: rl.Sample, latency: float) -> list[dict] | None:
    """The environment. Generation, and the other samples' calls, go on while one call waits."""
    call = re.search(r"multiply\((\d+), *(\d+)\)", sample.text)
    if call is None or len(sample.turns) > MAX_CALLS:
        return None
    await asyncio.sleep(latency)  # where a real tool would call its service
    return [{"role": "tool", "content": str(int(call[1]) * int(call[2]))}]


def reward(sample: rl.Sample) -> float:
    a, b = map(int, re.findall(r"\d+", sample.prompt[-1]["content"]))
    return float(re.findall(r"\d+", sample.text)[-1:] == [str(a * b)])


def log_probs(model: torch.nn.Module, rollouts: rl.Rollouts) -> torch.Tensor:
    values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens)
    return torch.nn.utils.rnn.pad_sequence(values, batch_first=True).cpu()


def main(args: argparse.Namespace) -> None:
    model = rl.training_model(args.model)
    adapter = rl.add_lora(model, rank=16)
    optimizer = torch.optim.AdamW(adapter.parameters(), lr=args.lr, weight_decay=0)
    done = (
        rl.load_checkpoint(model, args.output, optimizer=optimizer).iteration if any(args.output.glob("iter_*")) else 0
    )
    environment = functools.partial(calculator, latency=args.latency)

    with megaroll.attach(model, random_seed=0) as engine:
        for step in range(done + 1, args.steps + 1):
            start = time.perf_counter()
            random.seed(step)
            prompts = [question() for _ in range(args.prompts)]
            rollouts = rl.rollout(engine, prompts, sampling_params=SAMPLED, environment=environment, step=step)
            rewards = torch.tensor([[reward(sample) for sample in group] for group in rollouts.groups])
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

            with adapter.disabled():  # the reference policy
                reference = log_probs(model, rollouts)
            values = log_probs(model, rollouts)
            kl = (reference - values).expm1() - (reference - values)
            losses = -(values - rollouts.log_probs).exp() * advantages.view(-1, 1) + KL_WEIGHT * kl
            losses[rollouts.mask].mean().backward()  # the mask leaves out the tool's tokens
            rl.finalize_grads(model)
            rl.clip_grad_norm(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rl.save_checkpoint(model, args.output, step, optimizer=optimizer)
            row = {
                "step": step,
                "reward": round(rewards.mean().item(), 4),
                "calls": sum(len(sample.turns) - 1 for sample in rollouts.samples),
                "kl": kl[rollouts.mask].mean().item(),
                "mismatch": (values - rollouts.log_probs)[rollouts.mask].abs().max().item(),
                "seconds": round(time.perf_counter() - start, 3),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a run folder, which gets a PEFT adapter a step")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a hub name")
    parser.add_argument("--steps", type=int, default=12, help="optimizer steps")
    parser.add_argument("--prompts", type=int, default=4, help="prompts a step")
    parser.add_argument("--lr", type=float, default=5e-4, help="learning rate")
    parser.add_argument("--latency", type=float, default=1.0, help="seconds that each call of the tool takes")
    main(parser.parse_args())
