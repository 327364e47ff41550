"""A node's question to Slurm's controller about its own job. In a container there is no scontrol, and no answer."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping, Sequence

from curator_cluster.protocol import timeouts
from curator_cluster.slurm import commands


def show_job(job_id: str, environ: Mapping[str, str]) -> str:
    return scontrol(["--oneliner", "--details", "show", "job", job_id], environ)


def scontrol(arguments: Sequence[str], environ: Mapping[str, str]) -> str:
    """What it prints, which is nothing if it is missing or slow."""
    try:
        answer = subprocess.run(
            ["scontrol", *arguments],
            env=commands.environment(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeouts.SCONTROL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout


def line_on(job_id: str, answer: str) -> str:
    """The id of an array, or of a heterogeneous job, also lists its other parts."""
    return next((line for line in answer.splitlines() if line.startswith(f"JobId={job_id} ")), "")


def end_time(job: str) -> int | None:
    found = re.search(r" EndTime=(\d+) ", job)
    return int(found[1]) if found else None
