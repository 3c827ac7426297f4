"""The batch workload through `megaroll serve`, with a client for each prompt, as a share of `generate`'s speed.

The three cases take turns, in an order that rotates. Each round has new prompts, and the prefix caches are emptied
before each case. The clients run on the same cores, so they only collect bytes until the clock has stopped.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvloop

import megaroll
from benchmarks import models
from benchmarks.workloads import STANDARD, Prompts

BATCH = next(workload for workload in STANDARD if workload.name == "batch")
CASES = ("generate", "HTTP", "HTTP, streamed")


@contextmanager
def serving(model: Path, *flags: str) -> Iterator[int]:
    command = [sys.executable, "-P", "-m", "megaroll", "serve", str(model), "--port", "0", "--enable-control"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            if not (line := next((line for line in process.stderr if line.startswith("Listening")), None)):
                raise SystemExit(f"The server did not start; try `megaroll serve {model}`.")
            yield int(line.rpartition(":")[2])
        finally:
            process.terminate()


async def post(port: int, path: str, body: dict[str, Any]) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: here\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write(head.encode() + content)
    answer = await reader.read()
    writer.close()
    return answer


async def over_http(port: int, prompts: Prompts, fields: dict[str, Any]) -> tuple[float, list[str]]:
    await post(port, "/reset_prefix_cache", {})
    start = time.perf_counter()
    answers = await asyncio.gather(*(post(port, "/v1/completions", {"prompt": p, **fields}) for p in prompts))
    seconds = time.perf_counter() - start
    values = [
        [line.removeprefix(b"data: ") for line in answer.splitlines() if b'"choices"' in line] for answer in answers
    ]
    return seconds, ["".join(json.loads(value)["choices"][0]["text"] for value in some) for some in values]


def offline(engine: Any, prompts: Prompts, fields: dict[str, Any]) -> tuple[float, list[str]]:
    engine.reset_prefix_cache()
    start = time.perf_counter()
    results = engine.generate(prompts, sampling_params=megaroll.SamplingParams(**fields))
    return time.perf_counter() - start, [result.generated_text for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark server", description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT, help="a Llama's folder or hub name")
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--prompt-tokens", type=int, default=BATCH.prompt_tokens)
    parser.add_argument("--new-tokens", type=int, default=BATCH.new_tokens)
    arguments = parser.parse_args()
    batch = replace(BATCH, prompt_tokens=arguments.prompt_tokens, new_tokens=arguments.new_tokens)
    rates: dict[str, list[float]] = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as temporary:
        model = models.find(arguments.model, Path(temporary))
        with serving(model) as port, megaroll.load(model) as engine:
            for run, workload in enumerate([batch.warm_up()] + [batch] * max(1, arguments.runs)):
                prompts = workload.draw_prompts(random.Random(run), engine.model.architecture.vocab_size)
                fields, texts = {"max_tokens": workload.new_tokens, "ignore_eos": True, "temperature": 0}, {}
                for case in CASES[run % 3 :] + CASES[: run % 3]:
                    if case == "generate":
                        seconds, texts[case] = offline(engine, prompts, fields)
                    else:
                        seconds, texts[case] = uvloop.run(over_http(port, prompts, fields | {"stream": case != "HTTP"}))
                    rates[case] += [workload.counted_tokens / seconds] if run else []
                    print(f"Round {run}, {case}: {seconds:.2f} s", file=sys.stderr)
                if any(found != texts["generate"] for found in texts.values()):
                    raise SystemExit("The server's texts differ from the engine's, so the cases are not comparable.")
    print("| Case | Tokens a second | Share of `generate` | Each round's share |\n|---|---|---|---|")
    for case, values in rates.items():
        shares = [value / base for value, base in zip(values, rates["generate"], strict=True)]
        each = ", ".join(f"{share:.2f}" for share in shares)
        print(f"| {case} | {statistics.median(values):.0f} | {statistics.median(shares):.1%} | {each} |")


if __name__ == "__main__":
    main()
