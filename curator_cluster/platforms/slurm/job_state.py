"""Translates Slurm's state of a job into the states that all platforms share."""

from __future__ import annotations

import signal
from dataclasses import replace

from curator_cluster.errors import Outcome, State, cluster_failed, command_ended
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.slurm.queue import ENDED, PAUSED, STOPPED, WAITING, SlurmJob


def of(job: SlurmJob) -> PlatformStatus:
    known = PlatformStatus(PlatformState.RUNNING, job.state, restarts=job.restarts, may_requeue=True)
    if job.state in WAITING:
        why = f"{job.state} ({job.reason})" if job.reason else job.state
        return replace(known, state=PlatformState.QUEUED, reason=why)
    if job.state == "COMPLETING":  # which hides how it ended
        return replace(known, state=PlatformState.ENDING, script=_script(job) if job.status else None)
    if job.state not in ENDED:
        state = PlatformState.SUSPENDED if job.state in PAUSED else PlatformState.RUNNING
        return replace(known, state=state, time_left=job.time_left)
    said = f"Slurm ended the job as {job.state} before it wrote a done marker."
    return replace(
        known,
        state=PlatformState.ENDED,
        outcome=Outcome(State.INTERRUPTED, 143, said) if job.state in STOPPED else cluster_failed(said),
        script=_script(job),
        exit_code=job.status if job.state == "FAILED" and 0 < job.status < 128 else None,
        unmet=(job.dependency or "its dependency") if job.reason == "DependencyNeverSatisfied" else "",
        ended=job.ended or None,
    )


def _script(job: SlurmJob) -> Outcome | None:
    if not job.is_batch or job.state == "OUT_OF_MEMORY":
        return None
    if job.state in STOPPED or job.status == -signal.SIGTERM:
        how = f" as {job.state}" if job.state in STOPPED else ""
        return Outcome(State.INTERRUPTED, 143, f"Slurm ended the job{how}.")
    if job.state in ("NODE_FAIL", "BOOT_FAIL") or (job.state == "FAILED" and not job.status):
        return cluster_failed(f"Slurm ended the job as {job.state}.")
    return command_ended("the batch script", job.status)
