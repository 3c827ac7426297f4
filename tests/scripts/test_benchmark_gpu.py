"""The GPU benchmark's plumbing, with the processor in the GPU's place. No figure is judged."""

import json
import sys
from unittest import mock

import pytest
from support import stock_megatron
from support.paths import ROOT
from support.tiny_hf import reference_greedy

sys.path.insert(0, str(ROOT / "scripts"))

from benchmarks.peers import arguments, gpu, gpu_models
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.workloads import Workload


def test_a_plain_cache_gets_the_largest_batch_that_fits():
    llama_8b, large = Shape(32, 4096, 14336, 32, 8, 128, 128256), gpu.WORKLOADS[-2]
    assert (large.num_prompts, large.samples, large.new_tokens) == (64, 8, 1024)
    assert [gpu.fitting(large, llama_8b, size << 30).num_prompts for size in (48, 79, 160)] == [4, 16, 64]
    assert gpu.fitting(large, llama_8b, 79 << 30, gpu.CONTENDERS["megatron-static"].logit_bytes).num_prompts == 4


@pytest.mark.filterwarnings("ignore:The static engine")
def test_megatrons_own_engine_does_the_same_work(tiny):
    from benchmarks.peers.engines import megatron

    folder, prompts = tiny(), [[1, 2, 3], [4, 5, 6]]
    events = mock.patch("torch.cuda.Event", return_value=mock.Mock(elapsed_time=lambda _: 0))
    with stock_megatron.on_cpu(), events:
        engine, samples = megatron.Engine(folder, {}, 1, {"dtype": "float32"}), []
        for workload in (Workload("greedy", 2, 3, 5), Workload("cold", 2, 3, 5, samples=2, temperature=1e-4)):
            engine.reset(workload)
            samples.append(engine.generate(workload, prompts))
    expected = [reference_greedy(folder, prompt, 5) for prompt in prompts]
    assert [sample.tokens for sample in samples[0]] == [tokens for tokens, _ in expected]
    for sample, (tokens, log_probs) in zip(samples[1], [each for each in expected for _ in range(2)], strict=True):
        assert sample.tokens == tokens and sample.log_probs == pytest.approx(log_probs, abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.heavy
def test_engines_run_on_a_model_that_needs_no_download(tmp_path, monkeypatch, capsys):
    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    monkeypatch.setitem(gpu_models.SHAPES, "tiny", shape | {"vocab_size": 400})
    monkeypatch.setattr(gpu, "WORKLOADS", (Workload("large", 2, 5, 3, 2, 1.0), Workload("train", 1, 4, 1)))
    monkeypatch.setitem(gpu.CONTENDERS, "absent", gpu.Contender("no_such_package", "none"))
    flags = f"--device cuda --model tiny --engines megaroll,transformers,absent --runs 2 --cache {tmp_path}".split()
    gpu.main(arguments.parse([*flags, "--output", str(tmp_path)]), gpu.Machine("cpu", "CPU", 1 << 30, Limits(1e9, 1e9)))
    (results,) = json.loads((tmp_path / "results.json").read_text())["models"]
    runs = {name: {work: len(speeds) for work, speeds in each.items()} for name, each in results["speeds"].items()}
    assert runs == {name: {"large": 2, "train": 2} for name in ("megaroll", "transformers")}
    printed, progress = capsys.readouterr()
    order = [line.split()[2] for line in progress.splitlines() if line.endswith("tokens/s")]
    assert order == ["megaroll", "transformers"] * 2 + ["transformers", "megaroll"] * 2
    assert not list(tmp_path.rglob("*.safetensors"))
    assert all(text in printed for text in ("over transformers", "over roofline", "absent is not installed"))
