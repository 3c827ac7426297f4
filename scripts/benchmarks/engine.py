"""Measures what the engine costs and gains beside itself: speculation, time outside the kernels, and memory.

    scripts/benchmark engine speculation [--gsm8k test.jsonl]
    scripts/benchmark engine overhead
    scripts/benchmark engine memory

Linux only. Keep the machine idle meanwhile.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.models import DEFAULT
from benchmarks.peers.worker import memory_bytes, reset_peak_memory
from megaroll import SamplingParams, TextEngine, load
from megaroll.ops import native

MB = 1e6
PARAGRAPH = (
    "The harbour was built in 1852, when the town still lived on herring. Its two stone piers shelter about "
    "ninety boats, and a small lighthouse stands at the end of the longer one. After the fish left, the "
    "warehouses stood empty for forty years. Today they hold a museum, a bakery and a school for boat builders, "
    "whose students launch one wooden ship every summer."
)
CODE = """def moving_average(values, window):
    if window <= 0:
        raise ValueError("window must be positive")
    result = []
    total = sum(values[:window])
    result.append(total / window)
    for index in range(window, len(values)):
        total += values[index] - values[index - window]
        result.append(total / window)
    return result"""
EDITS = {
    "quote": f"Repeat this text exactly.\n\n{PARAGRAPH}",
    "edit prose": f"Correct the spelling of this text.\n\n{PARAGRAPH.replace('stone', 'stoen')}",
    "edit code": f"Rewrite this function with `result` renamed to `averages`.\n\n```python\n{CODE}\n```",
}


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def random_prompts(engine: TextEngine, count: int, length: int) -> list[list[int]]:
    return [random.choices(range(engine.text_generation_controller.vocab_size), k=length) for _ in range(count)]


def speculation(engine: TextEngine, args: argparse.Namespace) -> None:
    cases = {name: ([chat(text)], SamplingParams.greedy(max_tokens=128)) for name, text in EDITS.items()}
    cases["drafts that miss"] = ["Once upon a time"], SamplingParams(seed=0, max_tokens=128, ignore_eos=True)
    if args.gsm8k:
        with args.gsm8k.open(encoding="utf-8-sig") as file:
            questions = [chat(json.loads(line)["question"]) for line in itertools.islice(file, 2)]
        cases["GSM8K, 2 questions x 8 samples"] = questions, SamplingParams(n=8, seed=0, max_tokens=256)
        cases["GSM8K, 1 question x 2 samples"] = questions[:1], SamplingParams(n=2, seed=0, max_tokens=256)
    for name, (prompts, params) in cases.items():
        seconds: dict[bool, list[float]] = {False: [], True: []}
        outputs = []
        for _, on in itertools.product(range(args.runs), seconds):
            # A new engine each time: it has neither cached the prompt nor learnt that drafts hit.
            with TextEngine(engine.text_generation_controller, speculation=on) as fresh:
                start = time.perf_counter()
                results = fresh.generate(prompts, sampling_params=params)
                seconds[on].append(time.perf_counter() - start)
            outputs.append([(result.generated_tokens, result.generated_log_probs) for result in results])
        if any(output != outputs[0] for output in outputs):
            raise SystemExit(f"Speculation changed the output of {name}.")
        off, with_drafts = map(statistics.median, seconds.values())
        count = sum(len(tokens) for tokens, _ in outputs[0])
        print(f"{name}: {count} tokens, {off:.2f} s off, {with_drafts:.2f} s on, {off / with_drafts:.2f}x")


def outside_kernels(call: Callable[[], object]) -> tuple[float, float]:
    """The seconds of `call` that were not spent in native code, and all its seconds."""
    run, inside = native.run, 0.0

    def timed(*arguments: Any) -> None:
        nonlocal inside
        start = time.perf_counter()
        run(*arguments)
        inside += time.perf_counter() - start

    native.run = timed  # type: ignore[assignment]
    try:
        start = time.perf_counter()
        call()
        total = time.perf_counter() - start
    finally:
        native.run = run
    return total - inside, total


def overhead(engine: TextEngine, args: argparse.Namespace) -> None:
    def measure(count: int, length: int, new: int) -> tuple[float, float]:
        prompts, params = random_prompts(engine, count, length), SamplingParams.greedy(max_tokens=new, ignore_eos=True)
        return outside_kernels(lambda: engine.generate(prompts, sampling_params=params))

    measure(4, 128, 2)
    outside, total = measure(32, 128, 64)
    print(f"batch workload: {outside / total:.1%} of {total:.1f} s outside the kernels")
    for count in (1_000, 10_000):
        outside, total = measure(count, 1, 1)
        print(
            f"{count:,} queued: {total / count * 1e6:.0f} us a request, {outside / count * 1e6:.0f} outside the kernels"
        )


def memory(engine: TextEngine, args: argparse.Namespace) -> None:
    model = engine.model
    weights = 2 * sum(parameter.numel() for parameter in model.parameters())
    token_bytes = model.cache_bytes_per_token
    print(f"imports {args.imports / MB:.0f} MB, 16-bit weights {weights / MB:.0f} MB")
    print(f"peak while loading: {(memory_bytes('VmHWM') - args.imports - weights) / MB:.0f} MB beside those")
    for name, count, length, new in [("batch workload", 32, 128, 64), ("1,024", 1, 1023, 1), ("8,192", 1, 8191, 1)]:
        with TextEngine(engine.text_generation_controller) as fresh:
            reset_peak_memory()
            params = SamplingParams.greedy(max_tokens=new, ignore_eos=True)
            if error := fresh.generate(random_prompts(engine, count, length), sampling_params=params)[0].error:
                raise SystemExit(error)
            peak, kv = memory_bytes("VmHWM"), count * (length + new) * token_bytes
        rest = peak - args.imports - weights - kv
        print(
            f"{name}: peak {peak / MB:.0f} MB, KV {kv / MB:.0f} MB, {rest / MB:.0f} MB beside imports, weights and KV"
        )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (speculation, overhead, memory)}
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark engine", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file with a `question` field")
    args = parser.parse_args(namespace=argparse.Namespace(imports=memory_bytes("VmRSS")))
    with load(args.model, device="cpu") as loaded:
        measures[args.what](loaded, args)
