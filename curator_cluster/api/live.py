"""Putting a request to a live job's rank 0."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TypeVar

from curator_cluster.api import client
from curator_cluster.api.target import Target, job_dir_of
from curator_cluster.control import channel, timeouts
from curator_cluster.control.messages import Request, Scaled, ScaleRequest
from curator_cluster.errors import BadInput, Problem, in_brief
from curator_cluster.jobdir import attempts
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import STALE_AFTER, Attempt, JobDirectory
from curator_cluster.jobdir.state import Phase
from curator_cluster.machine import network
from curator_cluster.machine.placement import hostname
from curator_cluster.plan import scaling
from curator_cluster.settings import values

T = TypeVar("T")


def named_by_path(name: str) -> AttemptFiles | None:
    """The attempt whose directory this is. A job names itself so to the nodes that it asks for."""
    attempt = Attempt(Path(name))
    is_attempt = attempt.directory.parent.name == "attempts"
    return attempts.read(JobDirectory(job_dir_of(attempt.log_dir)), attempt) if is_attempt else None


def of(target: Target, timeout: float) -> AttemptFiles:
    """Its cluster, once that is up. Many nodes may join at once, so the files come before the platform."""
    platform = target.read_record().get("platform") or "slurm"
    if why_not := scaling.platform_obstacle(platform, needs_slurm=False):
        raise BadInput(why_not)
    up = [one for one in target.read(target.job) if target.owns(one) and one.account.phase is Phase.RUNNING]
    up = [one for one in up if not one.marker and os.access(one.attempt.key, os.R_OK)]
    # Elsewhere we have only a copy of the files, which may be of any age.
    if len(up) == 1 and (up[0].account.platform == "ssh" or time.time() - up[0].seen < STALE_AFTER):
        return up[0]
    return client.ready(target, timeout)


def ask(live: AttemptFiles, request: Request, reply: type[T], timeout: float = timeouts.HANDSHAKE) -> T:
    account, name = live.account, live.job.directory.name
    if live.marker:
        raise Problem(f"job {name} has ended: {live.marker.outcome.reason}")
    assert account.control  # it is running
    if network.is_loopback(account.control[0]) and account.host != hostname():
        raise BadInput(f"job {name} can be reached only on {account.host}: start it with --interface to open it.")
    try:
        return channel.ask(account.control, live.attempt.key, request, reply, timeout)
    except (OSError, ValueError) as error:
        ended = (attempts.read(live.job, live.attempt) or live).marker
        silent = f"rank 0 of job {name} does not answer ({in_brief(error)}): it has ended, or is out of reach."
        raise Problem(f"job {name} has ended: {ended.outcome.reason}" if ended else silent) from None


def node_count(name: str, value: object) -> int:
    return values.argument(name, value, values.whole(1, values.MOST_RANKS), " A job always keeps its first node.")


def scale(target: Target, request: ScaleRequest, timeout: float = client.WAIT_TIMEOUT) -> str:
    """Returns what the job will do, once Slurm has taken its requests."""
    answer = ask(of(target, timeout), request, Scaled, timeouts.SCALE_ANSWER + timeouts.HANDSHAKE)
    if answer.problem:
        raise Problem.of(answer.problem)
    return answer.told
