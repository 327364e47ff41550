"""`run --join` on SSH hosts."""

import json

from support import environments
from support.join import TOOLS


def test_a_job_on_ssh_hosts_takes_a_joiner_from_another_host(slurm):
    script = slurm.script(TOOLS + "    print('on', client.submit(lambda: os.uname()[1], workers=of_joiner()).result())")
    python, directory = str(environments.build("bare") / "python"), str(slurm.dir / "hosts")
    ssh = {"hosts": ["n1"], "python": python, "directory": directory}
    file = slurm.job_file(run=f"python {script}", cluster={"workers": 1}, ssh=ssh)
    slurm.cli("submit", file).exits(0)
    variables = [f"{name}={slurm.environ[name]}" for name in ("PATH", "TMPDIR", "TEST_TAG")]
    slurm.start("ssh", "n2", "env", *variables, "curator-cluster", "run", "--join", slurm.job).exits(0)
    slurm.cli("wait").exits(0)
    assert "on n2" in slurm.cli("logs").exits(0).stdout
    assert [node["name"] for node in json.loads(slurm.cli("status", "--json").exits(0).stdout)["nodes"]] == ["n1", "n2"]
    slurm.assert_clean()
