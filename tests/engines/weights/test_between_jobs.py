"""Sharded weight updates between separate jobs of several ranks, and senders that die midway."""

import sys

import pytest
from support import command, forked, transfer_jobs
from support import stock_megatron as stock
from support.transfer_jobs import fresh, outcomes, outputs, write_cases

import megaroll
from megaroll import rl

sys.path.insert(0, str(command.ROOT / "scripts"))

from benchmarks import namespaces
from benchmarks.errors import BenchmarkError

pytestmark = pytest.mark.heavy

SCRIPT = transfer_jobs.__file__
TP, PP, EP = ({f"{kind}_parallel": 2} for kind in ("tensor", "pipeline", "expert"))
LOST = "The engine refuses requests until an update succeeds."
KEPT = "The old weights stay in use."


@pytest.fixture
def case(tiny):
    def make(family, trainer, engine, in_place, config=(), **more):
        folders = {"old": tiny(family, **dict(config)), "new": tiny(family, seed=1, **dict(config))}
        return folders | {"trainer": trainer, "engine": engine, "in_place": in_place} | more

    return make


def negated(folder):
    with megaroll.load(folder, kv_cache_tokens=256) as engine:
        engine.update_weights(transfer_jobs.negate(rl.training_model(folder)))
        return outputs(engine)


def check(folder, cases):
    """Every rank of the engine has the bits of one process that loaded the same weights."""
    ranks = outcomes(folder, "engine")
    assert ranks and all(len(rank) == len(cases) for rank in ranks)
    for case, *by_rank in zip(cases, *ranks, strict=True):
        old, new = fresh(case["old"]), fresh(case["new"])
        fails = bool({"signal", "command"} & case.keys())
        second = new if fails or "args" in case else negated(case["new"])
        for outcome in by_rank:
            assert (outcome["before"], outcome["first"]) == (old, new) and old != new, case
            if not fails:
                assert (outcome["error"], outcome["second"], outcome["version"]) == (None, second, 4), case
                continue
            assert outcome["version"] == 3 and outcome["mended"] == old
            assert outcome["seconds"] < (4 * case["timeout_seconds"] if "timeout_seconds" in case else 60)
            if case["in_place"]:
                assert outcome["error"].endswith(LOST) and "no whole set of weights" in outcome["second"]
            else:
                assert outcome["error"].endswith(KEPT) and outcome["second"] == new


def play(folder, cases, num_trainers, num_engines):
    write_cases(folder, cases)
    with forked.started_ranks(num_trainers, SCRIPT, "trainer", folder, "127.0.0.1") as trainers:
        done = forked.run_ranks(num_engines, SCRIPT, "engine", folder, "127.0.0.1")
    assert done.returncode == 0, done.stderr[-3000:] + "".join(rank.communicate()[1][-2000:] for rank in trainers)
    check(folder, cases)


def test_two_torchrun_jobs_in_two_network_namespaces(case, tmp_path):
    """The cable is slowed, so that it is cut, and the trainer killed, in the middle of a message."""
    slow = {"before": namespaces.limit_command("20mbit"), "at_byte": 1_500_000, "bucket_bytes": 64 << 20}
    wide = {"vocab_size": 16000}
    cut = {"command": "ip link set wire down", "after": "ip link set wire up", "timeout_seconds": 12}
    cases = [
        case("llama", TP, PP, True, {"vocab_size": 321, "tie_word_embeddings": True}),
        case("qwen3_moe", EP, TP, False),
        case("llama", PP, TP, False, wide, **slow, **cut),
        case("llama", TP, {}, True, wide, **slow, command="kill -KILL $PPID"),
    ]
    write_cases(tmp_path, cases)
    try:
        with namespaces.two_hosts():
            pass
    except BenchmarkError as error:
        pytest.skip(str(error))
    with namespaces.two_hosts() as (first, second):
        words = [*command.torchrun(2), SCRIPT]
        env = {"PYTHONPATH": str(command.ROOT / "tests"), "OMP_NUM_THREADS": "1"}
        with command.started(*first.prefix, *words, "trainer", tmp_path, first.address, **env) as trainer:
            done = command.run(*second.prefix, *words, "engine", tmp_path, first.address, **env)
            assert done.returncode == 0, done.stderr[-4000:]
            assert command.finish(trainer).returncode != 0
    check(tmp_path, cases)
    for rank in outcomes(tmp_path, "trainer"):
        assert [outcome["error"] is None for outcome in rank] == [True, True, False]


def test_any_layout_to_any_other(case, tmp_path):
    args = stock.MOE_ARGS | {"num_layers": 4, "num_query_groups": 1}
    with stock.on_cpu():
        old, new = (stock.save_dist(stock.build(args, seed), args, tmp_path / str(seed)) for seed in (0, 1))
    virtual = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    folded = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1}
    cases = [
        case("gpt2", TP | PP, {}, True, {"vocab_size": 323}),
        case("qwen2", {"tensor_parallel": 4}, TP, False, {"vocab_size": 323}),
        case("mixtral", TP | EP, PP, True),
        case("qwen3_next", TP, PP, True),
        case("nemotron_h", {}, TP, True),
        {"old": old, "new": new, "args": args, "trainer": virtual, "engine": EP, "in_place": True},
        {"old": old, "new": new, "args": args, "trainer": folded, "engine": TP, "in_place": False},
    ]
    play(tmp_path, cases, 4, 2)


@pytest.mark.parametrize(
    ("in_place", "mishap"), [(False, {"signal": "SIGKILL"}), (True, {"signal": "SIGSTOP", "timeout_seconds": 10})]
)
def test_one_sending_rank_dies_or_freezes(case, tmp_path, in_place, mishap):
    """The engine's first stage gets all of its weights, and must not use them."""
    play(tmp_path, [case("llama", PP, PP, in_place, at_message=9, **mishap)], 2, 2)
