"""The server on several ranks."""

import os
import signal
import time

import psutil
import pytest
from support import clients
from support.command import MEGAROLL, TIMEOUT, torchrun
from support.server import serving
from support.traffic import LONG, bits_of, completion, expected_bits, frozen_midway, later

import megaroll

PROMPTS = [[5, 6, 7], [8] * 40, [9, 10]]


def ranks_of(server):
    children = psutil.Process(server.process.pid).children()
    return sorted(children, key=lambda child: child.environ()["RANK"])


def check_requests(server, engine):
    """They arrive one by one, while others run."""
    cases = [
        (PROMPTS[: 1 + seed % 3], {"seed": seed, "n": 1 + seed % 2, "max_tokens": 3 + 2 * seed}) for seed in range(8)
    ]
    answers = [later(server.post, "/v1/completions", completion(prompts, **sampling)) for prompts, sampling in cases]
    assert server.send("/v1/completions", {"prompt": [[5], [10**6], [5]]}).status_code == 400
    for answer, (prompts, sampling) in zip(answers, cases, strict=True):
        assert bits_of(answer.result()) == expected_bits(engine, prompts, **sampling)
    unseeded = server.post("/v1/completions", completion([PROMPTS[0]] * 8, ignore_eos=True))
    assert len({tuple(tokens) for tokens, _ in bits_of(unseeded)}) == 8
    events = server.events("/v1/completions", completion(PROMPTS, **LONG | {"n": 2}))
    next(events)
    events.close()
    server.wait_until_idle()


def check_life(server, first, second, folder):
    check_requests(server, first)
    ranks = ranks_of(server)
    before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
    time.sleep(1)
    assert sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before < 0.25  # one that spun would take its whole share

    assert server.send("/update_weights_from_disk", {"model_path": str(folder.parent)}).status_code in (400, 403)
    sampling = LONG | {"n": 2, "max_tokens": 60}
    aborted = frozen_midway(server, completion(PROMPTS, **LONG))
    server.post("/sleep?level=2")
    server.post("/abort_request", {"abort_all": True})
    assert "abort" in {choice["finish_reason"] for choice in aborted.result()["choices"]}
    server.post("/update_weights_from_disk", {"model_path": str(folder)})
    server.post("/wake_up")
    server.post("/resume")
    check_requests(server, second)

    events = server.events("/v1/completions", completion(PROMPTS[0], **sampling | {"n": 1}))
    received = [next(events)]
    server.process.send_signal(signal.SIGTERM)
    tokens = [token for event in [*received, *events] for token in event["choices"][0]["token_ids"]]
    assert tokens == expected_bits(second, PROMPTS[0], **sampling)[0][0]
    server.process.wait(TIMEOUT)
    assert not any(rank.is_running() for rank in ranks) and "Error:" not in server.log, server.log


@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, []),
        pytest.param(4, ["--pp", 2], marks=pytest.mark.slow),
        pytest.param(4, ["--tp", 2], marks=pytest.mark.slow),
        pytest.param(4, ["--tp", 2, "--pp", 2], marks=pytest.mark.heavy),
    ],
    ids=["dp2", "pp2-dp2", "tp2-dp2", "tp2-pp2"],
)
def test_under_torchrun(root, engine, second_engine, count, layout):
    launcher = [*torchrun(count), "-m", "megaroll"]
    with serving(root / "first", *layout, "--enable-control", "--control-root", root, launcher=launcher) as server:
        clients.check_trl(server.url, engine, root / "adapter")
        check_life(server, engine, second_engine, root / "second")


@pytest.mark.parametrize(
    "layout",
    [pytest.param(["--ep", 2], marks=pytest.mark.heavy), pytest.param(["--ep", 2, "--pp", 2], marks=pytest.mark.slow)],
    ids=["ep2", "ep2-pp2"],
)
def test_replicas_that_share_experts_and_our_own_launcher(tiny, layout):
    first, second = tiny("mixtral"), tiny("mixtral", seed=1)
    with (
        serving(first, *layout, "--enable-control", "--control-root", second) as server,
        megaroll.load(first, device="cpu", num_threads=1) as before,
        megaroll.load(second, device="cpu", num_threads=1) as after,
    ):
        check_life(server, before, after, second)
        assert server.process.returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("layout", "busy"), [(["--tp", 2], True), (["--dp", 2], False)], ids=["busy", "idle"])
def test_a_dead_rank_ends_the_server(root, layout, busy):
    """The launcher is stopped, so rank 0 has to notice by itself, as it must when the rank is on another node."""
    with serving(root / "first", *layout, launcher=(MEGAROLL,)) as server:
        first, second = ranks_of(server)
        if busy:
            events = server.events("/v1/completions", completion(PROMPTS, **LONG))
            next(events)
        os.kill(server.process.pid, signal.SIGSTOP)
        second.kill()
        if busy:
            assert list(events)[-1]["error"]["code"] == 503
        deadline = time.monotonic() + 30
        while first.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.kill(server.process.pid, signal.SIGCONT)
        assert server.process.wait(TIMEOUT) == 1 and "Rank 1 was ended by signal 9" in server.log
