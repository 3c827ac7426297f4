"""Runs the megaroll command: in this process, or in a fresh interpreter. `support.forked` is the way between."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.paths import ROOT as ROOT

from megaroll.cli import main

MEGAROLL = Path(sys.executable).with_name("megaroll")
TIMEOUT = 300  # Only against hangs.


def torchrun(world):
    """The first words of a command."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def run_here(capfd, *arguments):
    """Run it in this process, which has already imported torch."""
    capfd.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["megaroll", *map(str, arguments)])
        main()
    return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capfd.readouterr())


@contextmanager
def started(*command, **env):
    """Start a process in a group of its own, and leave nothing of that group behind."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), env=os.environ | env, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process):
    """Returns only once the process's children have closed its streams too."""
    out, err = process.communicate(timeout=TIMEOUT)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, **env):
    with started(*command, **env) as process:
        return finish(process)


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, finish(process).stderr
        assert time.monotonic() < deadline
        time.sleep(0.01)


def parse_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_one_line(result, cause):
    assert result.returncode != 0 and result.stdout == ""
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1, result.stderr
    assert cause in result.stderr
