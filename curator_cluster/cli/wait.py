"""`wait` and `stop`: both return once a job has ended for good, and say how it did."""

from __future__ import annotations

from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.jobs import stop as stopping
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import watch
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.jobs.status.summary import in_words
from curator_cluster.platforms.base import PlatformState
from curator_cluster.settings import values


def wait(refs: Sequence[JobRef], timeout: str | None) -> int:
    seconds = None if timeout is None else values.argument("--timeout", timeout, values.seconds(0))
    told: set[int] = set()

    def tell(statuses: Sequence[JobStatus]) -> bool:
        for index, status in enumerate(statuses):
            if status.has_ended and index not in told:
                told.add(index)
                text.say(f"job {refs[index].name} {in_words(status)}")
        return False

    return next((status.exit_code for status in watch.wait(refs, seconds, tell) if status.exit_code), 0)


def stop(ref: JobRef) -> None:
    status, had_ended = stopping.stop(ref)
    text.say(f"job {ref.name} has {'already ended' if had_ended else 'ended'}: {status}")
    if status.facts.platform.state is PlatformState.RUNNING:
        job_id = status.facts.job_id
        text.say(f"Slurm job {job_id} still holds its nodes. To end it too: scancel {job_id}")
