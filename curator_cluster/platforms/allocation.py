"""What a Slurm job holds, as against the step that we run in. The variables tell a part, and scontrol the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping

from curator_cluster.machine import hostlist
from curator_cluster.machine.placement import Holding, Placement
from curator_cluster.plan import controller


def from_variables(slurm: Mapping[str, str], node: str) -> Holding:
    """`slurm` has Slurm's variables without their prefix."""
    components = [count for name, count in slurm.items() if name.startswith("JOB_NUM_NODES_HET_GROUP_")]
    with contextlib.suppress(ValueError, IndexError):
        if components:  # the other variables describe the first component, on every node
            return Holding(nodes=sum(map(int, components)))
        nodes = hostlist.expand(slurm.get("JOB_NODELIST", ""))
        index = nodes.index(node)
        gpus = slurm.get("JOB_GPUS") if index == 0 else None  # it comes from the batch script's node
        cpus = _repeated(slurm.get("JOB_CPUS_PER_NODE", ""))[index]
        return Holding(len(nodes), cpus, len(gpus.split(",")) if gpus else 0)
    return Holding()


def _repeated(counts: str) -> list[int]:
    """`72(x2),36` is 72, 72, 36."""
    runs = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def ask_controller(placement: Placement, environ: Mapping[str, str]) -> Placement:
    """Add what only the controller knows. In a container there is no scontrol, and nothing is added."""
    return with_answer(placement, controller.show_job(placement.job_id, environ))


def with_answer(placement: Placement, answer: str) -> Placement:
    job = controller.line_on(placement.job_id, answer)
    placement = dataclasses.replace(placement, deadline=controller.end_time(job) or placement.deadline)
    if named := re.search(r" StdErr=(/.*) StdIn=.* StdOut=(/.*?)(?: [A-Z]\w*=|\s*$)", job):
        placement = dataclasses.replace(placement, outputs=placement.outputs or tuple(dict.fromkeys(named.group(2, 1))))
    for nodes, megabytes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES=(\S*)", job):
        with contextlib.suppress(ValueError):
            if placement.name in hostlist.expand(nodes):
                gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:(,]+:)?(\d+)(?=[(,]|$)", resources)))
                holding = dataclasses.replace(placement.job_holds, gpus=gpus, memory=int(megabytes) * 2**20)
                placement = dataclasses.replace(placement, job_holds=holding)
    return placement
