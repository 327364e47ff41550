"""Who can reach a Ray job, where it reaches, and how it shares a node."""

import json
import re

import pytest

from curator_cluster.engines.ray.launch import credentials
from support import environments
from support.harness import LoginSandbox, until
from support.ray_jobs import HOLDING, assert_nothing_left, ended, start
from support.security import listening_on

# Says what each port answers to a stranger who speaks HTTP, gRPC, or gRPC over TLS with the certificate in argv.
PROBE = """
    import http.client, grpc, ssl
    def over_http(host, port):
        answers = set()
        for path in ("/metrics", "/api/jobs/", "/api/job_agent/jobs/", "/get_or_create_runtime_env"):
            method = "GET" if path == "/metrics" else "POST"
            connection = http.client.HTTPConnection(host, port, timeout=20)
            try:
                connection.request(method, path, b'{"entrypoint": "true"}' if method == "POST" else None)
                answers.add(connection.getresponse().status)
            except (OSError, http.client.HTTPException):
                pass
        return answers
    def over_grpc(channel):
        try:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"", timeout=20)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"
    authority, key, certificate = (open(path, "rb").read() for path in sys.argv[2:])
    for host, port in json.loads(sys.argv[1]):
        plain = grpc.insecure_channel(f"{host}:{port}")
        secure = grpc.secure_channel(f"{host}:{port}", grpc.ssl_channel_credentials(authority, key, certificate))
        print(json.dumps([port, sorted(over_http(host, port)), over_grpc(plain), over_grpc(secure)]))
"""
# Notes, and stops, each Python that turns to a host outside the testbed. Connecting a UDP socket sends nothing.
NO_WAY_OUT = """
    import os, sys
    def watch(event, arguments):
        if event == "socket.getaddrinfo" or (event == "socket.connect" and arguments[0].type == 1):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            inside = ("10.7", "127.", "0.0.", "::", "localhost")
            if isinstance(host, str) and len(host) > 2 and not host.startswith(inside):
                with open(os.environ["OUTSIDE"], "a") as log:
                    print(host, file=log)
                raise OSError("no way out")
    sys.addaudithook(watch)
"""


@pytest.mark.parametrize("release", ["ray", "oldest-ray"])
def test_a_second_user_is_refused_at_every_port_and_ray_calls_nobody(ray, testbed, release):
    ray.use(environments.build(release))
    ray.write("watch/sitecustomize.py", NO_WAY_OUT)
    watched = {"PYTHONPATH": ray.dir / "watch", "OUTSIDE": ray.dir / "outside", "RAY_USAGE_STATS_ENABLED": 1}
    job = start(ray, HOLDING, "--interface", "ib0", "--ports", "21000-21099", env=watched).says("holding n1 n2")
    until(lambda: "CPU" in ray.cli("exec", "--", "ray", "status").exits(0).stdout, "Ray's last server")
    assert re.findall(r"^\S+: n\d +(\S+)", job.stderr, re.MULTILINE) == ["10.78.0.1", "10.78.0.2"]
    connections = testbed("on", "n2", "ss", "-Htnp")
    assert "raylet" in connections
    assert not [line for line in connections.splitlines() if "10.77.0." in line and "slurm" not in line]

    # The stranger knows the authority, which is no secret, and has a certificate from a job of their own.
    own = ray.write("own/secret", "another job's key")
    credentials.write(own, "10.78.0.3", own.parent)
    testbed("run", "chown", "-R", "nobody", own.parent)
    probe = ["env", f"PATH={ray.environ['PATH']}", "python", ray.script(PROBE)]
    for host, node in zip(("n1", "n2"), ray.state()["nodes"], strict=True):
        ports = listening_on(testbed, host)
        assert all(21000 <= port <= 21099 for address, port in ports if address != "127.0.0.1"), ports
        targets = json.dumps(
            [(node["address"] if address in ("*", "0.0.0.0") else address, port) for address, port in ports]
        )
        files = f"{node['scratch']}/ray"
        authority = ray.write("authority.pem", testbed("run", "cat", f"{files}/authority.pem"))
        said = testbed.as_second_user(
            host, *probe, targets, authority, own.parent / "key.pem", own.parent / "certificate.pem"
        )
        answers = list(map(json.loads, said.splitlines()))
        assert len(answers) == len(ports) >= 6
        assert all(set(http) <= {401} and plain == secure == "UNAVAILABLE" for _, http, plain, secure in answers), (
            answers
        )
        assert not testbed.as_second_user(
            host, "sh", "-c", f"ls {files} {files}/session/sockets; cat {files}/token", check=False
        )
        # The job's own certificate gets through, so the probe can tell. Even that is not enough without the token.
        said = testbed("on", host, *probe, targets, authority, f"{files}/key.pem", f"{files}/certificate.pem")
        assert {json.loads(line)[3] for line in said.splitlines()} - {"UNAVAILABLE"}
        assert '"OK"' not in said
        assert not ray.processes(testbed("run", "cat", f"{files}/token"))
    stranger = ["env", f"PATH={ray.environ['PATH']}", "sh", "-c", f"! curator-cluster exec {ray.job} -- true 2>&1"]
    assert "belongs to another user" in testbed.as_second_user("login", *stranger)
    ray.release()
    job.exits(0).says("still n1 n2")
    ended(ray, "succeeded", 0)

    assert not (ray.dir / "outside").exists()
    as_by_itself = "from ray._common.usage import usage_lib; usage_lib.get_cluster_config_to_report('missing')"
    ray.start("python", "-c", as_by_itself, env=watched).exits(0)
    assert "169.254.169.254" in (ray.dir / "outside").read_text()


def test_jobs_of_one_user_and_of_another_share_a_node(ray, testbed):
    """Slurm has CPUs for two. The third is started on the node itself."""
    boxes = [ray, *(LoginSandbox(testbed, ray.environ["PATH"].split(":")[0], who) for who in ("user", "run"))]
    try:
        ports = ["--ports", "21000-21149"]  # so few that they would collide, if each job chose blindly
        jobs = [start(box, HOLDING, *ports, nodes=1, srun=["-w", "n1"]) for box in boxes[:2]]
        boxes[2].prefix = [testbed.program, "on", "n1"]
        jobs.append(boxes[2].run(HOLDING, *ports, "--engine", "ray", "--workers", 1, "--interface", "eth0"))
        for job in jobs:
            job.says("holding n1\n")
        boxes[0].cli("stop").exits(0)
        jobs[0].exits(143)
        for box, job in zip(boxes[1:], jobs[1:], strict=True):
            box.release()
            job.exits(0).says("still n1\n")
        for box in boxes:
            assert_nothing_left(box)
    finally:
        for box in boxes[1:]:
            box.close()
