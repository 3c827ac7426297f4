"""The speech engine's frames a second, its time to first audio, and the speed of its codec.

Without --model it runs random transformers of about 200M parameters, with a random codec of S2-Pro's size. The cases
take turns in one engine. Each run has new texts, in one voice of ten seconds that is in the prefix cache.
"""

import argparse
import contextlib
import math
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import megaroll
from benchmarks import speech_model
from megaroll import SpeechParams, VoiceReference
from megaroll.models.shapes import tensor_shapes

SHAPE = speech_model.Shape(
    **{"width": 768, "slow_layers": 18, "fast_layers": 2, "heads": 12, "groups": 3, "head_size": 64, "inner": 3072},
    **{"codes": 4096, "later_codes": 1024, "latent": 1024, "encoder": 64, "decoder": 1536, "codec_layers": 8},
)
VOICE_FRAMES, TOGETHER = 215, 8


def frames_a_second(engine: Any, texts: list[str], voice: VoiceReference, frames: int) -> float:
    """Prefill included. The lower level leaves the codec out."""
    start, params = time.perf_counter(), SpeechParams(max_frames=frames)
    ids = [engine.scheduler.add_request(text, None, voice, params) for text in texts]
    engine.run_engine()
    results = [engine.scheduler.completed_request_pool.pop(each) for each in ids]
    if error := next((result.error for result in results if result.error), None):
        raise SystemExit(error)
    return sum(len(result.frames) for result in results) / (time.perf_counter() - start)


def first_audio(engine: Any, text: str, voice: VoiceReference) -> float:
    start = time.perf_counter()
    with contextlib.closing(engine.stream(text, references=voice)) as chunks:
        if (chunk := next(chunks)).error:
            raise SystemExit(chunk.error)
        return 1000 * (time.perf_counter() - start)


def measure(engine: Any, runs: int, frames: int) -> dict[str, list[float]]:
    speech, generator, figures = engine.model.speech, np.random.default_rng(0), defaultdict(list)
    codes = generator.integers(speech.codebook_size, size=(speech.num_codebooks, VOICE_FRAMES))
    voice = VoiceReference("This is what the recording says.", codes=codes)
    first_audio(engine, "Warm up.", voice)
    for run in range(runs):
        texts = [f"{number} of run {run}: hello there." for number in range(TOGETHER + 3)]
        engine.reset_prefix_cache()
        figures["Milliseconds to first audio, new voice as codes"].append(first_audio(engine, texts.pop(), voice))
        figures["Milliseconds to first audio, cached voice"].append(first_audio(engine, texts.pop(), voice))
        one = frames_a_second(engine, [texts.pop()], voice, frames)
        together = frames_a_second(engine, texts, voice, frames)
        figures["Frames a second before the codec, 1 request"].append(one)
        figures[f"Frames a second before the codec, {TOGETHER} requests"].append(together)
        figures["Their ratio"].append(together / one)
        start = time.perf_counter()
        audio = engine.decode_audio(codes[:, run : run + 32])
        figures["Frames a second that the codec decodes"].append(32 / (time.perf_counter() - start))
        start = time.perf_counter()
        engine.encode_audio((audio, 44100))
        figures["Frames a second that the codec encodes"].append(32 / (time.perf_counter() - start))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark speech", description=__doc__)
    parser.add_argument("--model", help="a speech model's folder or hub name")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--frames", type=int, default=128, help="of each request")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        source = arguments.model or speech_model.save(Path(temporary), SHAPE)
        with megaroll.load(source, random_seed=0) as engine:
            size = sum(map(math.prod, tensor_shapes(engine.model.architecture).values()))
            figures = measure(engine, max(1, arguments.runs), arguments.frames)
    print(f"{size / 1e6:.0f}M parameters, without the codec\n\n| Figure | Median | Runs |\n|---|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {statistics.median(values):.1f} | {', '.join(f'{value:.1f}' for value in values)} |")


if __name__ == "__main__":
    main()
