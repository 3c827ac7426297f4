"""Measures what the engine costs and gains beside itself: speculation, time outside the kernels, and memory.

    scripts/benchmark engine speculation [--gsm8k test.jsonl]
    scripts/benchmark engine mtp --model FOLDER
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
from collections import Counter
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


FRESH = [
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before I adopt a dog?",
    "Describe how a bill becomes a law.",
    "Write an email that asks a colleague to move our meeting.",
    "What were the causes of the Industrial Revolution?",
]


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


def mtp(engine: TextEngine, args: argparse.Namespace) -> None:
    """One request at a time, for a model with MTP layers. `scripts/benchmark mtp_training` makes one."""
    cases = {f"temperature {each}": SamplingParams(temperature=each, seed=0, max_tokens=128) for each in (0, 0.6, 1)}
    # Sampled from nearly the whole vocabulary, these tokens cannot be foreseen.
    cases["drafts that miss"] = SamplingParams(temperature=5, seed=0, max_tokens=128, ignore_eos=True)
    for name, params in cases.items():
        seconds = dict.fromkeys((False, "ngram", "mtp"), 0.0)
        counts: dict[bool | str, Counter[str]] = {source: Counter() for source in seconds}
        for text in FRESH:
            times: dict[bool | str, list[float]] = {source: [] for source in seconds}
            outputs = []
            for _, source in itertools.product(range(args.runs), seconds):
                with TextEngine(engine.text_generation_controller, speculation=source) as fresh:
                    fresh.generate([[0]], sampling_params=SamplingParams(max_tokens=2))  # records its programs
                    count_drafts(fresh, counts[source])
                    start = time.perf_counter()
                    (result,) = fresh.generate([chat(text)], sampling_params=params)
                    times[source].append(time.perf_counter() - start)
                outputs.append((result.generated_tokens, result.generated_log_probs))
                counts[source]["tokens"] += len(result.generated_tokens)
            if any(output != outputs[0] for output in outputs):
                raise SystemExit(f"Speculation changed the output of {text!r}.")
            seconds = {source: total + statistics.median(times[source]) for source, total in seconds.items()}
        print(f"{name}: {counts[False]['tokens'] / args.runs / seconds[False]:.0f} tokens/s without drafts")
        for source in ("ngram", "mtp"):
            count = counts[source]
            print(
                f"  {source}: {seconds[False] / seconds[source]:.2f}x, {count['tokens'] / count['steps']:.2f} tokens a "
                f"step, {count['accepted'] / max(1, count['drafted']):.0%} of {count['drafted'] // args.runs} draft "
                "tokens accepted"
            )


def count_drafts(engine: TextEngine, counts: Counter[str]) -> None:
    update_from_output = engine.scheduler.update_from_output

    def count(step: Any) -> None:
        counts["steps"] += 1
        for sequence, _, end, draft in step.chunks:
            counts["drafted"] += len(draft)
            if draft:  # or else the tokens after `end` may be the rest of a prompt
                counts["accepted"] += max(0, len(sequence.tokens) - end - 1)
        update_from_output(step)

    engine.scheduler.update_from_output = count  # type: ignore[method-assign]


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
    measures = {measure.__name__: measure for measure in (speculation, mtp, overhead, memory)}
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark engine", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=measures)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file with a `question` field")
    args = parser.parse_args(namespace=argparse.Namespace(imports=memory_bytes("VmRSS")))
    with load(args.model, device="cpu", speculation="mtp" if args.what == "mtp" else None) as loaded:
        measures[args.what](loaded, args)
