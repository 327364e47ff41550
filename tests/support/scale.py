"""Starts, scales and ends jobs on Slurm, and asks Slurm what it bills."""

from support.harness import HOLDING, until

ONE_WORKER = {"CURATOR_CLUSTER_WORKERS": 1}
WORKS_EVERYWHERE = HOLDING + '    print("hosts", sorted(client.run(lambda: os.uname()[1]).values()))\n'


def has_workers(slurm, count):
    return until(lambda: slurm.status(slurm.main)["workers"] == count, f"{count} workers")


def by_script(slurm, script, *flags, name="start-slurm.sh", **environ):
    slurm.copy("scripts")
    words = [*flags, f"scripts/{name}", "python", slurm.script(script)]
    slurm.main = slurm.queue(*words, env={**ONE_WORKER, **environ})
    return slurm.main


def by_submit(slurm, script, nodes, section=None, **cluster):
    content = {"num_nodes": nodes, "run": f"python {slurm.script(script)}", "cluster": {"workers": 1, **cluster}}
    slurm.main = slurm.cli("submit", slurm.job_file(**content, slurm=section or {}), "--json").json()["job_id"]
    return slurm.main


def scale(slurm, nodes):
    return slurm.cli("scale", slurm.main, "--nodes", nodes)


def ends_well(slurm):
    slurm.release()
    slurm.cli("wait", slurm.main).exits(0)
    assert slurm.testbed.ended_job(slurm.main) == ("COMPLETED", 0)
    until(lambda: not queue(slurm), "an empty queue")
    slurm.ended("succeeded", 0)
    assert not [*slurm.dir.rglob(".broker*"), *slurm.dir.rglob("slurm_job_*")]


def output(slurm):
    return slurm.cli("logs", slurm.main, "--role", "output").exits(0).stdout


def held(slurm):
    """The nodes that Slurm bills."""
    return slurm.testbed("run", "sinfo", "-N", "-h", "-t", "allocated,mixed,completing", "-o", "%N").split()


def queue(slurm, *flags):
    return slurm.testbed("run", "squeue", "-h", "-o", "%i", *flags).split()
