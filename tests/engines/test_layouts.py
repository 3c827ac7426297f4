"""Every layout gives every rank the bits of one process."""

import functools
import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import command, forked, layout_ranks

SCRIPT = Path(layout_ranks.__file__)
MODELS = {
    # 2 query groups, so at TP 4 two ranks share each; 5 layers, so stages are uneven.
    "llama": {"family": "llama", "num_hidden_layers": 5},
    "gpt2": {"family": "gpt2", "vocab_size": 321},  # biases, tied embeddings, and a vocabulary that TP must pad
    "top-4-of-16": {"family": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4},
}
# World size: (model, TP, PP, EP). Ranks left over are data-parallel.
LAYOUTS = {
    2: [
        *[(model, *layout) for model in MODELS for layout in [(2, 1, 1), (1, 2, 1)]],
        ("llama", 1, 1, 1),
        ("top-4-of-16", 1, 1, 1),
        ("top-4-of-16", 1, 1, 2),
    ],
    4: [
        *[("llama", *layout) for layout in [(4, 1, 1), (2, 2, 1), (1, 4, 1), (1, 2, 1)]],
        *[("top-4-of-16", *layout) for layout in [(4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 2)]],
    ],
}


def layout(tp=1, pp=1, ep=1):
    return {"tensor_parallel": tp, "pipeline_parallel": pp, "expert_parallel": ep}


@pytest.fixture(scope="module")
def folder(tiny):
    return lambda name: str(tiny(**MODELS[name]))


@pytest.fixture(scope="module")
def alone(folder):
    @functools.cache
    def results(name, call="everything"):
        return json.loads(json.dumps(layout_ranks.run({"model": folder(name), "call": call})))

    return results


@pytest.fixture(scope="module")
def launched(folder, tmp_path_factory):
    """`launched(world)[job]` has each rank's result. One launch runs all the jobs, as starting ranks is slow."""

    @functools.cache
    def launch(world, torchrun):
        jobs = {str(case): {"model": folder(case[0]), "load": layout(*case[1:])} for case in LAYOUTS[world]}
        if world == 2:
            own = layout(ep=2) | {"share_prompts": False}
            jobs = {
                "wrong world": {"model": folder("llama"), "load": layout(2, 2)},
                "indivisible": {"model": folder("llama"), "load": layout(3)},
                "missing": {"model": "/no/such/run"},
                "different": {"model": folder("llama"), "load": layout(2), "call": "different_calls"},
                "own": {"model": folder("top-4-of-16"), "load": own, "call": "own_prompts"},
            } | jobs
        path = tmp_path_factory.mktemp("ranks") / "jobs.json"
        path.write_text(json.dumps(jobs))
        if torchrun:
            done = command.run(*command.torchrun(world), SCRIPT, path)
        else:
            done = forked.run_ranks(world, SCRIPT, path)
        ranks = [path.with_suffix(f".{rank}.json") for rank in range(world)]
        return done, [json.loads(rank.read_text()) for rank in ranks if rank.exists()]

    def results(world, job, torchrun=False):
        done, ranks = launch(world, torchrun)
        assert done.returncode == 0 and len(ranks) == world, done.stderr
        return [rank[job] for rank in ranks]

    return results


@pytest.mark.parametrize(
    ("world", "case"),
    [*((2, case) for case in LAYOUTS[2]), *(pytest.param(4, case, marks=pytest.mark.heavy) for case in LAYOUTS[4])],
    ids=str,
)
def test_layout_gives_the_bits_of_one_process(launched, alone, world, case):
    expected = alone(case[0])
    assert expected[-3:] == [0, 0, 0]
    for found in launched(world, str(case)):
        assert found == expected


@pytest.mark.heavy
@pytest.mark.parametrize("case", LAYOUTS[2], ids=str)
def test_so_it_does_under_torchrun(launched, alone, case):
    """Here each rank has a hash seed of its own, and exits as a user's script does."""
    assert launched(2, str(case), torchrun=True) == [alone(case[0])] * 2


@pytest.mark.parametrize(
    ("job", "message"),
    [("wrong world", "world size is 2"), ("indivisible", "TP 3 does not divide"), ("missing", "does not exist")],
)
def test_a_failed_load_is_one_message_on_every_rank(launched, job, message):
    assert all(message in found for found in launched(2, job))


def test_different_calls_raise_everywhere_and_leave_the_engine_usable(launched):
    for message, later_ids in launched(2, "different"):
        assert "different calls" in message and later_ids == [0]


def test_replicas_that_share_experts_finish_when_one_has_no_prompts(launched, alone):
    assert launched(2, "own") == [alone("top-4-of-16", "own_prompts"), []]


@pytest.mark.parametrize(("how", "cut"), [("killed", layout(pp=2)), ("raises", layout(tp=2))])
def test_losing_a_rank_ends_the_others(folder, tmp_path, how, cut):
    """Started without torchrun, which would end the others itself."""
    path = tmp_path / "jobs.json"
    job = {"model": folder("llama"), "load": cut, "call": "lose_a_rank", "arguments": [how]}
    path.write_text(json.dumps({"job": job}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        ranks = [stack.enter_context(forked.started(SCRIPT, path, RANK=r, **world)) for r in "01"]
        done = [command.finish(rank) for rank in ranks]
    assert done[0].returncode == 0, done[0].stderr
    assert json.loads(path.with_suffix(".0.json").read_text())["job"].startswith("RankError")
    if how == "raises":
        assert "the device fell off" in path.with_suffix(".1.json").read_text()


@pytest.mark.heavy
def test_tp_8_has_the_bits_of_tp_1(tiny, tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}  # four ranks share each query group
    jobs = {family: {"model": str(tiny(family, **heads))} for family in ("llama", "qwen3_moe")}
    on_ranks = forked.run(
        tmp_path, {name: (8, layout_ranks.run, job | {"load": layout(8)}) for name, job in jobs.items()}
    )
    for name, job in jobs.items():
        expected = layout_ranks.run(job)
        assert isinstance(expected, list) and on_ranks[name] == [expected] * 8
