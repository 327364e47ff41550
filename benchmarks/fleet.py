"""The 40-host, 64-rank example and a shaped link, over the testbed's real sshd. Needs root.

python benchmarks/fleet.py
"""

import json
import os
import re
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import yaml

from support import environments
from support.harness import LoginSandbox, Testbed

# Rank 0 sends for five seconds, and rank 1 measures what arrives.
STREAM = """
    import socket
    if os.environ["RANK"] == "1":
        server = socket.create_server(("", 5001))
        open(sys.argv[1], "w")
        connection, total, began = server.accept()[0], 0, time.monotonic()
        while data := connection.recv(2**20):
            total += len(data)
        print("measured", total * 8 / (time.monotonic() - began) / 1e9)
    else:
        hold(sys.argv[1])
        with socket.create_connection((os.environ["SKYPILOT_NODE_IPS"].split()[1], 5001)) as connection:
            end = time.monotonic() + 5
            while time.monotonic() < end:
                connection.sendall(bytes(2**16))
"""


def forty_hosts(box, ssh):
    job = yaml.safe_load((box.dir / "examples/jobs/ssh-40-hosts.yaml").read_text())
    job |= {"run": 'echo "placed $RANK $(hostname) $LOCAL_RANK"', "ssh": {**job["ssh"], **ssh, "user": "root"}}
    file = box.write("examples/jobs/forty.yaml", json.dumps(job))
    planned = re.findall(r"^(\d+) +(n\d+) +(\d)", box.cli("submit", file, "--dry-run").exits(0).stdout, re.MULTILINE)
    began = time.monotonic()
    placed = re.findall(r"placed (\d+) (n\d+) (\d)", box.cli("submit", file, "--wait").exits(0).stdout)
    ours = time.monotonic() - began
    assert len(planned) == 64
    assert sorted(placed) == sorted(planned)

    began = time.monotonic()
    box.start("bash", "-c", "".join(f"ssh {host} true & " for _, host, _ in planned) + "wait").exits(0)
    loop = time.monotonic() - began
    print(f"64 ranks on 40 hosts, each in its place, from submit to the end: {ours:.1f} s")
    print(f"a shell loop with one bare `ssh HOST true` for each rank: {loop:.1f} s (we take {ours / loop:.1f}x that)")


def shaped_links(box, ssh):
    for rate in (0.1, 0.523, 2):
        run = f"python {box.script(STREAM)} {box.dir}/up-{rate}"
        job = {"run": run, "ssh": {**ssh, "hosts": ["n1", "n2"], "network": {"rate_gbit": rate}}}
        output = box.cli("submit", box.write("link.yaml", json.dumps(job)), "--wait").exits(0).stdout
        measured = float(re.search(r"measured (\S+)", output)[1])
        print(f"a link shaped to {rate} Gbit/s carries {measured:.3f} Gbit/s ({measured / rate - 1:+.1%})")


def main():
    bed = Testbed(f"fleet{os.getpid()}")
    ssh = {"python": str(environments.build("dependencies") / "python"), "directory": "/scratch/jobs"}
    box = LoginSandbox(bed, environments.build("site"), "run")
    box.copy("examples")
    bed("up", 40)
    try:
        forty_hosts(box, ssh)
        shaped_links(box, ssh)
    finally:
        box.started.clear()
        box.close()
        bed("down")


if __name__ == "__main__":
    main()
