"""On a CPU, tokens and log-probabilities keep the bits that the release gave, on any processor and in any layout.

released_bits.json was written by the code of commit 0b5ef7e. To add a case, install that commit in an environment
of its own, and run this file of the current tree with that environment's Python:

    PYTHONPATH=tests python tests/engines/test_released_bits.py

Never record with newer code to make a failure pass. Weights, prompts and pixels come from SHAKE-128, and nothing
pinned passes through a sum or a transcendental function of torch's, whose bits vary with the processor.
"""

import json
import tempfile
from pathlib import Path

import pytest
from support import forked, released_bits
from support.released_bits import CASES

RECORDED = Path(__file__).with_name("released_bits.json")
SHARDED = [
    ("huggingface", "qwen3", "bfloat16"),
    ("megatron", "gpt", "float32"),
    ("megatron", "qk norm, one group", "float32"),
    ("megatron", "windows, sinks", "float32"),
    ("adapters", "llama", "float32"),
    ("huggingface vlm", "idefics3", "float32"),
    ("megatron llava", "clip", "float32"),
    ("speech", "fish", "bfloat16"),
]
EXPERTS = [("megatron", name, "float32") for name in ("experts with biases", "shared expert", "sigmoid groups")]
LAYOUTS = [
    *((case, layout) for case in SHARDED + EXPERTS for layout in ("tensor_parallel", "pipeline_parallel")),
    *((case, "expert_parallel") for case in EXPERTS),
]


def label(value):
    return value if isinstance(value, str) else " / ".join(value)


def on_two_ranks(models, folder):
    jobs = {(case, layout): (2, released_bits.digests, models, case, {layout: 2}) for case, layout in LAYOUTS}
    return forked.run(folder, jobs)


def assert_same_in_layout(ranks, alone, layout):
    expected = {name: value for name, value in alone.items() if (name, layout) != ("forward", "pipeline_parallel")}
    assert ranks == [expected, expected]


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORDED.read_text())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return released_bits.save_models(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def sharded(models, tmp_path_factory):
    return on_two_ranks(models, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES, ids=label)
def test_one_rank_gives_the_released_bits(models, recorded, case):
    assert released_bits.digests(models, case) == recorded[label(case)]


@pytest.mark.parametrize(("case", "layout"), LAYOUTS, ids=label)
def test_two_ranks_give_the_released_bits(sharded, recorded, case, layout):
    assert_same_in_layout(sharded[case, layout], recorded[label(case)], layout)


def record():
    with tempfile.TemporaryDirectory() as folder:
        models = released_bits.save_models(Path(folder))
        found = {label(case): released_bits.digests(models, case) for case in CASES}
        for (case, layout), ranks in on_two_ranks(models, models).items():
            assert_same_in_layout(ranks, found[label(case)], layout)
    lines = [f"{json.dumps(name)}: {json.dumps(digests)}" for name, digests in found.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
