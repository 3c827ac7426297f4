"""A Ray cluster of two nodes on this machine, with room for one rank on each. Start it only with loopback alone."""

import inspect
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from support.paths import ROOT

ENVIRONMENT = {
    "VERL_PLATFORM": "cpu",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(ROOT / "tests"),
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",  # the fork server reads it as it imports Ray
    "RAY_DEDUP_LOGS": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: the address is loopback, and Ray looks for no other
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_register_timeout_seconds": "180",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_raylet_start_wait_time_s": "90",
}
# None of the plug-in's own modules, so that each process still has to find those as it would for a user.
_PRELOADED = (
    *("megaroll.loading", "megaroll.rl", "megaroll.attaching"),
    *("verl.workers.engine", "verl.trainer.ppo.v1", "verl.workers.rollout.utils"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.processing_auto"),
)


class Cluster(NamedTuple):
    address: str
    python: list[str]

    @property
    def py_executable(self):
        return shlex.join(self.python)


@contextmanager
def fork_server(folder):
    """Gives the command that stands in for `python`."""
    script = str(Path(__file__).with_name("fork_python.py"))
    log = folder / "server.log"
    with tempfile.TemporaryDirectory() as short, log.open("w") as out:  # a socket's path has 108 bytes at most
        path = Path(short, "python")
        command = [sys.executable, "-P", script, "--serve", path, *_PRELOADED]
        with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=out, stderr=out) as server:
            try:
                while not path.exists():
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.1)
                yield [sys.executable, "-IS", script, str(path)]
            finally:
                server.kill()


@contextmanager
def two_nodes(python):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ENVIRONMENT, RAY_TMPDIR=folder):
        from ray import cluster_utils
        from ray._private import services
        from ray._private.node import Node

        node = {"num_cpus": 16, "num_gpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
        nodes = cluster_utils.Cluster(enable_token_auth=False)  # which would leave a token in the home folder
        try:
            with (
                mock.patch.object(Node, "start_api_server"),  # the process that asks for the cloud's metadata
                mock.patch.object(services, "start_raylet", _with_agent_ports(services.start_raylet)),
            ):
                nodes.add_node(include_dashboard=False, **node)
                nodes.add_node(**node)
            yield Cluster(nodes.address, python)
        finally:
            nodes.shutdown()


def _with_agent_ports(start_raylet):
    """A raylet dies unless its agents report their ports within 15 s, which is too soon on a busy machine."""

    def start(*given, **named):
        arguments = inspect.signature(start_raylet).bind(*given, **named).arguments
        with ExitStack() as stack:
            for agent in ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent"):
                port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                arguments[f"{agent}_port"] = port
                Path(arguments["session_dir"], f"{agent}_port_{arguments['node_id']}").write_text(str(port))
        return start_raylet(**arguments)

    return start
