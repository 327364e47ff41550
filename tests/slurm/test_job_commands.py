"""Reaching a live Slurm job from the login host."""

import re

from support.harness import HOLDING, kill_at_once, until
from support.job_commands import CONNECT


def test_connect_waits_for_a_job_that_is_queued(slurm, testbed):
    slurm.copy("scripts")
    number = slurm.queue("--hold", "scripts/start-slurm.sh", "python", slurm.script(HOLDING))
    assert slurm.cli("status", number, "--json").json()["state"] == "queued"
    client = slurm.start("python", "-c", CONNECT, number).says("queued: PENDING (JobHeldUser)")
    testbed("run", "scontrol", "release", number)
    assert client.exits(0).stdout == "2\n"
    only = slurm.cli("logs", number, "--node", "n2").exits(0).stdout
    assert re.findall("==> (.*) <==", only) == ["worker_1-0.log"]
    slurm.cli("logs", "--node", "n9").exits(2).says("n1, n2")

    kill_at_once(slurm.processes())  # as the last SIGKILL of a time limit does
    until(lambda: not testbed("run", "squeue", "--noheader"), "Slurm to finish with the job")
    assert slurm.cli("status", number, "--json").json()["state"] == "killed"
