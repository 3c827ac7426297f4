"""The GPU benchmark's plumbing, with the processor in the GPU's place. No figure is judged."""

import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from benchmarks import arguments, gpu, gpu_models
from benchmarks.roofline import Limits, Shape
from benchmarks.workloads import Workload


def test_a_plain_cache_gets_the_largest_batch_that_fits():
    llama_8b, large = Shape(32, 4096, 14336, 32, 8, 128, 128256), gpu.WORKLOADS[-1]
    assert (large.num_prompts, large.samples, large.new_tokens) == (64, 8, 1024)
    assert [gpu.fitting(large, llama_8b, size << 30).num_prompts for size in (40, 79, 139)] == [8, 32, 64]


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_engines_run_on_a_model_that_needs_no_download(tmp_path, monkeypatch, capsys):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    monkeypatch.setitem(gpu_models.SHAPES, "tiny", shape | {"vocab_size": 400})
    monkeypatch.setattr(gpu, "WORKLOADS", (Workload("large", 2, 5, 3, 2, 1.0), Workload("single", 1, 4, 2)))
    monkeypatch.setitem(gpu.CONTENDERS, "absent", gpu.Contender("no_such_package", "none"))
    flags = f"--device cuda --model tiny --engines megaroll,transformers,absent --runs 2 --cache {tmp_path}".split()
    gpu.main(arguments.parse([*flags, "--output", str(tmp_path)]), gpu.Machine("cpu", "CPU", 1 << 30, Limits(1e9, 1e9)))
    (results,) = json.loads((tmp_path / "results.json").read_text())["models"]
    runs = {name: {work: len(speeds) for work, speeds in each.items()} for name, each in results["speeds"].items()}
    assert runs == {name: {"large": 2, "single": 2} for name in ("megaroll", "transformers")}
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("over transformers", "over roofline", "absent is not installed"))
