"""Clears what a Slurm job leaves if it is killed outright, as a suspended one is: its joiners, and its keys."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from curator_cluster import files
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.slurm import queue, worker_jobs
from curator_cluster.slurm.commands import NoSlurm
from curator_cluster.slurm.queue import SlurmJob


def clear(status: JobStatus) -> None:
    """A joiner that runs leaves by itself, once it finds rank 0 gone."""
    parts = status.allocations or status.elements.values() or [status]
    ended = [part for part in parts if part.facts.platform.state in collect.ENDED]
    attempts = [one for part in ended for one in part.facts.attempts if one.step or one.snapshot.is_scheduler_only]
    killed = [one for one in attempts if not one.is_over]
    if not killed:
        return
    of_workers = killed[0].snapshot.cluster if killed[0].snapshot.is_scheduler_only else None
    cluster = of_workers or status.facts.cluster
    with contextlib.suppress(NoSlurm):
        for job in queue.jobs_of(os.getuid(), cluster):
            if job.state in (*queue.PAUSED, *queue.WAITING) and any(_is_joiner_of(job, one) for one in killed):
                queue.cancel(job.label, cluster)
    for attempt in killed:
        _remove_private_files(attempt)


def _is_joiner_of(job: SlurmJob, attempt: AttemptFiles) -> bool:
    if attempt.snapshot.is_scheduler_only:
        return Path(job.script) == attempt.job.directory / worker_jobs.SCRIPT
    has_its_name = job.name.startswith((f"curator-joiner-{attempt.job_id}-", f"curator-joiner-{attempt.job_id}."))
    return has_its_name and Path(job.script).resolve().is_relative_to(attempt.log_dir.resolve())


def _remove_private_files(attempt: AttemptFiles) -> None:
    attempt.attempt.remove_live_files()
    if files.read_json(shown := attempt.log_dir / "scheduler.json").get("attempt") == attempt.name:
        files.remove(shown)
    for folder in attempt.log_dir.glob(f".broker-{attempt.job_id}-*"):
        shutil.rmtree(folder, ignore_errors=True)
