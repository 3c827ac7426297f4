"""`scripts/benchmark counts` holds the CUDA path to its budgets, and fails when one is passed."""

import sys

import pytest
import torch
from support import command
from support.paths import ROOT

pytest.importorskip("triton")
sys.path.insert(0, str(ROOT / "scripts"))

from benchmarks import counts

pytestmark = pytest.mark.triton


def run(*flags):
    arguments = sys.executable, "-m", "benchmarks.counts", *flags
    with command.started(*arguments, PYTHONPATH=str(ROOT / "scripts"), OMP_NUM_THREADS="1") as process:
        result = command.finish(process)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.heavy
def test_launches_waits_and_traffic_are_within_their_budgets():
    assert run("--no-compile").count("Qwen3-30B-A3B") == 10


@pytest.mark.slow
def test_no_kernel_spills():
    assert "_attend" in run()


def test_waits_and_launches_are_seen_and_views_are_not():
    x = torch.empty(4, device="meta")
    with counts.Tally(1) as tally:
        (x[:2] + 1).cpu()
        x.view(2, 2).sum().item()
        x.tolist()
        torch.ones(4).to("meta")
        torch.ones(4).to("meta", non_blocking=True)
    assert tally.counts == {"launches": 2, "waits": 4}


def test_a_passed_budget_is_a_failure(monkeypatch, capsys):
    assert counts.run([], [], compiles=False) == 0
    monkeypatch.setattr(counts.work_lists, "_shares_prefix", lambda step, tokens, may_share: may_share & False)
    assert counts.run([], [], compiles=False) == 2 == capsys.readouterr().out.count("OVER BUDGET")


@pytest.mark.parametrize(("count", "is_listed", "fails"), [(2, 0, 0), (3, 0, 1), (4, 1, 0), (5, 1, 1), (2, 1, 1)])
def test_a_miss_passes_only_as_listed(count, is_listed, fails):
    row = counts.judged([], {"traffic": count}, {"traffic": 2}, [counts.all_parts(4)] * is_listed)
    assert len(row.failures) == fails
