"""The job's key, and who may use a port."""

import dataclasses
import os
import socket
import subprocess

import pytest

from curator_cluster import plan
from curator_cluster.errors import BadInput
from curator_cluster.machine import peers
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import credentials
from curator_cluster.settings import resolve
from support.harness import PATIENCE, require


@pytest.mark.parametrize(
    ("flags", "environ", "protocol"),
    [
        ({}, {"PROTOCOL": " TCP\r"}, "tls"),
        ({}, {"CURATOR_CLUSTER_ENV": '{"PROTOCOL": "tcp"}'}, "tls"),
        ({}, {"PROTOCOL": "ucx"}, None),
        ({}, {"PROTOCOL": "ucx", "CURATOR_CLUSTER_PROTOCOL": "ucx"}, "ucx"),
        ({"protocol": "tcp"}, {"PROTOCOL": "tcp"}, "tcp"),
    ],
)
def test_only_our_own_names_open_the_cluster(flags, environ, protocol):
    settings, placement = resolve(flags, environ, ("true",)), Placement("local", "j", "j")
    machine = dataclasses.replace(plan.survey(settings, placement, {}), installed=frozenset({"distributed_ucxx"}))
    if protocol:
        assert settings.protocol == protocol
        assert ("protocol" in plan.make(settings, placement, machine).warnings) == (protocol != "tls")
    else:
        with pytest.raises(BadInput, match=r"would leave the cluster open.*set CURATOR_CLUSTER_PROTOCOL=ucx"):
            plan.make(settings, placement, machine)


@pytest.mark.parametrize("is_our_users", [peers._by_socket_table, peers._by_processes], ids=["Linux", "elsewhere"])
@pytest.mark.parametrize("user", [None, "nobody"])
def test_whose_a_connection_is(is_our_users, user):
    require(os.getuid() == 0, "root, to be a second user")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        port = server.getsockname()[1]
        with subprocess.Popen(["bash", "-c", f"cat </dev/tcp/127.0.0.1/{port}"], user=user, cwd="/"):
            connection, peer = server.accept()
            with connection:
                assert is_our_users(peer[1], port) == (user is None)


def test_one_secret_gives_one_identity_per_attempt():
    secret = credentials.new_secret()
    assert credentials.derive(secret, "7.0.0") == credentials.derive(secret, "7.0.0")
    assert credentials.derive(secret, "7.0.0") != credentials.derive(secret, "7.1.0")
