"""Calls `sbatch` for the submitter, and reads its answer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import programs
from curator_cluster.errors import BadInput, Problem
from curator_cluster.slurm import commands

TIMEOUT = 120  # seconds
# After these the request may have arrived all the same.
IN_DOUBT = re.compile(
    r"timed out|Zero Bytes|(send|receive|shutdown) failure|Connection reset|Unexpected message|Transport endpoint"
)


@dataclass(frozen=True)
class Answer:
    job_id: str | None  # None if Slurm may or may not have taken the job, so that sending it again could run it twice
    cluster: str | None = None
    remarks: str = ""


def submit(script: Path, flags: Sequence[str], environ: Mapping[str, str]) -> Answer:
    """Raises BadInput if Slurm refuses the job."""
    try:
        done = programs.call(["sbatch", "--parsable", *flags, str(script)], TIMEOUT, env=environ)
    except BadInput:
        raise
    except Problem as silence:
        return Answer(None, remarks=str(silence))
    if found := commands.JOB_ID.search(done.stdout):
        return Answer(found["id"], found["cluster"], done.stderr.strip())
    if done.returncode <= 0 or IN_DOUBT.search(done.stderr):
        return Answer(None, remarks=(done.stderr or done.stdout).strip())
    said = done.stderr or done.stdout
    if "Memory specification" in said and (asked := [flag for flag in flags if flag.startswith("--mem")]):
        said = f"{said.rstrip()}\nIt asks for {asked[-1]}, as a GB of slurm.memory is 1024 MiB: ask for less."
    raise BadInput(f"Slurm refused the job, whose script is {script}.", said)


def opinion(flags: Sequence[str], environ: Mapping[str, str]) -> str:
    """What Slurm would do with such a job. Nothing is queued."""
    done = programs.call(["sbatch", "--test-only", *flags, "--wrap=true"], 60, env=environ)
    if done.returncode:
        raise BadInput("Slurm would refuse the job:", done.stderr)
    return done.stderr.strip().removeprefix("sbatch: ") or "Slurm would accept the job"
