"""What a Slurm job holds, as against the step that we run in. The variables tell a part, and scontrol the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping

from curator_cluster.machine.placement import Placement
from curator_cluster.slurm import hostlist, scontrol


def ask_controller(placement: Placement, environ: Mapping[str, str]) -> Placement:
    """Add what only the controller knows. In a container there is no scontrol, and nothing is added."""
    return with_answer(placement, scontrol.show_job(placement.job_id, environ))


def with_answer(placement: Placement, answer: str) -> Placement:
    job = scontrol.line_on(placement.job_id, answer)
    placement = dataclasses.replace(placement, deadline=scontrol.end_time(job) or placement.deadline)
    if named := re.search(r" StdErr=(/.*) StdIn=.* StdOut=(/.*?)(?: [A-Z]\w*=|\s*$)", job):
        placement = dataclasses.replace(placement, outputs=placement.outputs or tuple(dict.fromkeys(named.group(2, 1))))
    for nodes, megabytes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES=(\S*)", job):
        with contextlib.suppress(ValueError):
            if placement.name in hostlist.expand(nodes):
                gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:(,]+:)?(\d+)(?=[(,]|$)", resources)))
                holding = dataclasses.replace(placement.job_holds, gpus=gpus, memory=int(megabytes) * 2**20)
                placement = dataclasses.replace(placement, job_holds=holding)
    return placement
