"""Keeps Slurm's last answer about a job that it no longer lists, and checks that a listed job is ours."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.jobdir.attempts import CLOCK_SKEW, AttemptFiles
from curator_cluster.jobdir.job import LATER_SLURM_ENDING, SLURM_ENDING
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import poll
from curator_cluster.jobs.status.facts import Scope
from curator_cluster.jobs.status.poll import Answer
from curator_cluster.platforms.base import PlatformState
from curator_cluster.platforms.slurm import delivery
from curator_cluster.slurm import queue
from curator_cluster.slurm.queue import SlurmJob


def complete(ref: JobRef, answer: Answer, found: Sequence[AttemptFiles], *, thorough: bool) -> list[SlurmJob]:
    """The best that is known of each element: from the controller, else from our note, else from accounting."""
    by_id: dict[str, list[AttemptFiles]] = {}
    for attempt in found:
        by_id.setdefault(attempt.job_id, []).append(attempt)

    def ours(jobs: Sequence[SlurmJob]) -> dict[str, SlurmJob]:
        return {job.label: job for job in jobs if _is_ours(job, ref, answer, by_id.get(job.id, []))}

    known, places = ours(answer.listed), _places(ref, answer, by_id)
    kept = {job.label: job for job_id, paths in places.items() if (job := _read(paths, by_id.get(job_id, [])))}
    # A marker of success says all about a cluster. A script of the user's own may have gone on after it.
    is_told = ref.scope is not Scope.ALLOCATION and bool(found)
    is_told = is_told and all(attempt.marker and not attempt.marker.outcome.exit_code for attempt in found)
    may_ask_further = thorough and answer.is_fresh and not is_told

    elsewhere = found[-1].snapshot.cluster if found and ref.scope is not Scope.SUBMITTED else ""
    if may_ask_further and not known and elsewhere:  # several clusters may share the files
        other = Answer(slurm_id=answer.slurm_id)
        poll.ask_slurm([other], elsewhere)
        if known := ours(other.listed):
            answer.listed, answer.cluster = other.listed, elsewhere

    accounted = {job.id for job in (*known.values(), *kept.values())}
    is_missing = not accounted or bool(by_id.keys() - accounted)
    if may_ask_further and is_missing and answer.platform.state is PlatformState.FORGOTTEN:
        answer.accounted = queue.history(str(answer.slurm_id), answer.cluster or elsewhere or None)
    answer.is_fresh = False
    known = {**ours(answer.accounted), **kept, **known}

    for job in known.values():
        if job != kept.get(job.label):
            _keep(job, places.get(job.id if ref.scope is not Scope.SUBMITTED else "", []))
    return list(known.values())


def of_older_job(answer: Answer, found: Sequence[AttemptFiles]) -> list[AttemptFiles]:
    """The attempts whose id Slurm has since given to a job of the same user and folder. That job is the one meant."""
    listed = {job.id: job for job in answer.listed}
    return [
        one
        for one in found
        if (job := listed.get(one.job_id))
        and (job.user, job.cluster) == (one.snapshot.user, one.snapshot.cluster or job.cluster)
        and (job.workdir and one.log_dir.is_relative_to(job.workdir))
        and job.restarts <= one.restart
        and job.submitted > one.started + CLOCK_SKEW
    ]


def _is_ours(job: SlurmJob, ref: JobRef, answer: Answer, attempts: Sequence[AttemptFiles]) -> bool:
    """An id alone proves nothing: Slurm uses ids again, and each cluster has its own."""
    if ref.scope is Scope.SUBMITTED:
        return delivery.is_same_job(job, ref.job.directory, answer.record)
    if not attempts:
        return True
    cluster = attempts[0].snapshot.cluster
    is_older = job.submitted <= attempts[-1].started + CLOCK_SKEW or job.restarts > attempts[-1].restart
    return is_older and (not cluster or not job.cluster or cluster == job.cluster)


def _places(ref: JobRef, answer: Answer, by_id: dict[str, list[AttemptFiles]]) -> dict[str, list[Path]]:
    """Where the note on each job may lie. Jobs of the user's own can share a directory, so it lies with an attempt."""
    if ref.scope is Scope.SUBMITTED:
        name = LATER_SLURM_ENDING.format(answer.slurm_id) if "behind" in answer.record else SLURM_ENDING
        return {"": [ref.job.directory / name]}
    return {job_id: [one.attempt.slurm_ending for one in attempts] for job_id, attempts in by_id.items()}


def _read(paths: Sequence[Path], attempts: Sequence[AttemptFiles]) -> SlurmJob | None:
    for path in reversed(paths):
        with contextlib.suppress(ValueError):
            job = records.from_json(SlurmJob, files.read_json(path) if files.is_listed(path) else {})
            return job if all(attempt.restart <= job.restarts for attempt in attempts) else None
    return None


def _keep(job: SlurmJob, paths: Sequence[Path]) -> None:
    """Slurm forgets a job within minutes, and the answer must not change then."""
    if job.state not in queue.ENDED:  # one that has ended can be requeued
        for path in filter(files.is_listed, paths):
            files.remove(path)
    elif paths:
        with contextlib.suppress(OSError):  # in another user's directory, we can only read
            files.publish_json(paths[-1], records.to_json(job))
