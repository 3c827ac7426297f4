"""Time one forward and backward pass of `rl.log_probs` beside transformers', in float32 on the CPU.

A shape such as 8x64 is 8 random sequences of 64 tokens, all scored. 1x8x512+64 is a GRPO batch: 1 prompt of 512
tokens, and 8 samples of 64 for each; transformers computes logits for the samples' tokens only, as TRL has it do.
With --memory, one long sequence is trained with recompute=True, and the process's peak memory is reported.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import models
from megaroll import rl


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark training", description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--shapes", nargs="+", type=_shape, default=list(map(_shape, ["8x64", "1x512", "1x8x256+64"])))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--memory", type=int, metavar="TOKENS", help="measure memory, and not time (Linux)")
    args = parser.parse_args()
    ours = rl.training_model(args.model, dtype="float32", device="cpu")
    if args.memory:
        _measure_memory(ours, args.memory)
        return

    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)

    def exact(prompts: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        return -torch.cat(rl.log_probs(ours, prompts, samples)).mean()

    def transformers(prompts: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([prompts, samples[:, :-1]], dim=1)
        logits = theirs(ids, use_cache=False, logits_to_keep=samples.shape[1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), samples.flatten())

    for name, groups, group_size, prompt_length, length in args.shapes:
        prompts = torch.randint(theirs.config.vocab_size, (groups, prompt_length), generator=generator)
        samples = torch.randint(theirs.config.vocab_size, (groups * group_size, length), generator=generator)
        batch = prompts.repeat_interleave(group_size, 0), samples
        runs = [(_seconds(ours, exact, batch), _seconds(theirs, transformers, batch)) for _ in range(1 + args.runs)]
        a, b = map(statistics.median, zip(*runs[1:], strict=True))  # the first warms up
        print(f"{name}: rl.log_probs {a:.2f} s, transformers {b:.2f} s, {b / a:.2f}x as fast", flush=True)


def _shape(text: str) -> tuple[str, int, int, int, int]:
    if plain := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
        return text, int(plain[1]), 1, 1, int(plain[2])
    if grouped := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)\+([1-9]\d*)", text):
        return text, int(grouped[1]), int(grouped[2]), int(grouped[3]), int(grouped[4])
    raise argparse.ArgumentTypeError(f"{text!r} is no shape; write one like 8x64 or 1x8x512+64.")


def _seconds(model: torch.nn.Module, loss: Callable[..., torch.Tensor], batch: tuple[torch.Tensor, ...]) -> float:
    start = time.perf_counter()
    loss(*batch).backward()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return seconds


def _measure_memory(model: torch.nn.Module, length: int) -> None:
    tokens = torch.randint(model.architecture.vocab_size, (length + 1,), generator=torch.Generator().manual_seed(0))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before = _resident_bytes("VmRSS")
    start = time.perf_counter()
    rl.log_probs(model, tokens[None, :1], tokens[None, 1:], recompute=True)[0].mean().backward()
    seconds = time.perf_counter() - start
    peak = _resident_bytes("VmHWM")
    print(
        f"1x{length}: {seconds:.1f} s, and a peak of {peak / 1e9:.2f} GB. That is "
        f"{(peak - before - weights) / 1e9:.2f} GB above the loaded process and the gradients; "
        f"the kernels' copy of the weights is {weights / 1e9:.2f} GB of it."
    )


def _resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


if __name__ == "__main__":
    main()
