"""A job with no command."""

import re
import shlex
import stat

import pytest

from support.harness import kill_at_once, until
from support.notebook import BROWSER


@pytest.mark.extras
def test_the_notebook_script_serves_jupyter_and_the_dashboard_through_one_tunnel(slurm, testbed):
    slurm.copy("scripts", "examples")
    number = slurm.queue("scripts/start-distributed-notebook.sh", env={"SCRIPT_COMMAND": "exit 9"})
    slurm.batch_says("to end the job")
    output = slurm.batch_output
    tunnel = re.search(r"on your laptop: (ssh .*)", output)[1]
    port = re.search(r"http://localhost:(\d+)/lab\n", output)[1]
    dashboard = re.search(rf"http://localhost:{port}(/proxy/\d+/status)", output)[1]
    shown = slurm.cli("status", number).exits(0).stdout
    token = re.search(rf"http://localhost:{port}/lab\?token=(\w+)", shown)[1]
    assert tunnel in shown
    assert "SCHEDULER_ADDRESS=tls://10.77.0.1:" in output
    assert stat.S_IMODE(next(slurm.job.rglob("token")).stat().st_mode) == 0o600
    assert slurm.processes("jupyter")
    assert not slurm.processes(token)
    as_nobody = ["setpriv", "--reuid", "nobody", "env", f"PATH={slurm.environ['PATH']}"]
    to_others = testbed("run", *as_nobody, "curator-cluster", "status", slurm.job)
    assert "/lab\n" in to_others
    assert token not in to_others

    ssh = slurm.start(*shlex.split(tunnel))
    until(lambda: f":{port} " in testbed("run", "ss", "-Hltn"), "the tunnel")
    browser = ["python", slurm.script(BROWSER), port, token]
    assert slurm.start(*browser, "/api/contents").exits(0).stdout == "200 403 403\n"
    assert slurm.start(*browser, dashboard).exits(0).stdout == "200 302 302\n"  # to the login page
    slurm.start(*browser, "examples/notebook.ipynb").exits(0).says("tasks ran on n1 n2")
    kill_at_once(slurm.processes("ssh "))
    assert ssh.code != 0

    slurm.cli("stop", number).exits(0)
    assert testbed.ended_job(number) == ("COMPLETED", 0)
    assert token not in slurm.batch_output + slurm.logs()
    assert "Traceback" not in slurm.logs()
    slurm.ended("succeeded", 0, "stop")
