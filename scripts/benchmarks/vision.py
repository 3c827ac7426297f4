"""Times megaroll beside transformers' `generate` on a vision-language model, on the CPU.

A timing covers everything from the images to the text, with every cache empty. One engine is in memory at a time.
"""

import argparse
import collections
import functools
import gc
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import megaroll
from benchmarks import vision_model
from megaroll.models.executors.cpu import CpuExecutor
from megaroll.ops.program import Program

NEW_TOKENS = 32
QUESTIONS = [
    "What is in this picture?",
    "Which colors do you see, and where?",
    "Describe the shapes from left to right.",
    "Write a short caption for this image.",
]
PRECISIONS = ("float32", "bfloat16")
Run = Callable[[list[Image.Image], list[str], int, int], int]  # returns the number of tokens generated


class Workload(NamedTuple):
    sizes: list[tuple[int, int] | None]  # of each question's image; None is the image as it is
    samples: int  # of each question


WORKLOADS = {
    "single": Workload([None], 1),
    "group": Workload([None] * 4, 8),
    "rollouts": Workload([(448, 448), (512, 384)], 8),
    "large": Workload([(1280, 960)], 1),
}


def drawing() -> Image.Image:
    image = Image.new("RGB", (640, 480), "skyblue")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 360, 640, 480), fill="green")
    pen.ellipse((80, 60, 220, 200), fill="yellow")
    pen.polygon([(320, 360), (450, 150), (580, 360)], fill="gray")
    return image


def chats(questions: list[str]) -> list[Any]:
    return [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}] for text in questions]


def megaroll_run(model: str, options: dict[str, Any], precision: str) -> Run:
    engine: Any = megaroll.load(model, device="cpu", compute_dtype=precision, processor_options=options)

    def run(images: list[Image.Image], questions: list[str], samples: int, count: int) -> int:
        engine.reset_prefix_cache()
        params = megaroll.SamplingParams(n=samples, temperature=float(samples > 1), max_tokens=count, ignore_eos=True)
        return sum(len(result.generated_tokens) for result in engine.generate(chats(questions), images, params))

    return run


def transformers_run(model: str, options: dict[str, Any], precision: str) -> Run:
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, precision))
    is_qwen = network.config.model_type.startswith("qwen")
    processor: Any = (
        vision_model.QwenProcessor(model) if is_qwen else AutoProcessor.from_pretrained(model, padding_side="left")
    )

    def run(images: list[Image.Image], questions: list[str], samples: int, count: int) -> int:
        texts = processor.apply_chat_template(chats(questions), add_generation_prompt=True)
        inputs = processor(text=texts, images=[[each] for each in images], padding=True, return_tensors="pt", **options)
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {}
        out = network.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **sampling)
        generated = out[:, inputs.input_ids.shape[1] :]
        processor.batch_decode(generated, skip_special_tokens=True)
        return int(generated.numel())

    return run


def seconds(run: Run, image: Image.Image, workload: Workload) -> float:
    images = [image if size is None else image.resize(size) for size in workload.sizes]
    start = time.perf_counter()
    if (
        run(images, QUESTIONS[: len(images)], workload.samples, NEW_TOKENS)
        != len(images) * workload.samples * NEW_TOKENS
    ):
        raise SystemExit("An engine generated another number of tokens, so the times cannot be compared.")
    return time.perf_counter() - start


def profile(model: str, options: dict[str, Any], precision: str, image: Image.Image) -> None:
    """The tower on the image's first tile or frame, with each operation as a program of its own."""
    engine: Any = megaroll.load(model, device="cpu", compute_dtype=precision, processor_options=options)
    controller = engine.text_generation_controller
    source = controller.tiles.placeholders(*controller.tokens_and_tiles(chats(QUESTIONS)[0], image))[0].load()
    times: dict[str, float] = collections.defaultdict(float)

    class Timed:
        def __init__(self, executor: CpuExecutor) -> None:
            self._executor = executor

        def __getattr__(self, name: str) -> Any:
            self._executor._steps.append(functools.partial(timed, name, (program := Program()).run))
            return getattr(program, name)

    def timed(name: str, function: Callable[[], object]) -> None:
        start = time.perf_counter()
        function()
        times[name] += time.perf_counter() - start

    with torch.no_grad(), mock.patch.object(CpuExecutor, "program", property(Timed)):
        for _ in range(2):
            times.clear()
            timed("all", lambda: engine.model.encode([source]))
    print(f"{precision}: " + ", ".join(f"{name} {value * 1000:,.0f} ms" for name, value in times.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark vision", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help=f"or {vision_model.RANDOM_QWEN3_VL}"
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megaroll" / "benchmark"
    parser.add_argument("--cache", type=Path, default=cache, help="where the random model is kept")
    parser.add_argument("--image", type=Image.open, default=drawing(), help="default: a drawing of 640 x 480")
    parser.add_argument("--processor-options", type=json.loads, default={}, help="JSON, for both engines")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "group"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["float32"], help="for both engines")
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    parser.add_argument("--no-warm-up", action="store_true", help="time the first call too")
    parser.add_argument("--profile", action="store_true", help="only time the operations of megaroll's tower")
    args = parser.parse_args()
    image = args.image.convert("RGB")
    model = vision_model.find(args.model, args.cache)
    print(f"{args.model}, {torch.get_num_threads()} threads, processor options {args.processor_options}\n")
    if args.profile:
        for precision in args.precisions:
            profile(model, args.processor_options, precision, image)
        return

    def medians(make: Callable[..., Run], precision: str) -> list[float]:
        gc.collect()
        run = make(model, args.processor_options, precision)
        if not args.no_warm_up:
            run([image.resize((256, 256))], QUESTIONS[:1], 1, 2)
        return [
            statistics.median(seconds(run, image, WORKLOADS[name]) for _ in range(args.runs)) for name in args.workloads
        ]

    print("| Workload | Precision | transformers | megaroll | Speed-up |\n|---|---|---|---|---|", flush=True)
    for precision in args.precisions:
        times = [medians(make, precision) for make in (transformers_run, megaroll_run)]
        for name, theirs, ours in zip(args.workloads, *times, strict=True):
            print(f"| {name} | {precision} | {theirs:.2f} s | {ours:.2f} s | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
