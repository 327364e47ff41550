"""Asks the platforms about jobs: Slurm once for all its jobs, the others once for each."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from curator_cluster import files, platforms, text
from curator_cluster.errors import Outcome, Problem, cluster_failed, in_brief
from curator_cluster.jobdir.job import JobDirectory, marker_of
from curator_cluster.jobdir.state import JobRecord
from curator_cluster.jobs import job_record
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status.facts import Scope
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import base
from curator_cluster.platforms.base import PlatformState, PlatformStatus, Traits
from curator_cluster.platforms.slurm import delivery
from curator_cluster.slurm import commands, queue
from curator_cluster.slurm.queue import SlurmJob

# On another machine a submitter's process cannot be seen. It counts as gone once job.json is this old, in seconds.
SENDING_TIMEOUT = 3600
DEFERRED_TIMEOUT = 300  # one that waits for other jobs keeps touching the file
CONFIRM_TIMEOUT = 240  # seconds in which Slurm may still come up with a job that sbatch could not confirm


@dataclass
class Answer:
    """What a platform said of one job."""

    record: JobRecord = field(default_factory=JobRecord)
    damage: str = ""  # why job.json could not be read
    platform: PlatformStatus = field(default_factory=lambda: PlatformStatus(PlatformState.ABSENT))
    slurm_id: str | None = None
    listed: list[SlurmJob] = field(default_factory=list)  # if there are any, they stand in place of `platform`
    accounted: list[SlurmJob] = field(default_factory=list)  # from Slurm's database
    is_fresh: bool = True  # no further question has been put yet
    cluster: str | None = None
    asked: float = field(default_factory=time.time)
    later: list[Answer] = field(default_factory=list)  # for each allocation after the first


def traits_of(record: JobRecord) -> Traits:
    name = record.get("platform", "local")
    return platforms.named(name if name in platforms.NAMES else "local").TRAITS


def ask(refs: Sequence[JobRef], *, thorough: bool) -> list[Answer]:
    """Without `thorough`, nothing is asked that takes a call for each job."""
    answers = [_prepare(ref, thorough) for ref in refs]
    by_cluster = defaultdict(list)
    for answer in (one for first in answers for one in (first, *first.later)):
        if answer.slurm_id:
            by_cluster[answer.cluster].append(answer)
    for cluster, waiting in by_cluster.items():
        ask_slurm(waiting, cluster)
    return answers


def ask_slurm(answers: Sequence[Answer], cluster: str | None) -> None:
    by_id = defaultdict(list)
    try:
        for job in queue.list_jobs({answer.slurm_id for answer in answers if answer.slurm_id}, cluster):
            for name in job.names:
                by_id[name].append(job)
        otherwise = PlatformStatus(PlatformState.FORGOTTEN, "Slurm no longer lists it")
    except commands.NoSlurm:
        otherwise = PlatformStatus(PlatformState.ABSENT)
    except Problem as trouble:
        otherwise = PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    for answer in answers:
        answer.listed, answer.platform, answer.cluster = by_id[answer.slurm_id or ""], otherwise, cluster


def _prepare(ref: JobRef, thorough: bool) -> Answer:
    """The whole answer, unless it takes Slurm: then the id to ask for."""
    if ref.scope is not Scope.SUBMITTED:
        return Answer(slurm_id=ref.job_id if ref.is_on_slurm else None)
    try:
        record = ref.read_record()
    except files.Damaged as damage:
        return Answer(damage=str(damage), platform=PlatformStatus(PlatformState.UNKNOWN, str(damage)))
    answer, name = Answer(record), record.get("platform")
    sending = _sending(ref.job, record)
    if record.get("marker"):
        answer.platform = PlatformStatus(PlatformState.ENDED)
    elif not record.get("id"):
        answer.platform = sending or _unconfirmed(ref, answer, thorough)
    elif name not in platforms.NAMES:
        answer.platform = PlatformStatus(PlatformState.UNKNOWN, f"{ref.job.record} names no known platform")
    elif traits_of(record).is_remote and not thorough:
        answer.platform = PlatformStatus(PlatformState.UNKNOWN, "`status` asks its platform")
    elif not traits_of(record).has_queue:
        answer.platform = _poll(ref.job, record, sending)
    if answer.record.get("id") and traits_of(record).has_queue and not record.get("marker"):
        answer.slurm_id, answer.cluster = answer.record["id"], answer.record.get("cluster")
        answer.later = [_prepare_later(record, own, sending, thorough) for own in record.get("later", [])]
    return answer


def _prepare_later(first: JobRecord, own: JobRecord, sending: PlatformStatus | None, thorough: bool) -> Answer:
    record: JobRecord = {**first, "after": [], "later": [], "behind": [], **own}
    if not own.get("id") and "sent" in own and not sending and thorough:  # its submitter was killed at that moment
        with contextlib.suppress(Problem):
            record |= delivery.find(record)
    unsent = PlatformStatus(PlatformState.ENDED, outcome=cluster_failed("its submitter ended before it was sent."))
    return Answer(record, platform=sending or unsent, slurm_id=record.get("id"), cluster=record.get("cluster"))


def _sending(job: JobDirectory, record: JobRecord) -> PlatformStatus | None:
    """The job's state, for as long as its submitter is at work."""
    submitter = record.get("submitter")
    if not submitter:
        return None
    if submitter.get("host") == hostname():
        is_at_work = bool(base.running(submitter))
    else:
        timeout = DEFERRED_TIMEOUT if record.get("is_deferred") else SENDING_TIMEOUT
        is_at_work = False
        with contextlib.suppress(OSError):
            is_at_work = time.time() - os.stat(job.record).st_mtime < timeout
    awaited = text.some([*(other["name"] for other in record.get("after", [])), *record.get("in_line_behind", [])])
    why = f"it waits for {awaited}" if record.get("is_deferred") else "it is being submitted"
    return PlatformStatus(PlatformState.QUEUED, why) if is_at_work else None


def _unconfirmed(ref: JobRef, answer: Answer, thorough: bool) -> PlatformStatus:
    """For a job whose submitter is gone, and noted no id. If the id turns up, it is put into `answer`."""
    record = answer.record
    if "sent" not in record:
        who = "the process that waited to submit it" if record.get("is_deferred") else "its submitter"
        return PlatformStatus(PlatformState.ENDED, outcome=cluster_failed(f"{who} ended before the job was sent."))
    ran = [attempt for attempt in ref.read(ref.job) if attempt.started > record["sent"] - delivery.CLOCK_SKEW]
    if not ran and not thorough:
        return PlatformStatus(PlatformState.UNKNOWN, "Slurm has not confirmed it; `status` looks for it")
    try:
        found: JobRecord = {"id": ran[0].job_id} if ran else delivery.find(record)
    except Problem as trouble:
        return PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    if found:
        answer.record = _complete(ref.job, record, found)
    if found or time.time() - record["sent"] < CONFIRM_TIMEOUT:
        return PlatformStatus(PlatformState.QUEUED, "Slurm has not confirmed it yet")
    return PlatformStatus(PlatformState.ENDED, outcome=cluster_failed("sbatch failed, and Slurm never listed the job."))


def _poll(job: JobDirectory, record: JobRecord, sending: PlatformStatus | None) -> PlatformStatus:
    try:
        status = platforms.named(record["platform"]).poll(job, record)
    except (Problem, files.Damaged) as trouble:
        return PlatformStatus(PlatformState.UNKNOWN, str(trouble))
    except OSError as error:
        return PlatformStatus(
            PlatformState.UNKNOWN, f"its logs cannot be brought to {job.directory} ({error.strerror})"
        )
    except KeyError as key:
        return PlatformStatus(PlatformState.UNKNOWN, f"{job.record} is damaged: it lacks {key}")
    if status.state is PlatformState.ENDED and sending:  # it may be about to try another place
        return sending
    if traits_of(record).is_remote and (status.state is PlatformState.ENDED or not traits_of(record).is_cloud):
        with contextlib.suppress(OSError):  # a directory that we may only read
            job_record.add_remote_entries(job, is_cloud=traits_of(record).is_cloud)
    if status.state is PlatformState.ENDED and status.outcome:
        record["marker"] = show_verdict(job, record, status.outcome)
        _complete(job, record, {})
        collect(job, record)
    return status


def collect(job: JobDirectory, record: JobRecord) -> None:
    """What a job that has ended has left with its platform."""
    if record.get("id") and traits_of(record).keeps_files:
        try:
            platforms.named(record["platform"]).collect(job, record)
        except (Problem, files.Damaged, OSError, KeyError) as trouble:
            text.log.warning(f"the end of the job's logs may be missing ({in_brief(trouble)})")


def show_verdict(job: JobDirectory, record: JobRecord, outcome: Outcome) -> files.Json:
    """Give a job whose nodes wrote no marker here its done.txt. Returns the marker."""
    job_id = str(record.get("id") or job.directory.name)
    marker = marker_of(outcome, job_id, job_id, "submit")
    shown = files.read_json(job.log_dir / "done.txt")
    if shown.get("job_id") == job_id and shown.get("reason") == outcome.reason:  # it was fetched from a node
        return shown
    with contextlib.suppress(OSError):
        job.log_dir.mkdir(exist_ok=True)
        files.publish_json(job.log_dir / "done.txt", marker)
    return marker


def _complete(job: JobDirectory, record: JobRecord, keys: JobRecord) -> JobRecord:
    """Add what the submitter, which is gone, could not know. Anyone else would write just the same."""
    completed: JobRecord = {**record, **keys, "submitter": None}
    with contextlib.suppress(OSError):  # a directory that we may only read gives the same answer
        job.write_record(completed)
    return completed
