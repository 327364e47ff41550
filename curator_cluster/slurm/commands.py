"""Runs Slurm's commands. No variable of the user's changes the question."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from curator_cluster import programs
from curator_cluster.errors import Problem
from curator_cluster.slurm import commands

# Slurm's commands read these as if they were flags: filters, another cluster, another format.
SLURM_FLAG_PREFIXES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SACCT_", "SINFO_")
SLURM_FLAG_NAMES = ("SLURM_CLUSTERS", "SLURM_BITSTR_LEN", "SLURM_DEBUG_FLAGS", "SLURM_JSON", "SLURM_YAML")


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For whatever asks Slurm about a job or ends one: `environ` less all that would change the question."""
    flags = {name for name in environ if name.startswith(SLURM_FLAG_PREFIXES)} | set(SLURM_FLAG_NAMES)
    return {**{name: value for name, value in environ.items() if name not in flags}, "SLURM_TIME_FORMAT": "%s"}


ANSWER_TIMEOUT = 30
JOB_ID = re.compile(r"^(?P<id>\d+)(;(?P<cluster>\S+))?$", re.MULTILINE)  # as `sbatch --parsable` prints it


class NoSlurm(Problem):
    """This machine has no Slurm to ask, as against one that does not answer."""


def ask(argv: Sequence[str], cluster: str | None) -> str:
    done = call(argv, cluster, ANSWER_TIMEOUT)
    if not done.returncode or "Invalid job id" in done.stderr:
        return done.stdout
    said = done.stderr.strip().rpartition("\n")[2] or f"`{argv[0]}` exited with code {done.returncode}"
    kind = NoSlurm if re.search("configuration (file|source)", done.stderr) else Problem
    raise kind(f"Slurm does not answer ({said})")


def call(argv: Sequence[str], cluster: str | None, timeout: float) -> subprocess.CompletedProcess[str]:
    if not shutil.which(argv[0]):
        raise NoSlurm(f"there is no `{argv[0]}` on PATH here: use a machine that has it.")
    elsewhere = [f"--clusters={cluster}"] if cluster else []
    return programs.call([argv[0], *elsewhere, *argv[1:]], timeout, env=commands.environment(os.environ))
