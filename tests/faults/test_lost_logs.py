"""Standard error that takes no more: the lines are lost, and the work and the exit status stay as they were."""

import socket
import sys

import pytest
import requests
from support import forked
from support.command import MEGAROLL, TIMEOUT, finish, parse_rows, run, wait_until
from support.server import Server
from support.traffic import completion

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_healthy(url):
    try:
        return requests.get(f"{url}/health", timeout=TIMEOUT).status_code == 200
    except requests.ConnectionError:
        return False


@pytest.fixture
def generate(tiny, tmp_path):
    """Its first prompt is too long, which gives a warning."""
    (tmp_path / "in.txt").write_text("long " * 500 + "\n" + "a\n" * 19)
    return ["generate", tiny(), "--input", tmp_path / "in.txt", "--max-tokens", 2]


@pytest.mark.parametrize("progress_bar", ["0", "1"])
@pytest.mark.parametrize("fault", [forked.full_disk, forked.closed_pipe])
def test_generate_writes_every_row(generate, fault, progress_bar):
    with forked.started(MEGAROLL, *generate, before=fault, TTY_COMPATIBLE=progress_bar) as process:
        result = finish(process)
    assert result.returncode == 0
    assert [bool(row["error"]) for row in parse_rows(result.stdout)] == [True] + [False] * 19


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_failure_keeps_its_status_through_pythons_exit(redirection):
    result = run("sh", "-c", f'exec "$@" {redirection}', "sh", MEGAROLL, "generate", "--no-such-flag")
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.heavy
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_so_does_a_success_of_several_ranks(generate, redirection):
    result = run("sh", "-c", f'exec "$@" {redirection}', "sh", MEGAROLL, *generate, "--tp", 2)
    assert result.returncode == 0 and len(parse_rows(result.stdout)) == 20


def test_a_server_and_its_router_go_on(tiny):
    """The router logs that its worker is down, and then that it is ready."""
    worker, router = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    route = ["route", worker, "--port", router.rpartition(":")[2], "--health-interval", 0.05]
    serve = ["serve", tiny(), "--port", worker.rpartition(":")[2]]
    with (
        forked.started(MEGAROLL, *route, before=forked.closed_pipe) as routing,
        forked.started(MEGAROLL, *serve, before=forked.full_disk) as serving,
    ):
        wait_until(lambda: is_healthy(worker), serving)
        wait_until(lambda: is_healthy(router), routing)
        assert Server(router).post("/v1/completions", completion([5, 6], max_tokens=2))["choices"]
        for process in (routing, serving):
            process.terminate()
            assert process.wait(TIMEOUT) == 0
