"""Asks `scontrol` about a node's own job, and parses its answer. In a container there is no scontrol, and no answer."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence

from curator_cluster import programs
from curator_cluster.errors import Problem
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.slurm import commands, hostlist


class JobDescription:
    """One job's line of `scontrol --oneliner --details show job`. What is missing there is empty here."""

    def __init__(self, job_id: str, answer: str) -> None:
        """The id of an array, or of a heterogeneous job, also lists its other parts."""
        line = next((line for line in re.split(r"\n(?=JobId=)", answer) if line.startswith(f"JobId={job_id} ")), "")
        # The user's own words may look like fields. They are the name, and all from the command on.
        self._line = re.sub(r"(?s) JobName=.*?(?= UserId=\S+ GroupId=\S+ MCS_label=)", "", line).rstrip("\n")
        self._fields = self._line.partition(" Command=")[0]

    def __getitem__(self, name: str) -> str:
        found = re.search(rf" {name}=(\S+)", self._fields)
        return found[1] if found and found[1] != "(null)" else ""

    @property
    def end_time(self) -> int | None:
        return int(self["EndTime"]) if self["EndTime"].isdecimal() else None

    @property
    def has_time_limit(self) -> bool:
        return self["TimeLimit"] != "UNLIMITED"

    @property
    def has_whole_nodes(self) -> bool:
        """In releases that have the first field, the second is NO for every job."""
        return self["Exclusive"] == "NODE" if self["Exclusive"] else self["OverSubscribe"] == "NO"

    @property
    def comment(self) -> str:
        found = re.search(r" Comment=(.*?) *(?: Extra=| StdErr=| Power=|$)", self._line)
        return found[1] if found else ""

    @property
    def memory_per_gpu(self) -> str:
        """In MiB."""
        found = re.search(r" MemPerTres=gres.gpu[:=](\d+)", self._line.rpartition(" StdIn=")[2])
        return found[1] if found else ""

    @property
    def outputs(self) -> tuple[str, ...]:
        found = re.search(r" StdErr=(/.*) StdIn=.* StdOut=(/.*?)(?: [A-Z]\w*=|\s*$)", self._line)
        return tuple(dict.fromkeys(found.group(2, 1))) if found else ()

    def held_on(self, node: str) -> tuple[int, int] | None:
        """The job's GPUs and its bytes of memory there."""
        for nodes, megabytes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES=(\S*)", self._fields):
            with contextlib.suppress(ValueError):
                if node in hostlist.expand(nodes):
                    gpus = re.findall(r"(?:^|,)gpu:(?:[^:(,]+:)?(\d+)(?=[(,]|$)", resources)
                    return sum(map(int, gpus)), int(megabytes) * 2**20
        return None


def complete(placement: Placement, environ: Mapping[str, str]) -> Placement:
    """Add what only Slurm's controller knows."""
    return with_answer(placement, _scontrol(["--oneliner", "--details", "show", "job", placement.job_id], environ))


def with_answer(placement: Placement, answer: str) -> Placement:
    job, holds = JobDescription(placement.job_id, answer), placement.job_holds
    if held := job.held_on(placement.name):
        holds = dataclasses.replace(holds, gpus=held[0], memory=held[1])
    deadline = job.end_time or placement.deadline
    return dataclasses.replace(placement, deadline=deadline, outputs=placement.outputs or job.outputs, job_holds=holds)


def cut_step_short(placement: Placement, environ: Mapping[str, str]) -> None:
    """Give our step the shortest time limit. If its tasks end by themselves first, that changes nothing.

    Otherwise Slurm wakes them, sends SIGTERM and at last SIGKILL, so a frozen node that can still clean up does.
    """
    _scontrol(["update", f"StepId={placement.job_id}.{placement.step}", "TimeLimit=1"], environ)


def _scontrol(arguments: Sequence[str], environ: Mapping[str, str]) -> str:
    with contextlib.suppress(OSError, Problem):
        return programs.call(["scontrol", *arguments], timeouts.SCONTROL, env=commands.environment(environ)).stdout
    return ""
