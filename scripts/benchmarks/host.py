"""The host's CPU time in the steps of the CUDA path, for each sequence and step. It needs no GPU.

The engine is the GPU's, on a model of one small layer, with kernel launches and graph replays left out. What remains is
the Python that a GPU has to be kept busy through: scheduling, packing the inputs, and committing the tokens.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.peers import gpu_models
from benchmarks.peers.table import as_table

SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
}
EDITS = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {7: 1.0}, "min_tokens": 8}


def leave_out_the_device() -> None:
    os.environ |= {"MEGAROLL_KERNELS": "triton", "TRITON_INTERPRET": "1"}
    from triton.runtime.interpreter import InterpretedFunction

    from megaroll.ops.cuda import runtime, sampling

    def record(_: object, function: Callable[[], Any]) -> Callable[[], Any]:
        result = function()
        return lambda: result

    def run(kernel: Any, *args: Any, **_: Any) -> None:
        if kernel is sampling._sample:
            args[kernel.arg_names.index("results")].fill_(300)

    for owner, name, stand_in in [(InterpretedFunction, "run", run), (runtime.Recorder, "record", record)]:
        setattr(owner, name, stand_in)


def measure(engine: Any, prompts: list[list[int]], params: Any) -> list[str]:
    """The share of steps that ran ahead, and the time of a step and of a token. Prefill steps count too."""
    loop = engine._driver.loop
    step = loop.step
    seconds = []
    ran_ahead = []

    def timed_step() -> None:
        start = time.thread_time()
        step()
        seconds.append(time.thread_time() - start)
        ran_ahead.append(loop._ahead is not None)

    engine.reset_prefix_cache()
    loop.step = timed_step
    results = engine.generate(prompts, sampling_params=params)
    loop.step = step
    assert not any(result.error for result in results), results[0].error
    tokens = sum(len(result.generated_tokens) for result in results)
    total = sum(seconds)
    return [f"{sum(ran_ahead) / len(seconds):.0%}", f"{1e3 * total / len(seconds):.2f}", f"{1e6 * total / tokens:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark host", description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=512, help="of each sequence, on average (%(default)s)")
    count = parser.parse_args().new_tokens
    leave_out_the_device()
    import megaroll

    rng = random.Random(0)

    def prompts(number: int, length: int = 256) -> list[list[int]]:
        return [rng.choices(range(SHAPE["vocab_size"]), k=length) for _ in range(number)]

    def params(tokens: int = count, **fields: Any) -> Any:
        return megaroll.SamplingParams(max_tokens=tokens, ignore_eos=True, **fields)

    cases = {
        "64 sequences": (prompts(64), params()),
        "256 sequences": (prompts(256), params()),
        "64 prompts x 8 samples": (prompts(64), params(n=8)),
        "256 with penalties, a bias and min_tokens": (prompts(256), params(**EDITS)),
        "1,024 of uneven length, 512 at a time": (
            prompts(1024),
            [params(rng.randint(1, 2 * count)) for _ in range(1024)],
        ),
        "64 with prompts of uneven length": ([prompts(1, rng.randint(1, 512))[0] for _ in range(64)], params()),
    }
    rows = [["Case", "Steps ahead", "ms a step", "µs a sequence and step"]]
    with tempfile.TemporaryDirectory() as folder:
        gpu_models.write(SHAPE, Path(folder), with_weights=True)
        with megaroll.load(folder, device="cpu", kv_cache_tokens=512 * (256 + 2 * count), num_threads=1) as engine:
            measure(engine, prompts(512, 4), params(4))
            rows += [[name, *measure(engine, *case)] for name, case in cases.items()]
    print(as_table(rows))


if __name__ == "__main__":
    main()
