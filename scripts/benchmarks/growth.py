"""CPU time and memory of `generate`, `eval` and streaming, at a usual size and at ten times that.

Each job runs on one thread, in a child that is forked after the imports. Both figures are what the job takes beyond
the same job at size 1, so they leave out loading. Other work on the machine hardly changes them.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from typer.main import get_command

import megaroll
from benchmarks import small_model
from megaroll import rl
from megaroll.cli import app

MAX_LENGTH = 16_384
STRAY_BYTE = "¥"  # the byte-level alphabet's letter for 0xA5, which starts no character


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_of(job: Callable[[], object]) -> Cost:
    sys.stdout.flush()
    if not (child := os.fork()):
        try:
            job()
        except BaseException:
            traceback.print_exc(file=sys.__stdout__)
            sys.stdout.flush()
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise SystemExit("A job failed.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def run_command(*arguments: object) -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 2)
    stdout = os.dup(1)
    os.dup2(quiet, 1)
    try:
        flags = ["--num-threads", 1, "--max-length", 256, "--kv-cache-tokens", MAX_LENGTH, "--max-tokens", 4]
        if status := get_command(app).main(list(map(str, [*arguments, *flags])), standalone_mode=False):
            raise SystemExit(status)
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)


def write_questions(folder: Path, count: int) -> Path:
    with (path := folder / "sums.jsonl").open("w") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"What is {number} + {number}?", "answer": 2 * number}), file=file)
    return path


def generate(model: Path, folder: Path, size: int) -> Callable[[], None]:
    return partial(run_command, "generate", model, "--input", write_questions(folder, size), "--output", folder / "out")


def answers(model: Path, folder: Path, size: int) -> Callable[[], None]:
    return partial(run_command, "eval", model, "--answers", write_questions(folder, size), "--output", folder / "out")


def sweep(model: Path, folder: Path, size: int) -> Callable[[], None]:
    run = folder / "run"
    cost_of(lambda: rl.save_checkpoint(rl.training_model(model), run, 1))
    for iteration in range(2, size + 1):
        shutil.copytree(run / "iter_0000001", run / f"iter_{iteration:07}")
    (run / "latest_checkpointed_iteration.txt").write_text(str(size))
    flags = ["--iterations", "all", "--answers", write_questions(folder, 20), "--output", folder / "out"]
    return partial(run_command, "eval", run, *flags)


def stream(letter: str, model: Path, _: Path, size: int) -> Callable[[], None]:
    def job() -> None:
        with megaroll.load(model, num_threads=1, kv_cache_tokens=MAX_LENGTH, speculation=False) as engine:
            token = engine.text_generation_controller.tokenizer.convert_tokens_to_ids(letter)
            params = megaroll.SamplingParams(max_tokens=size, logit_bias={token: 100}, stop="The end")
            if sum(len(chunk.text) for chunk in engine.stream("Go on.", sampling_params=params)) != size:
                raise SystemExit("The stream lacks some of its text.")

    return job


JOBS: dict[str, tuple[int, Callable[[Path, Path, int], Callable[[], None]]]] = {
    "`generate --input`, prompts": (5000, generate),
    "`eval --answers`, questions": (1300, answers),
    "`eval --iterations all`, checkpoints": (22, sweep),
    "A stream with a stop string, tokens": (800, partial(stream, "a")),
    "A stream of stray UTF-8 bytes, tokens": (800, partial(stream, STRAY_BYTE)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark growth", description=__doc__)
    parser.add_argument("--only", default="", help="run only the jobs with this in their name")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    print("| Job | Sizes | CPU seconds | Peak memory, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        model = small_model.write(Path(temporary, "model"), small_model.byte_tokenizer(), MAX_LENGTH)
        stream("a", model, model, 1)()  # for its imports
        for name, (size, prepare) in JOBS.items():
            if arguments.only not in name:
                continue
            jobs = (prepare(model, Path(tempfile.mkdtemp(dir=temporary)), each) for each in (1, size, 10 * size))
            base, *costs = map(cost_of, jobs)
            seconds = " and ".join(f"{cost.seconds - base.seconds:.2f}" for cost in costs)
            megabytes = " and ".join(f"{round(cost.megabytes - base.megabytes)}" for cost in costs)
            print(f"| {name} | {size:,} and {10 * size:,} | {seconds} | {megabytes} |")


if __name__ == "__main__":
    main()
