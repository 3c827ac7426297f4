"""Starts a real `megaroll serve` on a free port."""

import functools
import json
import re
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import forked
from support.command import MEGAROLL, TIMEOUT, started, wait_until

MODEL = "tiny"


@dataclass
class Server:
    url: str
    process: object = None
    log_file: Path = None

    @property
    def log(self):
        return self.log_file.read_text()

    def send(self, path, body=None, method="POST", **options):
        return requests.request(method, self.url + path, json=body, timeout=TIMEOUT, **options)

    def post(self, path, body=None, method="POST", **options):
        """The JSON of an answer that must be a success, and strict."""
        response = self.send(path, body, method, **options)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def get(self, path, **options):
        return self.post(path, method="GET", **options)

    def events(self, path, body, **options):
        with self.send(path, body | {"stream": True}, stream=True, **options) as response:
            assert response.status_code == 200, response.text
            for line in response.iter_lines(chunk_size=None):
                if line and line != b"data: [DONE]":
                    yield strict_json(line.removeprefix(b"data: "))

    def metrics(self):
        """By their names without `vllm:`, summed over their labels."""
        values = {}
        for family in text_string_to_metric_families(self.send("/metrics", method="GET").text):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                values[name] = values.get(name, 0) + sample.value
        return values

    def wait_for(self, **expected):
        """Until the metrics have these values."""
        deadline = time.monotonic() + TIMEOUT / 5
        while (found := {name: value for name, value in self.metrics().items() if name in expected}) != expected:
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def wait_until_idle(self):
        self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@contextmanager
def listening(*command, fork=False, **env):
    """A command that prints the URL that it listens on. Its output goes to a file, so that no pipe fills up."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        if fork:
            starting = forked.started(*command, before=functools.partial(forked.write_streams_to, log), **env)
        else:
            starting = started("sh", "-c", f'exec "$@" >{log} 2>&1', "sh", *command, **env)
        with starting as process, _ending_children(process):
            try:
                wait_until(lambda: re.search(r"Listening on \S+\n", log.read_text()), process)
            except AssertionError:
                raise AssertionError(log.read_text()) from None
            yield Server(re.search(r"Listening on (\S+)", log.read_text())[1], process, log)


@contextmanager
def _ending_children(process):
    """torchrun starts each rank in a group of its own."""
    try:
        yield
    finally:
        for child in psutil.Process(process.pid).children() if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()


def serving(source, *flags, launcher=None, **env):
    """`with serving(folder, "--enable-control") as server`. The model's name is MODEL, and it takes one thread.

    The process is forked, unless a `launcher`, such as `(MEGAROLL,)`, starts it afresh.
    """
    defaults = ["--port", 0, "--served-model-name", MODEL, "--device", "cpu", "--num-threads", 1]
    return listening(*launcher or [MEGAROLL], "serve", source, *defaults, *flags, fork=not launcher, **env)
