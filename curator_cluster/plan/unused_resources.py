"""Warns of a Slurm step that holds clearly less than its job, and names the flag that fixes it."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.machine.placement import Placement
from curator_cluster.machine.resources import Grant

CLEARLY_LESS = 0.75


def warnings(placement: Placement, grant: Grant) -> dict[str, str]:
    job, found = placement.job_holds, {}

    def warn(topic: str, held: object, of: object, where: str, hint: str) -> None:
        found[topic] = f"this step holds {held} of the job's {of}{where}, and the rest is billed unused: {hint}."

    here = f" on {placement.name}"
    if placement.size < job.nodes:
        flag = f"--nodes={job.nodes}" if job.cpus else "--het-group with every component"
        warn("unused nodes", placement.size, f"{job.nodes} nodes", "", f"pass {flag} to srun")
    if placement.cpus and placement.cpus <= CLEARLY_LESS * job.cpus:
        warn(
            "unused CPUs",
            placement.cpus,
            f"{job.cpus} CPUs",
            here,
            f"pass --cpus-per-task={job.cpus} --ntasks-per-node=1 to srun",
        )
    elif placement.cpus and grant.cpus <= CLEARLY_LESS * placement.cpus and placement.is_bound:
        warn("unused CPUs", grant.cpus, f"{placement.cpus} CPUs", here, "pass --cpu-bind=none to srun")
    held_gpus = len(placement.gpu_ids or ())
    if held_gpus < job.gpus:
        warn(
            "unused GPUs", held_gpus or "none", text.count(job.gpus, "GPU"), here, f"pass --gres=gpu:{job.gpus} to srun"
        )
    if grant.memory_from != "the machine" and grant.memory <= CLEARLY_LESS * job.memory:
        warn(
            "unused memory", text.size(grant.memory), f"{text.size(job.memory)} of memory", here, "pass --mem=0 to srun"
        )
    return found
