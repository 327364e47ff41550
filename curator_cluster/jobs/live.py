"""Sends a request to a live job's rank 0."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from curator_cluster import pauses, text
from curator_cluster.engines import registry
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.jobdir import attempts
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import STALE_AFTER, Attempt, JobDirectory
from curator_cluster.jobdir.state import AttemptSnapshot, Phase
from curator_cluster.jobs.lookup.job_ref import JobRef, job_dir_of
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import poll
from curator_cluster.jobs.status.facts import JobState, JobStatus, Scope
from curator_cluster.jobs.status.watch import Watcher
from curator_cluster.machine import network
from curator_cluster.machine.placement import hostname
from curator_cluster.plan import scaling
from curator_cluster.protocol import channel, timeouts
from curator_cluster.protocol.messages import Request, Scaled, ScaleRequest
from curator_cluster.settings import values

T = TypeVar("T")
WAIT_TIMEOUT = 3600
APPEARS_WITHIN = 5  # seconds: a job that was started a moment ago has not made its directory yet


class OutOfReach(Problem):
    """Rank 0 does not answer, though nothing shows that its job has ended."""


def named_by_path(name: str) -> AttemptFiles | None:
    """The attempt whose directory this is. A job names itself so to the nodes that it asks for."""
    attempt = Attempt(Path(name))
    is_attempt = attempt.directory.parent.name == "attempts"
    return attempts.read(JobDirectory(job_dir_of(attempt.log_dir)), attempt) if is_attempt else None


def of(ref: JobRef, timeout: float) -> AttemptFiles:
    """The job's cluster, once that is up. Many nodes may join at once, so the files come before the platform."""
    platform = ref.read_record().get("platform") or "slurm"
    if why_not := scaling.platform_refusal(platform, needs_slurm=False):
        raise BadInput(why_not)
    up = [one for one in ref.read(ref.job) if ref.owns(one) and one.snapshot.phase is Phase.RUNNING]
    up = [one for one in up if not one.marker and os.access(one.attempt.key, os.R_OK)]
    # Elsewhere we have only a copy of the files, which may be of any age.
    if len(up) == 1 and (up[0].snapshot.platform == "ssh" or time.time() - up[0].seen < STALE_AFTER):
        return up[0]
    return ready(ref, timeout)


def ask(live: AttemptFiles, request: Request, reply: type[T], timeout: float = timeouts.HANDSHAKE) -> T:
    snapshot, name = live.snapshot, live.job.directory.name
    if live.marker:
        raise Problem(f"job {name} has ended: {live.marker.outcome.reason}")
    assert snapshot.control  # it is running
    if network.is_loopback(snapshot.control[0]) and snapshot.host != hostname():
        raise BadInput(f"job {name} can be reached only on {snapshot.host}: start it with --interface to open it.")
    try:
        return channel.ask(snapshot.control, live.attempt.key, request, reply, timeout)
    except (OSError, ValueError) as error:
        ended = (attempts.read(live.job, live.attempt) or live).marker
        if ended:
            raise Problem(f"job {name} has ended: {ended.outcome.reason}") from None
        address = "{}:{}".format(*snapshot.control)
        silent = f"the first node of job {name} does not answer at {address} on {snapshot.host} ({in_brief(error)})"
        raise OutOfReach(f"{silent}: it has ended, or {hostname()} cannot reach it. {_cure(snapshot)}") from None


def _cure(snapshot: AttemptSnapshot) -> str:
    cure = "Choose an interface that both machines have, or give `ports` that the firewall lets through"
    return f"{cure}, or run your Python on a compute node." if snapshot.is_scheduler_only else f"{cure}."


def node_count(name: str, value: object) -> int:
    return values.argument(name, value, values.whole(0, values.MAX_RANKS))


def scale(ref: JobRef, request: ScaleRequest, timeout: float = WAIT_TIMEOUT) -> str:
    """Returns what the job will do, once Slurm has taken its requests."""
    answer = ask(of(ref, timeout), request, Scaled, timeouts.SCALE_ANSWER + timeouts.HANDSHAKE)
    if answer.problem:
        raise Problem.of(answer.problem)
    return answer.told


def find(name: str | None, timeout: float = WAIT_TIMEOUT) -> JobRef:
    for _ in pauses.polling(lambda: os.sep in (name or ""), timeout=min(timeout, APPEARS_WITHIN)):
        with contextlib.suppress(BadInput):
            return Search(os.environ).find(name)
    return Search(os.environ).find(name)


def ready(ref: JobRef, timeout: float = WAIT_TIMEOUT, say: Callable[[str], None] = text.log.info) -> AttemptFiles:
    """Wait until the job's cluster is up."""
    watcher, began, shown = Watcher([ref], slowest_look=2), time.monotonic(), ""
    while True:
        status = watcher.look(with_rank_0=True)[0]
        if live := _cluster_of(ref, status):
            break
        now, left = f"job {ref.name} is {status}", timeout - (time.monotonic() - began)
        if left <= 0:
            raise Problem(f"after {text.duration(timeout)}, {now.removesuffix('.')}.")
        if now != shown:
            say(now)
            shown = now
        watcher.pause(left)
    key = live.attempt.key
    needs_key = str(live.snapshot.scheduler).startswith("tls://") or live.snapshot.active_engine is registry.RAY
    if needs_key and not os.access(key, os.R_OK):
        why = "belongs to another user" if key.exists() else "keeps its key only on its nodes"
        raise BadInput(f"job {ref.name} {why}, so its cluster cannot be joined from here.")
    return live


def _cluster_of(ref: JobRef, status: JobStatus) -> AttemptFiles | None:
    """The job's live attempt, or None if one may still come."""
    may_come_again = ref.scope is not Scope.CLUSTER and status.facts.platform.may_requeue
    if status.outcome or (status.state is JobState.STOPPING and not may_come_again):
        raise Problem(f"job {ref.name} has ended: {status}")
    parts = {**status.elements, **status.attempts}
    live = {name: part.files for name, part in parts.items() if part.state is JobState.RUNNING and part.files}
    live = {name: files for name, files in live.items() if not files.marker}
    if poll.traits_of(status.facts.record).is_cloud or any(not files.snapshot.active_engine for files in live.values()):
        raise BadInput(f"job {ref.name} has no cluster that can be reached from here.")
    up = [files for files in live.values() if files.snapshot.scheduler]
    # Of several, the one in the job's own directory is meant.
    own = [files for files in up if files.job == ref.job] or up
    if len({files.job for files in own}) > 1:
        names = text.some(files.job.directory.name for files in own)
        raise BadInput(f"job {ref.name} has several clusters: name one of {names}.")
    return own[-1] if own and status.state is JobState.RUNNING else None
