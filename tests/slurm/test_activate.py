"""A job file's `activate` and `python`: the workers and the command share the user's own environment."""

import pytest

from support import environments
from support.activate import WHO, seen


def test_an_activate_that_brings_no_python_leaves_the_submitters(slurm):
    home = environments.build("bare").parent
    file = slurm.job_file(activate="export MARK=x", run=f"python {slurm.script(WHO)}", cluster={}, slurm={})
    job = slurm.start(home / "bin/curator-cluster", "submit", file, "--wait", env={"PATH": "/usr/bin:/bin:/usr/sbin"})
    assert seen(job) == [[str(home), "x"]] * 2


@pytest.mark.parametrize(("text", "code"), [("source no-such.sh", 1), ("exit 4", 4), ("set -e; false; true", 1)])
def test_an_activate_that_fails_on_one_node_fails_the_job(slurm, text, code):
    file = slurm.job_file(num_nodes=2, activate=f"if [ $SLURM_NODEID = 1 ]; then {text}; fi", run="touch ran", slurm={})
    slurm.cli("submit", file, "--wait").exits(code)
    assert not (slurm.dir / "ran").exists()
    slurm.ended("failed", code, "activate on n2")


@pytest.mark.parametrize("name", ["python", "another-name"])
def test_the_named_python_runs_the_workers_and_the_command(slurm, name):
    python = environments.build("dependencies") / "python"
    home = str(python.parents[1])
    if name != "python":  # its folder's own `python` is another one
        environments.uv("venv", "--python", environments.SYSTEM_PYTHON, home := slurm.dir / "own")
        (site,) = python.parents[1].glob("lib/*/site-packages")
        (next(home.glob("lib/*/site-packages")) / "dask.pth").write_text(str(site))
        (python := home / "bin" / name).symlink_to(environments.SYSTEM_PYTHON)
        (home / "bin/python").unlink()
        slurm.write("own/bin/python", "#!/bin/sh\nexit 99\n").chmod(0o755)
    file = slurm.job_file(run=f"python {slurm.script(WHO)}", cluster={"workers": 1}, slurm={"python": str(python)})
    assert seen(slurm.cli("submit", file, "--wait")) == [[str(home), None]] * 2


def test_doctor_runs_the_nodes_python(slurm):
    def doctor(python=None, **more):
        return slurm.cli("doctor", slurm.job_file(run="x", cluster={}, slurm={"python": python}, **more))

    doctor(str(environments.build("oldest") / "python")).exits(0).says("with Dask 2025.2.0")
    doctor(str(environments.build("empty") / "python")).exits(2).says("pip install click cryptography psutil 'dask[")
    doctor("/no/such/python").exits(2).says("there is no Python /no/such/python")
    doctor(activate="source no-such.sh").exits(2).says("no-such.sh: No such file")


def test_a_cluster_on_each_node_is_warned_of_even_if_a_script_hides_it(slurm):
    warning = "starts a private cluster on each node"
    file = slurm.job_file(num_nodes=2, run="curator-cluster run -- true", slurm={})
    assert "add a `cluster:` section" in slurm.cli("submit", file, "--dry-run").exits(0).says(warning).stderr
    slurm.write("hidden.sh", "curator-cluster run --workers 1 -- true")
    job = slurm.cli("submit", slurm.job_file(num_nodes=2, run="sh hidden.sh", slurm={}), "--wait").exits(0)
    assert (job.stderr.count(warning), job.stdout.count(warning)) == (0, 1)
