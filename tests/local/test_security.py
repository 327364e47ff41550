"""Who can reach a job, and where its secrets go."""

import contextlib
import json
import os
import socket
import stat

import psutil
import pytest

from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.protocol import channel, credentials
from curator_cluster.protocol.messages import StatusRequest
from support.harness import HOLDING
from support.security import STILL_WORKS


def listening(box):
    ports = set()
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            ports |= {c.laddr for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN}
    return sorted(ports)


@pytest.mark.extras
def test_keys_are_private_under_any_umask_and_shown_nowhere(box):
    secret = credentials.new_secret()
    job = box.run(HOLDING, umask=0, env={"CURATOR_CLUSTER_SECRET": secret}).says("holding")
    keys = list(box.dir.rglob("key.pem"))
    assert [stat.S_IMODE(key.stat().st_mode) for key in keys] == [0o600, 0o600]
    private = keys[0].read_text().splitlines()[1]
    children = [p for p in box.processes() if p not in box.guard_and_node()]
    assert {"dask-scheduler", "dask-pool", "dask-worker"} <= {p.name() for p in children}
    shown = [json.dumps([p.cmdline(), p.environ()]) for p in children]
    assert {host for host, _ in listening(box)} == {"127.0.0.1"}
    box.release()
    shown += [job.exits(0).output, *(path.read_text("latin-1") for path in box.job.rglob("*") if path.is_file())]
    assert not [text for text in shown if secret in text or private in text]
    assert not list(box.dir.rglob("key.pem"))


def test_noise_on_the_control_port_does_not_disturb_the_job(box):
    job = box.run(STILL_WORKS).says("holding")
    (attempt,) = (box.job / "logs/attempts").iterdir()
    state = json.loads((attempt / "state.json").read_text())
    tls = credentials.context(attempt / "key.pem", server=False)
    noises = [os.urandom(999), b"GET / HTTP/1.0\r\n\r\n", b"x" * (channel.LONGEST_LINE + 9), b"[" * 10**5 + b"\n"]
    noises += [b'{"op": "hello", "rank": 0}\n', b'{"op": "hello", "rank": [1]}\n', b'{"op": "failed"}\n', b"7\n"]
    with contextlib.ExitStack() as silent:
        for _ in range(20):
            silent.enter_context(socket.create_connection(tuple(state["control"])))
        for noise in noises:
            for wrap in (tls.wrap_socket, lambda plain: plain):
                with contextlib.suppress(OSError), wrap(socket.create_connection(tuple(state["control"]))) as stream:
                    stream.sendall(noise)
        assert (
            channel.ask(tuple(state["control"]), attempt / "key.pem", StatusRequest(), AttemptSnapshot, 60).phase
            == "running"
        )
        box.release()
        job.exits(0).says("still 5")
    assert "Traceback" not in job.output


@pytest.mark.parametrize(("secret", "words"), [("hunter2", "under 32 characters"), (None, "need a secret")])
def test_nodes_with_no_shared_files_refuse_a_weak_or_missing_secret(box, secret, words):
    environ = {"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2", "CURATOR_CLUSTER_SECRET": secret}
    assert "hunter2" not in box.run("", env=environ).exits(2).says(words).output
