"""Two real ranks. One launch runs all the jobs of `support/rl_ranks.py`, as starting ranks is slow."""

import json

import pytest
import torch
from support import forked, rl_ranks, training
from support.paths import ROOT

import megaroll
from megaroll.checkpoints.source import open_checkpoint

CASES = {
    "exact": [("gpt", "tp"), ("gpt", "pp"), ("moe", "ep")],
    "separate": [
        ("llama", "tp", "dp", 20),
        ("gpt", "pp", "tp", 2),
        ("moe", "ep", "tp", 2),
        ("windowed", "tp", "pp", 2),
    ],
    "gradients": [
        *[(name, "tp") for name in ("gpt", "windowed", "latent", "moe")],
        *[(name, layout) for name in ("gpt", "moe") for layout in ("pp", "dp")],
        ("moe", "ep"),
    ],
    "on_stock": [("llama", "pp"), ("llama", "vpp"), ("gpt", "tp"), ("moe", "tp-ep")],
    "under_ddp": [("gpt", "pp"), ("moe", "ep")],
    "scheduled": [
        ("gpt", "tp", True),
        ("moe", "tp", True),
        ("windowed", "tp", True),
        ("latent", "tp", True),
        ("llama", "pp", False),
    ],
    "distributed_optimizer": [(False,), (True,)],
    "pieces": [("pp",), ("ep",)],
    "saved": [("gpt", "tp"), ("moe", "ep"), ("llama", "pp")],
    "idle_replica": [()],
    "refusals": [()],
    "out_of_memory": [("storing", "live"), ("sending", "live"), ("storing", "files"), ("sending", "save")],
}


@pytest.fixture(scope="module")
def launched(runs):
    jobs = [[call, *case] for call, cases in CASES.items() for case in cases]
    (runs / "jobs.json").write_text(json.dumps(jobs))
    done = forked.run_ranks(2, ROOT / "tests" / "support" / "rl_ranks.py", runs)
    assert done.returncode == 0, done.stderr[-6000:]
    results = [json.loads((runs / f"results.{rank}.json").read_text()) for rank in range(2)]
    return lambda *job: [each[json.dumps(job)] for each in results]


def cases(*calls):
    jobs = [(call, *case) for call in calls for case in CASES[call]]
    return pytest.mark.parametrize("job", jobs, ids=lambda job: "-".join(map(str, job)))


@cases("exact", "separate")
def test_rollouts_and_trainer_never_differ(launched, job):
    first, second = launched(*job)
    training.assert_trained_exactly(first, *job[4:])
    assert second == first


@cases("gradients", "under_ddp", "scheduled")
def test_gradients_are_those_of_one_stock_model(launched, job):
    assert max(launched(*job)) < 1e-4


@cases("on_stock")
def test_stock_chunks_are_exact_and_a_write_on_one_rank_is_noticed(launched, job):
    for found in launched(*job):
        assert found["gradients"] < 1e-4
        assert found["mismatch"] == [False, False] and found["versions"] == [0, 1]
        assert found["scores"][0] != found["scores"][1]


@cases("distributed_optimizer")
def test_a_stock_trainer_is_followed_and_left_alone(launched, job):
    first, second = launched(*job)
    assert first["tokens"][:2] != second["tokens"][:2]
    for found in (first, second):
        without, between = found["losses"]
        assert without == between and without[-1] < without[0]
        assert len(found["errors"]) == 8 and max(found["errors"]) < 1e-4
        assert found["version"] == 3


def test_experts_finish_when_a_replica_has_no_prompts(launched):
    busy, idle = launched("idle_replica")
    assert busy[:3] == [4, 2, True] and idle[:3] == [0, 0, True]
    assert "one has no tokens" in busy[3] and idle[3] == busy[3]


@cases("pieces")
def test_cut_and_resumed_turns_are_those_of_one_process(launched, runs, job):
    with megaroll.load(runs / "moe") as engine:
        whole, _ = training.in_pieces(engine, None, routed_experts=True)
    for found, calls in launched(*job):
        assert found == whole and calls > 1


def test_what_one_rank_refuses_fails_on_all_and_changes_nothing(launched):
    causes = ["NaN", "[31, 48]", "different sources", "another model", "different calls", "outside", "exists"]
    for found in launched("refusals"):
        assert found["same"] and found["changed"]
        for cause, error in zip(causes, found["errors"], strict=True):
            assert cause in error


@cases("out_of_memory")
def test_a_rank_without_memory_fails_all_and_a_later_update_mends_them(launched, runs, job):
    for refusal, version, same in launched(*job):
        assert refusal is None if job[2] == "save" else "call update_weights" in refusal
        assert version == 1 and same
    assert not list(runs.glob("unfinished/iter_*"))


@cases("saved")
def test_a_sharded_model_saves_its_whole_weights(launched, runs, job):
    first, second = launched(*job)
    checkpoint, expected = open_checkpoint(first), torch.load(runs / f"{job[1]}.pt")["weights"]
    assert first == second and checkpoint.iteration == 5
    assert all(torch.equal(checkpoint.read(name), expected[name]) for name in checkpoint.tensors)


def test_virtual_stages_can_share_one_layer_spec(tmp_path):
    first, second = forked.run(tmp_path, {"spec": (2, rl_ranks.layer_spec_in_virtual_stages)})["spec"]
    assert first == {1: False, 3: True} and second == {2: True, 4: False}
