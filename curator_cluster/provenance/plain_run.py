"""A job file for a job that had none, as it came by `run` or by a batch script."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from curator_cluster import settings
from curator_cluster.files import Json
from curator_cluster.machine.placement import Placement
from curator_cluster.provenance.redaction import Redactor
from curator_cluster.settings import SETTINGS, Settings

# A job that repeats this one needs its own.
OF_ONE_JOB = ("job_dir", "base_job_dir", *settings.JOB_FILES, "deadline", "secret_file", "master_port")
TOP_LEVEL = ("command", "setup", "env", "workdir")
SLURM_KEYS = {
    "partition": "SLURM_JOB_PARTITION",
    "account": "SLURM_JOB_ACCOUNT",
    "image": "CONTAINER_IMAGE",
    "mounts": "MOUNTS",
}


def job_file(
    given: Settings, placement: Placement, workdir: str, environ: Mapping[str, str], redactor: Redactor
) -> Json:
    typed = {
        name: given.variables[variable]
        for name, declared in SETTINGS.items()
        for variable in declared.variables
        if variable in given.variables and name not in (*OF_ONE_JOB, *TOP_LEVEL)
    }
    content = {
        "name": "run",
        "num_nodes": placement.size,
        "workdir": workdir,
        "envs": {name: redactor.of_value(name, value, is_variable=True) for name, value in (given.env or {}).items()},
        "setup": redactor.of_text(given.setup or ""),
        "run": redactor.of_text(shlex.join(given.argv) or given.command or ""),
    }
    sections = {"cluster": {name: redactor.of_text(value) for name, value in typed.items()}}
    if placement.platform == "slurm":
        sections["slurm"] = {
            key: redactor.of_text(environ[name]) for key, name in SLURM_KEYS.items() if name in environ
        }
        sections["slurm"] |= _size(placement)
    return {key: value for key, value in content.items() if value} | sections


def _size(placement: Placement) -> dict[str, str]:
    held = placement.job_holds
    seconds = placement.deadline - placement.billed_since if placement.deadline and placement.billed_since else 0
    amounts = {
        "cpus": (held.cpus, ""),
        "gpus": (held.gpus, ""),
        "memory": (held.memory >> 20, "MB"),
        "time": (seconds, "s"),
    }
    return {key: f"{amount}{unit}" for key, (amount, unit) in amounts.items() if amount}
