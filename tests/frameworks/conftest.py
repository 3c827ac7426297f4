"""These tests need the environment of scripts/test-frameworks, and are not collected in any other."""

import importlib.util
import os
import socket

import pytest
from support import ray_cluster

if importlib.util.find_spec("verl") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(ray_cluster.ENVIRONMENT)  # verl and Ray read it as they are imported


@pytest.fixture(scope="session")
def forks(tmp_path_factory):
    with ray_cluster.fork_server(tmp_path_factory.mktemp("forks")) as server:
        yield server


@pytest.fixture(scope="session")
def loopback_alone():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(
            "Ray contacts cloud metadata addresses, so it runs only in a network namespace with loopback alone; "
            "scripts/test-frameworks makes one where `unshare --net --map-root-user` and `ip` work"
        )


@pytest.fixture(scope="session")
def cluster(loopback_alone, forks):
    with ray_cluster.two_nodes(forks) as running:
        yield running
