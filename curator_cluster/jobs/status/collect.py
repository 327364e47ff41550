"""Collecting the facts about a job from its platform, its files and its rank 0, in that order.

The order matters: a platform that says "ended" must not be set against files that were read while the job ran.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from curator_cluster import files
from curator_cluster.errors import Problem
from curator_cluster.jobdir import attempts, job_output
from curator_cluster.jobdir.attempts import AttemptFiles, Marker
from curator_cluster.jobdir.job import STALE_AFTER, JobDirectory
from curator_cluster.jobdir.state import JobState, Phase
from curator_cluster.jobs.lookup.job_ref import Listings, Target
from curator_cluster.jobs.status import poll, slurm_history
from curator_cluster.jobs.status.evaluate import judge, judge_array
from curator_cluster.jobs.status.facts import Condition, Facts, JobStatus, Scope
from curator_cluster.jobs.status.poll import Answer
from curator_cluster.jobs.status.stage_status import judge_chain, with_earlier_set_aside, with_stages
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.platforms.slurm import job_state
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import StatusRequest
from curator_cluster.slurm import queue
from curator_cluster.slurm.queue import SlurmJob

ENDED = (PlatformState.ENDED, PlatformState.FORGOTTEN)


def read_status(target: Target) -> JobStatus:
    return read_all([target])[0]


def read_all(
    targets: Sequence[Target], answers: Sequence[Answer] | None = None, *, thorough: bool = True
) -> list[JobStatus]:
    """`answers` spares the platforms a question that was asked a moment ago. See `asking.ask` for `thorough`."""
    listings = Listings()
    answers = answers or poll.ask(targets, thorough=thorough)
    return [_read(target, answer, listings, thorough) for target, answer in zip(targets, answers, strict=True)]


def _read(target: Target, answer: Answer, listings: Listings, thorough: bool) -> JobStatus:
    found = target.find_attempts(answer.listed, listings, search=thorough)
    first = _judge(target, answer, found, thorough)
    later = [_judge(target, one, found if one.slurm_id else [], thorough) for one in answer.later]
    return with_earlier_set_aside(with_stages(judge_chain([first, *later]) if later else first))


def _judge(target: Target, answer: Answer, found: list[AttemptFiles], thorough: bool) -> JobStatus:
    """One allocation."""
    if target.scope is Scope.SUBMITTED and not answer.damage:  # a LOGDIR may hold those of other jobs
        job_id, submitted = answer.record.get("id"), answer.record.get("submitted")
        found = [one for one in found if job_id in (None, one.job_id)]
        if not (job_id and poll.traits_of(answer.record).is_remote):  # other machines have other clocks
            found = target.without([one for one in found if not one.is_of(submitted)], found)
    elif target.scope is Scope.ALLOCATION and target.is_named_by_id:
        found = target.without(slurm_history.of_older_job(answer, found), found)
    listed = slurm_history.complete(target, answer, found, thorough=thorough) if answer.slurm_id else []

    # One group for each element of an array; else one in all.
    labels = {job.id: job.label for job in listed}
    groups: dict[str, list[AttemptFiles]] = defaultdict(list)
    for attempt in found:
        groups[attempt.element or labels.get(attempt.job_id, attempt.job_id)].append(attempt)
    by_label = {job.label: job for job in listed}
    elements = [label for label in {*groups, *by_label} if label.startswith(f"{target.job_id}_")]
    if not target.is_on_slurm or not elements:
        return judge(_facts(target, answer, found, listed[0] if listed else None, thorough))
    elements.sort(key=lambda label: int(label.partition("_")[2]))
    judged = {label: judge(_facts(target, answer, groups[label], by_label.get(label), False)) for label in elements}
    status = judge_array(judged, max((attempt.account.array_size for attempt in found), default=0))
    damage = [problem for element in judged.values() for problem in element.facts.damage]
    return replace(status, facts=replace(status.facts, job_id=str(target.job_id), damage=damage))


def _facts(
    target: Target, answer: Answer, found: Sequence[AttemptFiles], listed: SlurmJob | None, thorough: bool
) -> Facts:
    record, traits, now = answer.record, poll.traits_of(answer.record), time.time()
    platform = job_state.of(listed) if listed else answer.platform
    if platform.time_left is not None and platform.state is PlatformState.RUNNING:
        platform = replace(platform, time_left=max(0, platform.time_left - (now - answer.asked)))
    outputs = _outputs(target, found, listed)

    lives: dict[str, bool | None] = {}
    examined = []
    for attempt in found:
        if not attempt.marker and not traits.is_remote:
            attempt, is_alive = _look_for_life(attempt, platform, answer, thorough)
            lives[attempt.name] = is_alive
            if not is_alive and (is_alive is False or platform.state is not PlatformState.RUNNING):
                attempt = _with_printed_marker(attempt, outputs)
        examined.append(attempt)

    is_submitted, never_ran = target.scope is Scope.SUBMITTED, not found and platform.state in ENDED
    damage = [answer.damage, target.damage, *(problem for attempt in found for problem in attempt.damage)]
    latest = listed or next(reversed(found), None)
    own_id = latest.label if latest else target.job_id
    return Facts(
        now,
        target.scope,
        platform,
        examined,
        alive=frozenset(name for name, is_alive in lives.items() if is_alive),
        gone=frozenset(name for name, is_alive in lives.items() if is_alive is False),
        kept=Marker.of(record.get("marker", {})),
        created=target.created or (listed.submitted if listed else 0),
        has_files=not traits.is_cloud,
        is_remote=traits.is_remote,
        is_stop_requested=is_submitted and never_ran and files.is_listed(target.job.stop_request),
        failed_predecessor=_failed_predecessor(answer) if never_ran and thorough else "",
        damage=list(filter(None, damage)),
        job_id=record.get("id") or own_id or target.name,
        title=record.get("name") or (listed.name if listed else ""),
        record=record,
        cluster=answer.cluster,
        outputs=list(map(str, outputs)),
    )


def _outputs(target: Target, found: Sequence[AttemptFiles], listed: SlurmJob | None) -> list[Path]:
    if target.scope is Scope.SUBMITTED or files.is_listed(target.job.output):
        return [target.job.output]
    noted = found[-1].account.outputs if found else []
    if listed and listed.output:
        return listed.outputs()
    if noted:
        last = found[-1]
        stand_in = SlurmJob(last.job_id, "", last.element or "", user=last.account.user, host=last.account.host)
        return stand_in.outputs(noted)
    return listed.outputs() if listed else []


def _look_for_life(
    attempt: AttemptFiles, platform: PlatformStatus, answer: Answer, thorough: bool
) -> tuple[AttemptFiles, bool | None]:
    """The attempt with rank 0's newest account, if it gives one; and whether it lives, if anyone can tell."""
    account, is_here = attempt.account, attempt.account.host == hostname()
    is_dormant = (
        platform.state in (PlatformState.QUEUED, PlatformState.SUSPENDED) or attempt.restart < platform.restarts
    )
    if is_dormant or not (thorough or is_here):
        return attempt, None
    if account.control and os.access(attempt.attempt.key, os.R_OK):
        try:
            live = channel.ask(account.control, attempt.attempt.key, StatusRequest(), JobState)
            return replace(attempt, account=live, seen=time.time()), True
        except ConnectionRefusedError:
            # A firewall refuses too, and another machine's loopback is not ours, so only our own host counts.
            if is_here:
                return _reread(attempt), False
        except (OSError, ValueError):
            pass
    is_silent = time.time() - attempt.seen >= STALE_AFTER
    if (
        is_silent
        and thorough
        and answer.slurm_id
        and platform.state is PlatformState.RUNNING
        and attempt.step.isdecimal()
    ):
        with contextlib.suppress(Problem):
            return attempt, attempt.step in queue.live_steps(attempt.job_id, answer.cluster)
    return attempt, None


def _reread(attempt: AttemptFiles) -> AttemptFiles:
    """It may have ended in good order since its files were read."""
    return attempts.read(attempt.job, attempt.attempt) or attempt


def _with_printed_marker(attempt: AttemptFiles, outputs: Sequence[Path]) -> AttemptFiles:
    """A rank 0 that cannot write its marker prints it."""
    if attempt.marker:
        return attempt
    printed = (marker for path in outputs for marker in job_output.markers_in(path))
    marker = Marker.of(next((marker for marker in printed if marker.get("attempt") == attempt.name), {}))
    if not marker:
        return attempt
    return replace(
        attempt,
        marker=marker,
        seen=marker.finished or attempt.seen,
        account=replace(attempt.account, phase=Phase.ENDED),
    )


def _failed_predecessor(answer: Answer) -> str:
    awaited = [JobDirectory(Path(other["directory"])) for other in answer.record.get("after", [])]
    targets = [Target.of_directory(job) for job in awaited if job.exists()]
    for target, status in zip(targets, read_all(targets, thorough=False), strict=True):
        if status.exit_code:
            return describe_failure(target, status)
    return ""


def describe_failure(target: Target, status: JobStatus) -> str:
    how = "failed" if status.state is Condition.FAILED else f"was {status.state}"
    return f"job {target.name} {how} (exit code {status.exit_code})."
