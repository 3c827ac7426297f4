"""The work that engines are given on a GPU."""

from dataclasses import replace

from benchmarks.workloads import STANDARD, Workload

TRAIN = "train"  # one forward and backward pass over the prompts, and no generation
REST = "rest"  # no work: the engine gives back its memory

WORKLOADS = (
    *STANDARD,
    Workload("prefill-32k", 1, prompt_tokens=32768, new_tokens=1),
    Workload("long", 4, prompt_tokens=16384, new_tokens=256),
    Workload("large", 64, prompt_tokens=256, new_tokens=1024, samples=8, temperature=1.0),
    Workload(TRAIN, 4, prompt_tokens=1024, new_tokens=1),
)


def shrunk(workload: Workload) -> Workload:
    """Small enough for Triton's interpreter."""
    sizes = {"new_tokens": min(workload.new_tokens, 2), "samples": min(workload.samples, 2)}
    return replace(workload, num_prompts=1, prompt_tokens=3, **sizes)
