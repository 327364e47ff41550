"""Who can reach a job, and where its secrets go."""

import json
import re
import shlex

import pytest

from curator_cluster.protocol import credentials
from support.harness import kill_at_once, until
from support.security import STILL_WORKS, listening_on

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
