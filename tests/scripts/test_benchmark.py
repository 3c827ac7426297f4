"""The benchmark's own arithmetic and plumbing. No engine is installed or timed here."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.paths import ROOT

sys.path.insert(0, str(ROOT / "scripts"))

from benchmarks.errors import BenchmarkError
from benchmarks.peers import __main__ as cli
from benchmarks.peers import arguments, machine, roofline, summary
from benchmarks.peers.engines.sampling import Sampler
from benchmarks.peers.entries import Entry, Precision, Role, llama_cpp_peer
from benchmarks.peers.environments import LLAMA_CPP, OPENVINO, Environment
from benchmarks.peers.measure import Measurements, Trial
from benchmarks.peers.process import WorkerProcess
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.workloads import LONG, SMALL, STANDARD, Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")

SMOLLM2 = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}

# Repeats each prompt's first token. It can stray from that half way, stop early, or hold memory on one workload.
TOY_ENGINE = """
from benchmarks.peers.engines import Adapter, Sample

class Engine(Adapter):
    def generate(self, workload, prompts):
        print("noise on standard output")
        ballast = b"x" * self.settings.get(workload.name, 0)
        count = workload.new_tokens - self.settings.get("missing", 0)
        stray = self.settings.get("stray", 0)
        rows = [[prompt[0] + stray * (at == count // 2) for at in range(count)] for prompt in prompts]
        return [Sample(row, [0.0] * count, "") for row in rows for _ in range(workload.samples)]
"""


def toy(name, role=Role.PEER, precision=Precision.FLOAT32, **settings):
    environment = Environment(name.partition("-")[0], "toy", ("pytest",))
    return Entry(name=name, role=role, precision=precision, environment=environment, arithmetic="", settings=settings)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a model's config and the toy engine."""
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2))
    (tmp_path / "toy.py").write_text(TOY_ENGINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # The real program takes seconds and a gigabyte.
    monkeypatch.setattr(machine, "measure_limits", lambda program, threads: Limits(185e9, 32e9))
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 4 << 30)
    return tmp_path


def run(folder, entries):
    args = arguments.parse(["--cache", str(folder), "--small", "--model", "a<b>&c"])
    return cli.benchmark(args, entries, {"absent": "a reason"}, folder)


def test_roofline_matches_figures_worked_out_separately(folder):
    speeds = [roofline.tokens_per_second(each, Shape.read(folder), Limits(185e9, 32e9)) for each in STANDARD]
    assert speeds == pytest.approx([530, 250, 114, 747], rel=0.01)


def test_a_token_pays_for_its_own_experts_and_a_large_step_reads_them_all(folder):
    experts = {"model_type": "granitemoe", "intermediate_size": 384, "num_local_experts": 16, "num_experts_per_tok": 4}
    dense = Shape.read(folder)
    (folder / "config.json").write_text(json.dumps(SMOLLM2 | experts))
    sparse, routers = Shape.read(folder), 30 * 576 * 16
    assert sparse.layer_weights_used(1) == dense.layer_weights + routers
    assert (
        sparse.layer_weights_used(500) == sparse.layer_weights == replace(dense, ffn_size=6144).layer_weights + routers
    )


def test_the_long_workloads_run_on_request_in_both_sizes():
    assert arguments.parse([]).workloads == [each.name for each in STANDARD]
    assert arguments.parse(["--workloads", "long,reasoning"]).workloads == [each.name for each in LONG]
    assert [each.name for each in SMALL] == [each.name for each in STANDARD + LONG]


def test_a_run_reports_agreement_and_memory_in_every_format(folder, capsys):
    cli.save(run(folder, [toy("ours", Role.OURS, batch=64_000_000), toy("same"), toy("strays", stray=1)]), folder)

    turns = [line.split()[3] for line in capsys.readouterr().err.splitlines() if " rollout " in line]
    assert turns == ["ours", "same", "strays", "same", "strays", "ours", "strays", "ours", "same"]
    figures = {
        each["workload"]["name"]: each["engines"]
        for each in json.loads((folder / "results.json").read_text())["workloads"]
    }
    assert [each["greedy_agreement"] for each in figures["batch"].values()] == [1, 1, 0.5]
    assert figures["rollout"]["ours"]["greedy_agreement"] is None
    assert figures["batch"]["ours"]["peak_bytes"] - figures["single"]["ours"]["peak_bytes"] > 60_000_000
    assert "(ours / strays)" in (folder / "results.md").read_text()
    assert "absent was skipped: a reason" in (folder / "results.md").read_text()
    assert "a<b>&c" in "".join(ElementTree.parse(folder / "results.svg").getroot().itertext())


def test_engines_that_would_not_fit_in_memory_get_the_same_prompts_one_after_the_other(folder, capsys, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 1 << 30)
    report = run(folder, [toy("ours", Role.OURS), toy("same")])

    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    events = [words[0] if words[0] == "Loading" else words[3] for words in lines if {"Loading", "batch"} & {*words}]
    assert events == ["Loading", "ours", "ours", "ours", "Loading", "same", "same", "same"]
    assert report.workloads[1].engines["same"].greedy_agreement == 1 and "not interleaved" in report.title


def test_an_engine_that_does_less_work_is_refused(folder):
    with pytest.raises(BenchmarkError, match="short gave 64 tokens in 32 sequences on rollout, not 3 in each"):
        run(folder, [toy("short", missing=1)])


def test_ratios_are_of_medians_in_equal_precision_and_of_the_fastest_unquantized_modes(folder):
    entries = [toy("ours", Role.OURS), toy("slow"), toy("best"), toy("ours-drafts", Role.OURS, speculation=True)]
    entries += [toy("ours-bf16", Role.OURS, Precision.BFLOAT16), toy("slow-bf16", Role.PEER, Precision.BFLOAT16)]
    entries += [toy("ours-int8", Role.OURS, Precision.INT8), toy("best-int8", Role.PEER, Precision.INT8)]
    seconds = {"ours": [1, 2, 100], "slow": [0.1, 8, 8], "best": [4, 4, 4], "ours-drafts": [0.25] * 3}
    seconds |= {"ours-bf16": [1] * 3, "slow-bf16": [0.5] * 3, "ours-int8": [0.125] * 3, "best-int8": [1] * 3}
    trials = {(name, "single"): [Trial(each, 0, [[0]], [[]]) for each in runs] for name, runs in seconds.items()}
    measured = Measurements(limits=[Limits(185e9, 1e9), Limits(1e9, 32e9)], trials=trials)

    result = summary.summarize(STANDARD[2], entries, Shape.read(folder), measured)

    assert result.best_peers == {"float32": "best", "bfloat16": "slow-bf16", "int8": "best-int8"}
    assert [each.over_best_peer for each in result.engines.values()] == [2, 0.5, 1, 16, 0.5, 1, 8, 1]
    assert result.unquantized_leads == {
        "best": summary.Lead("ours-bf16", "best", 4),
        "slow": summary.Lead("ours-bf16", "slow-bf16", 0.5),
    }
    assert result.engines["ours"].roofline_share == pytest.approx(64 / 114, rel=0.01)


def test_a_worker_is_stopped_between_requests_and_gone_afterwards(folder):
    with WorkerProcess("toy", Path(sys.executable), "toy", folder / "log", {}) as worker:
        worker.ask("load", model="", exports={}, threads=1, settings={}, packages=[])
        assert "T (stopped)" in Path(f"/proc/{worker.process.pid}/status").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(worker.process.pid, 0)


def test_a_worker_that_dies_gives_its_cause(folder):
    with pytest.raises(BenchmarkError, match=r"lost failed to load: .*No module named 'absent'"):
        run(folder, [replace(toy("lost"), environment=Environment("lost", "absent", ()))])


def test_the_peers_sampler_draws_from_the_softmax():
    logits = np.full(600, -50.0, dtype=np.float32)
    logits[[3, 5, 599]] = np.log([0.6, 0.1, 0.3]) + 7
    sampler = Sampler(Workload("draws", num_prompts=4000, prompt_tokens=1, new_tokens=1, temperature=1.0))
    sampler.rng = np.random.default_rng(0)

    tokens = sampler.sample(np.broadcast_to(logits, (4000, 600)))

    assert np.bincount(tokens)[[3, 5, 599]] / 4000 == pytest.approx([0.6, 0.1, 0.3], abs=0.03)
    assert np.ravel(sampler.log_probs) == pytest.approx(logits[tokens] - 7, abs=1e-5)


def test_bfloat16_modes_are_skipped_only_where_the_processor_lacks_them():
    args = arguments.parse(["--engines", "OpenVINO", "--reduced-precision"])
    entries, skipped = cli.choose_entries(args, {"avx2"})
    assert [entry.name for entry in entries] == ["openvino", "openvino-int8"]
    assert list(skipped) == ["openvino-bf16"]
    assert cli.choose_entries(args, {"amx_bf16"})[1] == {}


def test_only_native_builds_are_kept_by_processor(tmp_path, monkeypatch):
    before = LLAMA_CPP.folder(tmp_path), OPENVINO.folder(tmp_path)
    features = machine.features()
    monkeypatch.setattr(machine, "features", lambda: features ^ {"avx512f"})
    assert LLAMA_CPP.folder(tmp_path) != before[0] and OPENVINO.folder(tmp_path) == before[1]


@pytest.mark.parametrize("features", [{"avx2"}, {"avx2", "avx512f"}])
def test_llama_cpp_exports_just_the_weights_that_it_runs(features):
    entry = llama_cpp_peer(features)
    used = {(entry.settings | entry.settings.get(each.name, {}))["weight_format"] for each in STANDARD}
    assert used == set(entry.weight_formats)


@pytest.mark.parametrize("flag, value", [("--engines", "vllm"), ("--workloads", "decode"), ("--runs", "0")])
def test_a_bad_option_is_named(flag, value, capsys):
    with pytest.raises(SystemExit):
        arguments.parse([flag, value])
    assert f"{flag}: '{value}' is not" in capsys.readouterr().err
