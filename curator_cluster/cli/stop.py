"""Ending a job from outside."""

from __future__ import annotations

import contextlib
import os
import time

from curator_cluster import platforms, text
from curator_cluster.api import status
from curator_cluster.control import channel
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import Job
from curator_cluster.platforms import base

PATIENCE = 300


def stop(job: Job) -> None:
    view = status.look(job)
    if view.outcome:
        text.say(f"job {job.directory.name} has already ended: {view.state}: {view.reason}")
        return
    _request(job, view)
    deadline = time.monotonic() + PATIENCE
    for _ in base.ticks(lambda: time.monotonic() < deadline, 3):
        if (view := status.look(job)).settled:
            break
    if not view.outcome:
        after = text.duration(PATIENCE)
        raise Problem(f"job {job.directory.name} was asked to stop, but is still {view.state} after {after}.")
    text.say(f"job {job.directory.name} has ended: {view.state}: {view.reason}")


def _request(job: Job, view: status.View) -> None:
    """Rank 0 itself if it can be reached; else the platform; else the marker, which rank 0 watches."""
    attempt, record = job.attempt(), job.record
    started = view.state != "queued" and record.get("platform") not in status.REMOTE
    if attempt and started:
        if attempt.key.exists() and not os.access(attempt.key, os.R_OK):
            raise BadInput(f"job {job.directory.name} belongs to another user, and only its owner can stop it.")
        with contextlib.suppress(OSError, KeyError):
            channel.ask(view.facts, attempt.key, "stop")
            return
    if record.get("id") and not (attempt and started and record["platform"] == "local" and "control" in view.facts):
        platforms.named(record["platform"]).cancel(job)
    elif attempt and started:
        marker = job.log_dir / view.facts.get("done_marker", "done.txt")
        try:
            marker.touch()
        except OSError as error:
            raise Problem(f"rank 0 does not answer, and {marker} cannot be made ({error.strerror}).") from None
    elif job.directory.name.isdecimal():
        platforms.named("slurm").cancel(job)
    else:
        raise Problem(f"job {job.directory.name} is still being submitted: end that command, or try again.")
