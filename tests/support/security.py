"""Finds a job's open ports, and a script that shows that its cluster still works."""

import re

from support.harness import HOLDING

STILL_WORKS = HOLDING + "    print('still', client.submit(abs, -5).result())"


def listening_on(testbed, host):
    lines = testbed("on", host, "ss", "-Hltnp").splitlines()
    ours = [line.split()[3].rsplit(":", 1) for line in lines if not re.search("sshd|slurm|srun", line)]
    return [(address, int(port)) for address, port in ours]
