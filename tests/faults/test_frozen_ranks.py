"""Ranks that freeze, and callbacks that never return. A job that these tests wait for cannot end in any other way."""

import json
import re
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import forked, frozen_ranks
from support.command import MEGAROLL, TIMEOUT, finish, started, torchrun, wait_until
from support.router import routing
from support.server import listening, serving
from support.traffic import completion, later

import megaroll
from megaroll.models.parallel.heartbeat import Cause, Heartbeat

SILENT = "has sent no heartbeat"
heavy = pytest.mark.heavy


def ranks_of(process):
    return sorted(psutil.Process(process.pid).children(), key=lambda child: child.environ()["RANK"])


def is_gone(rank):
    with suppress(psutil.NoSuchProcess):
        return rank.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("world", "options", "fault", "culprit", "cause"),
    [
        (2, {"tensor_parallel": 2}, "step", 1, SILENT),
        pytest.param(2, {"pipeline_parallel": 2}, "step", 0, SILENT, marks=heavy),
        pytest.param(4, {}, "pause", 2, SILENT, marks=heavy),
        pytest.param(2, {"tensor_parallel": 2}, "logits processor", 0, "has been in a logits processor", marks=heavy),
        pytest.param(2, {}, "tokenizer", 1, "has been in the tokenizer", marks=heavy),
        pytest.param(2, {}, "environment", 0, "has been in a rollout's environment", marks=heavy),
    ],
)
def test_every_other_rank_raises_and_names_the_one_that_stalled(tiny, tmp_path, world, options, fault, culprit, cause):
    with forked.started_ranks(
        world, frozen_ranks.__file__, json.dumps([str(tiny()), str(tmp_path), fault, culprit, options])
    ) as ranks:
        for number in set(range(world)) - {culprit}:
            report = tmp_path / f"{number}.txt"
            wait_until(report.exists, ranks[number])
            assert re.match(f"RankError: Rank {culprit} {cause}.*timeout_seconds", report.read_text())


@heavy
def test_the_ring_closes_over_a_rank_that_has_left(tiny, tmp_path):
    """Rank 0 would have been the one to watch rank 3, for which rank 2 waits."""
    arguments = [
        str(tiny()),
        str(tmp_path),
        "step after replica 0 left",
        3,
        {"tensor_parallel": 2, "share_prompts": False},
    ]
    with forked.started_ranks(4, frozen_ranks.__file__, json.dumps(arguments)) as ranks:
        wait_until((tmp_path / "2.txt").exists, ranks[2])
    assert (tmp_path / "2.txt").read_text().startswith(f"RankError: Rank 3 {SILENT}")


@heavy
def test_a_long_pause_and_a_long_step_are_no_stall(tiny, tmp_path):
    for before, after in forked.run(tmp_path, {"slow": (2, frozen_ranks.slow_but_alive, tiny())})["slow"]:
        assert before == after


def test_attach_leaves_no_trace_in_the_trainer(tiny, tmp_path):
    for before, after, seconds in forked.run(tmp_path, {"attach": (2, frozen_ranks.traces_of_attach, tiny())})[
        "attach"
    ]:
        assert before == after and seconds == 900


@pytest.mark.parametrize("stages", [2, pytest.param(3, marks=heavy)])
def test_a_stream_of_routed_experts_is_left_after_the_other_stages_have_closed(tiny, tmp_path, stages):
    folder = tiny("mixtral", num_hidden_layers=3)
    jobs = {world: (world, frozen_ranks.routes_after_the_followers_left, folder) for world in (1, stages)}
    found = forked.run(tmp_path, jobs)
    assert found[stages] == found[1] * stages and len(found[1][0][0][0]) == 3


def test_time_in_which_a_job_is_suspended_is_no_stall(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    heartbeat = Heartbeat(0, timeout_seconds=10)

    def tick_after(seconds):
        now[0] += seconds
        return heartbeat.tick()

    with heartbeat.callback(Cause.DECODING):
        assert [tick_after(seconds) for seconds in (1, 86_400, *[1] * 7)] == [None] * 9
        assert tick_after(1) == (0, Cause.DECODING, 10)
    assert tick_after(1) is None and heartbeat.stall is None


@pytest.mark.parametrize("seconds", [0, float("nan"), "60", None])
def test_a_wrong_timeout_is_refused(tiny, seconds):
    with pytest.raises(megaroll.MegarollError, match="timeout_seconds"):
        megaroll.load(tiny(), timeout_seconds=seconds)


@heavy
def test_health_and_the_router_follow_a_frozen_rank_and_sigterm_ends_the_server(tiny):
    with serving(tiny(), "--tp", 2, "--drain-seconds", 3600) as server, routing([server.url]) as router:
        ranks = ranks_of(server.process)
        router.wait_for("ready")
        for thaws in (True, False):
            ranks[1].suspend()
            answer = later(server.send, "/v1/completions", completion([5, 6], max_tokens=2))
            wait_until(lambda: server.send("/health", method="GET").status_code == 503, server.process)
            assert f"Rank 1 {SILENT}" in server.send("/health", method="GET").text
            router.wait_for("down")
            if thaws:
                ranks[1].resume()
                assert answer.result().status_code == 200
                router.wait_for("ready")
        server.process.terminate()
        assert answer.result().status_code == 503
        assert server.process.wait(TIMEOUT) == 1 and all(map(is_gone, ranks))
        assert server.log.count("Error:") == 1 and f"Error: Rank 1 {SILENT}" in server.log


@heavy
def test_sigterm_ends_a_server_whose_first_rank_is_frozen(tiny):
    with serving(tiny(), "--tp", 2, "--drain-seconds", 0) as server:
        ranks = ranks_of(server.process)
        ranks[0].suspend()
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 1 and all(map(is_gone, ranks))
        assert "Error: Rank 0 did not exit" in server.log


@pytest.mark.slow  # torchrun gives a frozen rank 30 s before it kills it
def test_sigterm_ends_a_server_with_a_frozen_rank_under_torchrun(tiny):
    with serving(tiny(), "--tp", 2, launcher=(*torchrun(2), "-m", "megaroll")) as server:
        ranks = ranks_of(server.process)
        ranks[1].suspend()
        server.process.terminate()
        assert server.process.wait(TIMEOUT) != 0 and all(map(is_gone, ranks))


STUCK_SERVER = """
import pathlib, sys, threading
from megaroll.cli import main
from megaroll.controllers.text import TextGenerationController

def never_returns(*_):
    pathlib.Path(__file__).with_name("stuck").touch()
    threading.Event().wait()

TextGenerationController.after_token = never_returns
main()
"""


@heavy
@pytest.mark.parametrize("signalled", [False, True])
def test_a_server_of_one_process_ends_when_its_detokenizer_is_stuck(tiny, tmp_path, signalled):
    (tmp_path / "serve.py").write_text(STUCK_SERVER)
    flags = ["--drain-seconds", 0] if signalled else ["--timeout-seconds", 4]
    with listening(tmp_path / "serve.py", "serve", tiny(), "--port", 0, *flags, fork=True) as server:
        later(server.send, "/v1/completions", completion([5, 6]))
        wait_until((tmp_path / "stuck").exists, server.process)
        if signalled:
            server.process.terminate()
        assert server.process.wait(TIMEOUT) == 1
        assert ("Error: The engine was still busy" if signalled else "Error: Rank 0 has been in a logits") in server.log


@pytest.fixture
def endless_generate(tiny, tmp_path):
    """It would take hours."""
    (tmp_path / "in.txt").write_text("a\n" * 5000)
    output = tmp_path / "out.jsonl"
    flags = ["--max-tokens", 200, "--ignore-eos", "--max-batch-size", 1, "--tp", 2]
    command = ["generate", tiny(), "--input", tmp_path / "in.txt", "--output", output, *flags]
    return command, lambda: output.exists() and output.stat().st_size > 0


@heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads the ranks' environment")
@pytest.mark.parametrize("signalled", [False, True])
def test_a_command_with_a_frozen_rank_ends_by_its_timeout_or_by_sigterm(endless_generate, signalled):
    command, has_rows = endless_generate
    with started(MEGAROLL, *command, "--timeout-seconds", 3600 if signalled else 10) as process:
        wait_until(has_rows, process)
        ranks = ranks_of(process)
        ranks[1].suspend()
        if signalled:
            process.terminate()
        process.wait(TIMEOUT)
        assert all(map(is_gone, ranks))
        result = finish(process)
    if signalled:
        assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")
    else:
        assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith(f"Error: Rank 1 {SILENT}")
