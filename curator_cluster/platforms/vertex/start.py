"""Starts a job in one region, or learns for certain that it will not run there."""

from __future__ import annotations

import contextlib
import re
import time
from typing import Any

from curator_cluster import pauses, text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.platforms.base import NoCapacity
from curator_cluster.platforms.vertex.api import Api, Job, Refused, Unanswered

LABEL = "curator-cluster-id"
WAIT_TIMEOUT = 300  # seconds for a cancellation to take effect, or for Google to answer again
CREATE_SETTLES = 30  # seconds for a job whose creation went unanswered to be listed
NO_ROOM = re.compile(
    r"Resources are insufficient|exceed quota limits|not supported (in|for) (this|the) (region|location)"
    r"|[Mm]achine type .* not supported"
)


def create(api: Api, region: str, job: Any) -> str:
    """Create takes no request id, so an unanswered one is looked up by its label, and never sent again."""
    try:
        return api.create(region, job)
    except Refused as refusal:
        if refusal.status == 429 or NO_ROOM.search(str(refusal)):
            raise NoCapacity(str(refusal)) from None
        raise BadInput(f"Vertex AI refused the job in {region}: {refusal}") from None
    except Unanswered as silence:
        deadline = time.monotonic() + CREATE_SETTLES
        for _ in pauses.polling(lambda: time.monotonic() < deadline):
            with contextlib.suppress(Problem):
                if found := api.labelled(region, LABEL, job.labels[LABEL]):
                    return found[0]
        raise Problem(
            f"{silence}, and does not list the job in {region}. It may still appear, so it was not sent again: "
            f"look for the label {LABEL}={job.labels[LABEL]} before you resubmit."
        ) from None


def wait(api: Api, name: str, timeout: float | None) -> None:
    """Return once the job has run, or has ended for a reason of its own. Raise NoCapacity if it never will."""
    began = heard = time.monotonic()
    cancelled, shown, early_start = None, "", None
    for _ in pauses.polling():
        if time.monotonic() - (cancelled or heard) > WAIT_TIMEOUT:
            break
        try:
            job = api.get(name)
        except Problem:
            continue
        heard = time.monotonic()
        if job.is_waiting:
            early_start = job.started
        elif job.has_ended:
            if (why := _no_room(job, timeout if cancelled else None)) and not _may_have_run(
                api, name, job, early_start
            ):
                raise NoCapacity(why)
            return
        elif not cancelled:
            return
        if job.state != shown:
            shown = job.state
            text.log.info(f"the job is {job.state} on Vertex AI")
        if timeout and not cancelled and heard - began > timeout:
            cancelled = heard
            with contextlib.suppress(Problem):  # it may have just ended, which the next look shows
                api.cancel(name)
    raise Problem(f"cannot tell whether {name} will run, so no other place was tried: check it with `status`.")


def _no_room(job: Job, cancelled_after: float | None) -> str | None:
    if job.state == "CANCELLED" and cancelled_after:
        return f"still queued after {text.duration(cancelled_after)} (vertex.queue_timeout)"
    if job.state == "EXPIRED" or (job.state == "FAILED" and NO_ROOM.search(job.error)):
        return job.error or "its wait for machines expired"
    return None


def _may_have_run(api: Api, name: str, job: Job, early_start: float | None) -> bool:
    """Google's reference has `startTime` set once a job runs, but jobs are reported that had one while PENDING.

    `early_start` is the one that this job had then. If it differs, only a log with no line of a replica clears
    the job; and not one that we have just cancelled, whose first lines may be on their way.
    """
    if job.started is None:
        return False
    try:
        return api.has_replica_logged(name) or (job.started != early_start and job.state == "CANCELLED")
    except Problem:
        return job.started != early_start
