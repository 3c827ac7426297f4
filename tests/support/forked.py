"""Real processes, forked from a server that has imported torch, Megatron and megaroll once. That saves seconds each.

A forked process has its own arguments, environment, streams and process group, but what libraries read as they are
imported is fixed: one OpenMP thread, the hub offline, and one hash seed. It also skips the interpreter's teardown.
To test any of that, or imports, or torchrun itself, start a fresh interpreter with `support.command`.
"""

import functools
import gc
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from support import command
from support.paths import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_FIXED = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
_ORIGINAL_ENVIRONMENT = dict(os.environ)  # the server outlives the test that starts it, and that test's patches


class Process:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, before, env):
        _start_server()
        readers, writers = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(2)), strict=True)
        self.args = args
        self._process = _CONTEXT.Process(target=_main, args=(args, before, env, writers))
        self._process.start()
        self.pid, self.sentinel = self._process.pid, self._process.sentinel
        for writer in writers:
            writer.close()
        threads = ThreadPoolExecutor(2)
        self._streams = [threads.submit(_read, reader) for reader in readers]
        threads.shutdown(wait=False)

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return [stream.result(timeout) for stream in self._streams]

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def started(script, *arguments, before=None, **env):
    """As `command.started`, for a Python script, such as `command.MEGAROLL`. The new process first calls `before()`."""
    process = Process([str(word) for word in (script, *arguments)], before, os.environ | _FIXED | env)
    try:
        yield process
    finally:
        process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def started_ranks(world, script, *arguments, **env):
    """Start a script on `world` ranks, with the variables and the store that torchrun gives."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    store = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
    env |= {"MASTER_ADDR": address, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(script, *arguments, RANK=rank, LOCAL_RANK=rank, **env))
            for rank in map(str, range(world))
        ]


def run_ranks(world, script, *arguments, **env):
    """A failure ends them all."""
    with started_ranks(world, script, *arguments, **env) as ranks:
        status = _first_failure(ranks)
    outs, errs = zip(*(rank.communicate(command.TIMEOUT) for rank in ranks), strict=True)
    return subprocess.CompletedProcess(ranks[0].args, status, "".join(outs), "".join(errs))


def run(folder, jobs):
    """`jobs[name]` is (number of ranks, a function of a `support` module, *arguments). Gives each rank's result."""
    results = {}
    for world in sorted({world for world, *_ in jobs.values()}):
        calls = {name: call for name, (size, *call) in jobs.items() if size == world}
        path = folder / f"jobs for {world}"
        path.write_bytes(pickle.dumps(calls))
        done = run_ranks(world, __file__, path)
        assert done.returncode == 0, done.stderr[-6000:]
        ranks = [pickle.loads(path.with_suffix(f".{rank}").read_bytes()) for rank in range(world)]
        results |= {name: [rank[name] for rank in ranks] for name in calls}
    return {name: results[name] for name in jobs}


def write_streams_to(path):
    """For `before`."""
    with open(path, "ab") as file:
        for number in (1, 2):
            os.dup2(file.fileno(), number)


def full_disk():
    """For `before`: as standard error."""
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)


def closed_pipe():
    """For `before`: as standard error."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)


def close_groups():
    """On all ranks, between jobs. Each gloo group left open has a thread that wakes 100 times a second."""
    dist.barrier()
    for group in [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]:
        dist.destroy_process_group(group)
    gc.collect()


@functools.cache
def _start_server():
    paths = filter(None, [_ORIGINAL_ENVIRONMENT.get("PYTHONPATH"), str(ROOT / "tests")])
    environment = _ORIGINAL_ENVIRONMENT | _FIXED | {"PYTHONPATH": os.pathsep.join(paths)}
    _CONTEXT.set_forkserver_preload(["support.preloaded"])
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()


def _first_failure(ranks):
    """Waits for it. The status is 0 if there was none."""
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        ended = wait(running, command.TIMEOUT)
        assert ended, f"The ranks of {ranks[0].args} hang."
        for sentinel in ended:
            if status := running.pop(sentinel).wait():
                return status
    return 0


def _read(pipe):
    with pipe, open(pipe.fileno(), closefd=False) as stream:
        return stream.read()


def _main(args, before, env, streams):
    os.setsid()
    for number, stream in enumerate(streams, 1):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(env)
    torch.default_generator.seed()  # or all processes would draw the same numbers
    np.random.seed()
    sys.argv = args
    if before is not None:
        before()
    runpy.run_path(args[0], run_name="__main__")


def _run_jobs(path):
    dist.init_process_group("gloo")
    results = {}
    for name, (function, *arguments) in pickle.loads(path.read_bytes()).items():
        results[name] = function(*arguments)
        close_groups()
    path.with_suffix(f".{dist.get_rank()}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _run_jobs(Path(sys.argv[1]))
