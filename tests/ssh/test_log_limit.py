"""A log keeps its start and its end within its limit, and whoever follows it sees each line at most once."""

from support import environments
from support.harness import until
from support.log_limit import FLOOD, holds_both_ends


def test_the_copy_from_an_ssh_host_is_cut_in_the_same_way(slurm, testbed):
    python, remote = environments.build("dependencies") / "python", slurm.dir / "remote"
    file = slurm.job_file(
        run=f"python {slurm.script(FLOOD)}",
        envs={"GO": str(slurm.dir / "release"), "TEST_TAG": slurm.environ["TEST_TAG"]},
        cluster={"workers": 1, "log_limit": "2MiB"},
        ssh={"hosts": ["n1"], "python": str(python), "directory": str(remote)},
    )
    job = slurm.cli("submit", file, "--wait").says("flooded")
    until(lambda: "last of one" in (slurm.job / "logs/worker_0-0.log").read_text(), "the first copy")
    slurm.release()
    job.exits(0)
    there = testbed("run", "sh", "-c", f"cat {remote}/*/logs-0/worker_0-0.log")
    assert holds_both_ends(slurm.job / "logs/worker_0-0.log").decode() == there
