"""What each rank of tests/cuda/test_triton_ranks.py runs: `cuda_ranks.py JOBS.json` writes JOBS.RANK.json."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import triton_interpreter
from support.results import bits

import megaroll


def run(folder, **layout):
    params = megaroll.SamplingParams(seed=0, max_tokens=3 if triton_interpreter.INTERPRETING else 40, ignore_eos=True)
    device = "cpu" if triton_interpreter.INTERPRETING else "cuda"
    with megaroll.load(folder, device=device, dtype="bfloat16", kv_cache_tokens=256, **layout) as engine:
        return bits(engine.generate([[1, 2, 3], [4], [5]], sampling_params=params))


if __name__ == "__main__":
    if triton_interpreter.INTERPRETING:
        triton_interpreter.install()
    path = Path(sys.argv[1])
    results = [run(**job) for job in json.loads(path.read_text())]
    path.with_suffix(f".{os.environ['RANK']}.json").write_text(json.dumps(results))
