"""`run --join`: gets the settings and the key that a new node needs from a live job."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping

from curator_cluster import settings, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobs import live
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import credentials, messages
from curator_cluster.protocol.messages import JoinReply, JoinRequest
from curator_cluster.settings import SETTINGS, Settings, paths, values
from curator_cluster.settings.stages import OF_WORKERS
from curator_cluster.slurm import scontrol

# A joiner's flags may change these. Its variables count for the first group alone, and only where the job has no value.
OF_A_MACHINE = ("interface", "ports", "scratch_dir", "deadline", "warn_before", "start_timeout")
OWN = (*OF_A_MACHINE, *OF_WORKERS, "workdir", "setup")
# These describe rank 0's files and time.
NOT_TAKEN = (
    *("job_dir", "base_job_dir", "log_dir", "profiles_dir", "scheduler_file", "scheduler_log", "done_marker"),
    *("workdir", "base_dir", "secret_file", "deadline", "warn_before"),
)


def enter(
    name: str, flags: Mapping[str, str], environ: Mapping[str, str], placement: Placement
) -> tuple[Settings, Placement, dict[str, str]]:
    """Get a place in the job. Returns what `run` needs to take it."""
    if fixed := [SETTINGS[key].flag for key in flags if key not in OWN]:
        raise BadInput(f"a joiner takes {text.some(fixed)} from the job: leave that out.")
    began, name = placement.billed_since or time.time(), values.clean(name)
    environ = _less(environ, [key for key in SETTINGS if key not in OF_A_MACHINE])
    environ.pop(credentials.SECRET_VARIABLE, None)  # the key is in the job's directory
    own = settings.resolve(flags, environ)
    if own.errors:
        raise BadInput(" ".join(own.errors))
    if not name:
        raise BadInput("--join needs a job, and was given an empty name.")
    if placement.platform == "slurm" and placement.step and not (own.deadline or placement.deadline):
        placement = scontrol.complete(placement, environ)

    try:
        job = live.named_by_path(name) or live.of(live.find(name), own.start_timeout)
        deadline = own.deadline or placement.deadline
        request = JoinRequest(placement.name, messages.VERSION, billed=max(0, time.time() - began))
        request.slurm_id = placement.job_id if placement.platform == "slurm" else ""
        request.time_left, request.warn_before = deadline and deadline - time.time(), own.warn_before
        admission = live.ask(job, request, JoinReply)
        if admission.problem:
            raise Problem.of(admission.problem)
    except Problem as problem:
        reason = f"{placement.name} cannot join: {problem.outcome.reason}"
        raise Problem.of(dataclasses.replace(problem.outcome, reason=reason)) from None

    taken = _less(admission.variables, NOT_TAKEN)
    environ = {**_less(environ, [key for key, one in SETTINGS.items() if taken.keys() & set(one.variables)]), **taken}
    places = {"job_dir": paths.literal(job.job.directory), "log_dir": paths.literal(job.log_dir)}
    if admission.directory:  # anywhere else, the relative paths of its tasks would lead astray
        places["workdir"] = paths.literal(admission.directory)
    text.log.info(f"{placement.name} joins job {job.job.directory.name} as rank {admission.node}")
    joined = dataclasses.replace(
        placement, attempt=job.name, rank=admission.node, is_joiner=True, names=(), leader=None
    )
    if placement.platform == "local" and job.snapshot.platform != "local":
        joined = dataclasses.replace(joined, platform="ssh")  # any machine, which the others must be able to reach
    resolved = settings.resolve({**places, **flags}, environ, tuple(admission.argv)).expanded(environ)
    return dataclasses.replace(resolved, secret_file=None), joined, environ


def _less(variables: Mapping[str, str], names: tuple[str, ...] | list[str]) -> dict[str, str]:
    dropped = {variable for name in names for variable in SETTINGS[name].variables}
    return {name: value for name, value in variables.items() if name not in dropped}
