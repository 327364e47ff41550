"""The user's own surroundings: their directories, their Dask and Jupyter configuration, their site's network."""

import re

import pytest

from support import environments


def test_workers_on_every_node_follow_one_script_after_another(slurm):
    slurm.use(environments.build("oldest"))
    script = slurm.script("print(*sorted({os.path.basename(path) for path in Client().run(os.getcwd).values()}))")
    slurm.write("a/x", "")
    command = f"(cd a && python {script}) && python {script}"
    job = slurm.start("srun", "-N2", "curator-cluster", "run", "--command", command).exits(0)
    assert job.stdout.split() == ["a", slurm.dir.name]


@pytest.mark.parametrize(
    ("most_nodes", "own", "expected"), [(1, None, "120s"), (2500, None, "625s"), (2500, "9s", "9s")]
)
def test_workers_wait_longer_for_a_connection_in_a_job_that_may_grow_large(slurm, most_nodes, own, expected):
    script = "import dask; print(*set(Client().run(dask.config.get, 'distributed.comm.timeouts.connect').values()))"
    flags, environ = ["--workers", 2, "--max-nodes", most_nodes], {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": own}
    job = slurm.run(script, *flags, launcher=["srun", "-N1"], env=environ).exits(0)
    assert job.stdout == expected + "\n"
    assert ("more than one scheduler serves well" in job.stderr) == (most_nodes > 1)


@pytest.mark.extras
def test_the_dashboard_link_opens_or_says_how(slurm, testbed):
    script = "print('link', Client().dashboard_link, flush=True); hold()"
    job = slurm.run(script, "--dashboard", launcher=["srun"]).says("link ")
    link = re.search(r"link (http://localhost:(\d+)/status)", job.stdout)
    for output in (job.stderr, slurm.cli("status").exits(0).stdout):
        assert f"ssh -N -L {link[2]}:127.0.0.1:{link[2]} -J hpcuser@login hpcuser@n1" in output
    assert "Dask" in testbed("on", "n1", "runuser", "-u", "hpcuser", "--", "curl", "-fs", "--noproxy", "*", link[1])
    slurm.release()
    job.exits(0)
    slurm.run(script).exits(0).says("start the job with --dashboard")
