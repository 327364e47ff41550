"""Ending a job from outside."""

from __future__ import annotations

import contextlib
import os
import time

from curator_cluster import platforms, text
from curator_cluster.api import status
from curator_cluster.api.status import Condition
from curator_cluster.control import channel
from curator_cluster.control.messages import StopRequest
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import Job
from curator_cluster.platforms import base

WAIT_TIMEOUT = 300


def stop(job: Job) -> None:
    job_status = status.read_status(job)
    if job_status.outcome:
        text.say(f"job {job.directory.name} has already ended: {job_status.state}: {job_status.reason}")
        return
    _request(job, job_status)
    deadline = time.monotonic() + WAIT_TIMEOUT
    for _ in base.ticks(lambda: time.monotonic() < deadline, 3):
        if (job_status := status.read_status(job)).settled:
            break
    if not job_status.outcome:
        after = text.duration(WAIT_TIMEOUT)
        raise Problem(f"job {job.directory.name} was asked to stop, but is still {job_status.state} after {after}.")
    text.say(f"job {job.directory.name} has ended: {job_status.state}: {job_status.reason}")


def _request(job: Job, job_status: status.JobStatus) -> None:
    """Rank 0 itself if it can be reached; else the platform; else the marker, which rank 0 watches."""
    attempt, record = job.attempt(), job.record
    control = job_status.account.control
    is_reachable = job_status.state is not Condition.QUEUED and record.get("platform") not in status.REMOTE
    if attempt and is_reachable:
        if attempt.key.exists() and not os.access(attempt.key, os.R_OK):
            raise BadInput(f"job {job.directory.name} belongs to another user, and only its owner can stop it.")
        with contextlib.suppress(OSError):
            if control:
                channel.ask(control, attempt.key, StopRequest())
                return
    watches_marker = attempt and is_reachable and control and record.get("platform") == "local"
    if record.get("id") and not watches_marker:
        platforms.named(record["platform"]).cancel(job)
    elif attempt and is_reachable:
        marker = job.log_dir / job_status.account.done_marker
        try:
            marker.touch()
        except OSError as error:
            raise Problem(f"rank 0 does not answer, and {marker} cannot be made ({error.strerror}).") from None
    elif job.directory.name.isdecimal():
        platforms.named("slurm").cancel(job)
    else:
        raise Problem(f"job {job.directory.name} is still being submitted: end that command, or try again.")
