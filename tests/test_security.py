"""Who can reach a job, and where its secrets go."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import socket
import stat
import subprocess

import psutil
import pytest
from harness import HOLDING, PATIENCE, kill_at_once, require, until

from curator_cluster import plan
from curator_cluster.errors import BadInput
from curator_cluster.jobdir.state import AttemptSnapshot
from curator_cluster.machine import peers
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import channel, credentials
from curator_cluster.protocol.messages import StatusRequest
from curator_cluster.settings import resolve

STILL_WORKS = HOLDING + "    print('still', client.submit(abs, -5).result())"
PROBE = """
    # Says how each of the job's ports treats a stranger.
    import socket, ssl
    for host, port in json.loads(sys.argv[1]):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        if sys.argv[2:]:
            tls.load_cert_chain(sys.argv[2])
        with tls.wrap_socket(socket.create_connection((host, port), 60)) as stream:
            try:
                stream.sendall(b'{"op": "status"}\\n')
                print("answered" if stream.recv(1) else "refused")
            except (ssl.SSLError, ConnectionError):
                print("refused")
"""


def listening(box):
    ports = set()
    for process in box.processes():
        with contextlib.suppress(psutil.Error):
            ports |= {c.laddr for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN}
    return sorted(ports)


def listening_on(testbed, host):
    lines = testbed("on", host, "ss", "-Hltnp").splitlines()
    ours = [line.split()[3].rsplit(":", 1) for line in lines if not re.search("sshd|slurm|srun", line)]
    return [(address, int(port)) for address, port in ours]


@pytest.mark.extras
def test_every_port_of_a_two_node_job_demands_its_key(slurm, testbed):
    job = slurm.run(STILL_WORKS, launcher=["srun", "-N2"]).says("holding")
    ports = listening_on(testbed, "n1") + listening_on(testbed, "n2")
    # The control channel and the scheduler, and on each node a Nanny and its worker. No HTTP.
    assert sorted(host for host, _ in ports) == ["10.77.0.1"] * 4 + ["10.77.0.2"] * 2
    (key,) = slurm.job.rglob("key.pem")
    other = slurm.write("other.pem", credentials.derive(credentials.new_secret(), key.parent.name))
    probe = ["python", slurm.script(PROBE), json.dumps(ports)]
    assert slurm.start(*probe).exits(0).stdout.split() == ["refused"] * 6
    assert slurm.start(*probe, other).exits(0).stdout.split() == ["refused"] * 6
    assert slurm.start(*probe, key).exits(0).stdout.split() == ["answered"] * 6

    def stranger(line):
        return testbed.as_second_user("login", "env", f"PATH={slurm.environ['PATH']}", "sh", "-c", line)

    assert "belongs to another user" in stranger(f"! curator-cluster exec {slurm.job} -- true 2>&1")
    assert "belongs to another user" in stranger(f"! curator-cluster stop {slurm.job} 2>&1")
    assert "running" in stranger(f"curator-cluster status {slurm.job}")
    slurm.release()
    job.exits(0).says("still 5")


@pytest.mark.parametrize(("variable", "is_open"), [("PROTOCOL", False), ("CURATOR_CLUSTER_PROTOCOL", True)])
def test_nemo_curators_protocol_variable_lets_no_other_user_in(slurm, testbed, variable, is_open):
    job = slurm.run(STILL_WORKS, "--workers", 1, launcher=["srun", "-N1"], env={variable: "tcp"}).says("holding")
    address = slurm.state()["scheduler"].replace("tls://", "tcp://")
    attempt = f"from distributed import Client; print(Client({address!r}, timeout=3).submit(abs, -7).result())"
    said = testbed.as_second_user("n2", "env", f"PATH={slurm.environ['PATH']}", "python", "-c", attempt, check=False)
    assert (said == "7\n") == is_open == ("leaves the cluster open" in job.stderr)
    slurm.release()
    job.exits(0).says("still 5")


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


@pytest.mark.extras
def test_the_dashboard_refuses_another_user_of_its_node_and_serves_the_owners_link_and_tunnel(slurm, testbed):
    script = "    print('link', Client().dashboard_link, flush=True)\n    hold()"
    job = slurm.run(script, "--workers", 1, "--dashboard", launcher=["srun", "-N1"]).says("link ")
    link = re.search(r"link (\S+)", job.stdout)[1]
    port, node = re.search(r":(\d+)/", link)[1], slurm.state()["nodes"][0]["name"]

    def curl(path):
        return [
            "curl",
            "--silent",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
            link.replace("/status", path),
        ]

    for path in ("/status", "/info/main/logs.html", "/json/identity.json", "/metrics"):
        assert testbed.as_second_user(node, *curl(path), check=False) == "000"
    assert slurm.start("ssh", node, shlex.join(curl("/status"))).exits(0).stdout == "200"
    slurm.start(*shlex.split(re.search(r"on your laptop: (ssh .*)", job.stderr)[1]))
    until(lambda: f":{port} " in testbed("run", "ss", "-Hltn"), "the tunnel")
    assert slurm.start(*curl("/info/main/logs.html")).exits(0).stdout == "200"
    kill_at_once(slurm.processes("ssh "))
    slurm.release()
    job.exits(0)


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


def test_one_secret_gives_one_identity_per_attempt():
    secret = credentials.new_secret()
    assert credentials.derive(secret, "7.0.0") == credentials.derive(secret, "7.0.0")
    assert credentials.derive(secret, "7.0.0") != credentials.derive(secret, "7.1.0")


@pytest.mark.parametrize(("secret", "words"), [("hunter2", "under 32 characters"), (None, "need a secret")])
def test_nodes_with_no_shared_files_refuse_a_weak_or_missing_secret(box, secret, words):
    environ = {"SKYPILOT_NODE_RANK": 0, "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2", "CURATOR_CLUSTER_SECRET": secret}
    assert "hunter2" not in box.run("", env=environ).exits(2).says(words).output
