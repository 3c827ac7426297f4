"""`megaroll route` as a process."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.command import MEGAROLL, assert_one_line, finish, run_here, started
from support.foreign_worker import EVENT, complete
from support.router import Client, eventually
from support.server import listening

# The command, and then what it has imported of torch and Megatron.
WATCHED = """
import atexit, sys
atexit.register(lambda: print([n for n, m in sys.modules.items() if m and n.split(".")[0] in ("torch", "megatron")]))
from megaroll.cli import main
main()
"""


def test_it_listens_on_loopback_imports_no_torch_and_drains(pair, tmp_path):
    from support.tiny_hf import tiny_tokenizer

    tiny_tokenizer().save_pretrained(tmp_path)
    go_on = threading.Event()
    pair[1].routes["/v1/completions"] = lambda exchange: go_on.wait(60) and complete(exchange)
    pair[0].routes["/v1/completions"] = lambda each: (each.start(), each.chunk(EVENT), each.wait_for_close())
    flags = ["--worker", pair[0].url, pair[1].url, "--port", 0, "--tokenizer", tmp_path, "--drain-seconds", 2]
    with started(sys.executable, "-c", WATCHED, "route", *flags) as process, ThreadPoolExecutor() as pool:
        line = process.stderr.readline()
        assert line.startswith("Listening on http://127.0.0.1:"), line + finish(process).stderr
        router = Client(line.split()[-1])
        assert router.worker_for(messages=[{"role": "user", "content": "Why is the sky blue?"}]) == pair[0].url
        finishing = pool.submit(router.worker_for, prompt="a")
        eventually(pair[1].paths)
        endless = router.post("/v1/completions", {"prompt": "b"}, stream=True)
        assert router.metric("prompts_total", source="tokenizer") == 3

        process.send_signal(signal.SIGTERM)
        eventually(lambda: all(each.status != "LISTEN" for each in psutil.Process(process.pid).net_connections()))
        go_on.set()
        assert finishing.result() == pair[1].url
        assert endless.content.startswith(EVENT + b'data: {"error"')
        result = finish(process)
    assert (result.returncode, result.stdout) == (0, "[]\n") and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--worker URL"),
        (["--worker", "no url"], "must look like"),
        (["--enable-control", "--policy", "random"], "round-robin"),
        (["--enable-control", "--tree-size", "0"], "--tree-size"),
        (["--enable-control", "--hit-weight", "nan"], "--hit-weight"),
        (["--enable-control", "--worker-api-key", "a\nb"], "control character"),
    ],
)
def test_mistakes(capfd, flags, cause):
    assert_one_line(run_here(capfd, "route", "--port", 0, *flags), cause)


def test_a_worker_that_starts_late_is_reported_down_and_then_ready(new_worker):
    gone = new_worker()
    gone.stop()
    with listening(MEGAROLL, "route", "--worker", gone.url, "--port", 0, "--health-interval", 0.05) as router:
        assert f"Warning: {gone.url} is down: it refuses connections" in router.log
        new_worker(gone.server_port)
        eventually(lambda: f"Info: {gone.url} is ready" in router.log)
