"""What state a job is in, from its files, its rank 0 and its platform."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from curator_cluster import platforms, records, text
from curator_cluster.control import channel
from curator_cluster.control.messages import StatusRequest
from curator_cluster.errors import BadInput, Outcome, cluster_failed
from curator_cluster.jobdir.job import STALE_AFTER, Job, absolute, find, outcome_of
from curator_cluster.jobdir.state import JobState, Phase
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms import slurm
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.records import StringEnum
from curator_cluster.settings import resolve

REMOTE = ("ssh", "vertex", "skypilot")  # their rank 0 is not ours to dial
SUBMITTING_TIMEOUT = 3600  # seconds after which a job that never got an id counts as ended


class Condition(StringEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    UNKNOWN = "unknown"  # its platform cannot be reached
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    KILLED = "killed"  # it ended with no marker


@dataclass(frozen=True)
class JobStatus:
    state: Condition
    reason: str = ""
    outcome: Outcome | None = None  # once it has ended
    account: JobState = field(default_factory=JobState)  # rank 0's latest
    settled: bool = False  # it has ended, and its platform will add nothing more

    def __str__(self) -> str:
        return f"{self.state}: {self.reason}" if self.reason else str(self.state)


def locate(name: str | None, environ: Mapping[str, str]) -> Job:
    """Like `find`, but a job that was queued with plain sbatch has no directory yet, and counts too."""
    try:
        return find(name, environ)
    except BadInput:
        is_slurm_id = name and name.isdecimal() and shutil.which("squeue")
        if name and is_slurm_id and slurm.ask(name).state in (PlatformState.QUEUED, PlatformState.RUNNING):
            return Job(absolute(resolve({}, environ).base_job_dir) / name)
        raise


def ask_platform(job: Job) -> PlatformStatus:
    record = job.record
    if record.get("marker"):
        return PlatformStatus(PlatformState.ENDED)
    if record.get("id"):
        return platforms.named(record["platform"]).poll(job)
    if record.get("platform"):
        if time.time() - record["submitted"] < SUBMITTING_TIMEOUT:
            return PlatformStatus(PlatformState.QUEUED, "it is being submitted")
        return PlatformStatus(PlatformState.ENDED)
    if not job.attempt() and job.directory.name.isdecimal():
        return slurm.ask(job.directory.name)
    return PlatformStatus(PlatformState.UNKNOWN)


def read_status(job: Job, platform: PlatformStatus | None = None) -> JobStatus:
    """`platform` spares the platform a question that was asked a moment ago."""
    platform = platform or ask_platform(job)
    if platform.state is PlatformState.QUEUED:  # after a requeue too, whatever the last attempt left
        return JobStatus(Condition.QUEUED, platform.reason)
    is_remote = job.record.get("platform") in REMOTE
    was_refused = False
    try:
        if live := None if is_remote else _ask_rank_0(job):
            return _in_progress(live, Condition.STARTING)
    except OSError as error:
        was_refused = isinstance(error, ConnectionRefusedError)

    account = job.state()
    age = time.time() - (account.updated or time.time())
    if outcome := outcome_of(job.marker()):
        # An interrupted job writes its marker first, and stops afterwards.
        is_stopping = platform.state is PlatformState.UNKNOWN and account.phase is Phase.STOPPING and age < STALE_AFTER
        return _ended(outcome, account, settled=platform.state is not PlatformState.RUNNING and not is_stopping)
    if platform.state is PlatformState.UNKNOWN and account.platform == "slurm" and shutil.which("squeue"):
        asked = slurm.ask(account.job_id)  # it came by plain sbatch, so there is no record to go by
        if asked.state is PlatformState.ENDED:
            platform = PlatformStatus(PlatformState.ENDED, asked.reason)
    if platform.outcome:
        return _ended(platform.outcome, account, settled=True)

    # A firewall refuses too, and another machine's loopback is not ours, so only our own host counts.
    # The first release closes its port while it is stopping.
    port_is_dead = was_refused and account.host == hostname() and account.phase in (Phase.STARTING, Phase.RUNNING)
    has_vanished = not is_remote and platform.state is not PlatformState.RUNNING and (age > STALE_AFTER or port_is_dead)
    if platform.state is PlatformState.ENDED or has_vanished:
        return _killed(job, platform, account, age)
    if platform.state is PlatformState.UNKNOWN and platform.reason and (is_remote or not account.phase):
        return JobStatus(Condition.UNKNOWN, platform.reason, account=account)
    shows_no_files = is_remote and job.record["platform"] != "ssh"
    return _in_progress(account, Condition.RUNNING if shows_no_files else Condition.STARTING)


def _ask_rank_0(job: Job) -> JobState | None:
    """None if there is nobody to ask. Raises OSError if rank 0 does not answer."""
    attempt = job.attempt()
    if not attempt or job.marker() or not os.access(attempt.key, os.R_OK):
        return None
    control = attempt.read_state().control
    return records.from_json(JobState, channel.ask(control, attempt.key, StatusRequest())) if control else None


def _in_progress(account: JobState, with_no_account: Condition) -> JobStatus:
    phase = Phase.STOPPING if account.phase is Phase.ENDED else account.phase  # the marker is on its way
    condition = Condition(phase or with_no_account)
    waiting = f"waiting for {text.some(account.waiting_for)}" if account.waiting_for else ""
    return JobStatus(condition, waiting, account=account)


def _ended(outcome: Outcome, account: JobState, *, settled: bool) -> JobStatus:
    return JobStatus(Condition(outcome.state), outcome.reason, outcome, account, settled)


def _killed(job: Job, platform: PlatformStatus, account: JobState, age: float) -> JobStatus:
    why = f" ({platform.reason})" if platform.state is PlatformState.ENDED and platform.reason else ""
    last = f", last seen {text.duration(age)} ago" if account.phase else f": see {job.output}"
    outcome = cluster_failed(f"the job was killed before it could write its marker{why}{last}.")
    return JobStatus(Condition.KILLED, outcome.reason, outcome, account, settled=True)
