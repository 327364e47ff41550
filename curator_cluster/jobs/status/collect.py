"""Collects the facts about a job from its platform, its files and its rank 0, in that order.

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
from curator_cluster.jobdir.state import AttemptSnapshot, Phase
from curator_cluster.jobs.lookup.job_ref import JobRef, Listings
from curator_cluster.jobs.status import missing_marker, poll, slurm_history
from curator_cluster.jobs.status.evaluate import judge, judge_array
from curator_cluster.jobs.status.facts import Facts, JobState, JobStatus, Scope
from curator_cluster.jobs.status.poll import Answer
from curator_cluster.jobs.status.stage_status import judge_chain, with_earlier_set_aside, with_stages
from curator_cluster.machine.placement import hostname
from curator_cluster.platforms.base import PlatformState, PlatformStatus
from curator_cluster.platforms.slurm import job_state
from curator_cluster.protocol import channel
from curator_cluster.protocol.messages import StatusRequest
from curator_cluster.slurm import container_errors, queue
from curator_cluster.slurm.queue import SlurmJob

ENDED = (PlatformState.ENDED, PlatformState.FORGOTTEN)


def read_status(ref: JobRef) -> JobStatus:
    return read_all([ref])[0]


def read_all(
    refs: Sequence[JobRef], answers: Sequence[Answer] | None = None, *, thorough: bool = True
) -> list[JobStatus]:
    """`answers` spares the platforms a question that was asked a moment ago. See `asking.ask` for `thorough`."""
    listings = Listings()
    answers = answers or poll.ask(refs, thorough=thorough)
    return [_read(ref, answer, listings, thorough) for ref, answer in zip(refs, answers, strict=True)]


def _read(ref: JobRef, answer: Answer, listings: Listings, thorough: bool) -> JobStatus:
    found = ref.find_attempts(answer.listed, listings, search=thorough)
    first = _judge(ref, answer, found, thorough)
    later = [_judge(ref, one, found if one.slurm_id else [], thorough) for one in answer.later]
    status = with_earlier_set_aside(with_stages(judge_chain([first, *later]) if later else first))
    if ref.scope is Scope.SUBMITTED and answer.slurm_id and status.facts.platform.state in ENDED:
        missing_marker.write(ref.job, status, found)
    return status


def _judge(ref: JobRef, answer: Answer, found: list[AttemptFiles], thorough: bool) -> JobStatus:
    """One allocation."""
    if ref.scope is Scope.SUBMITTED and not answer.damage:  # a LOGDIR may hold those of other jobs
        job_id, submitted = answer.record.get("id"), answer.record.get("submitted")
        found = [one for one in found if job_id in (None, one.job_id)]
        if not (job_id and poll.traits_of(answer.record).is_remote):  # other machines have other clocks
            found = ref.without([one for one in found if not one.is_of(submitted)], found)
    elif ref.scope is Scope.ALLOCATION and ref.is_named_by_id:
        found = ref.without(slurm_history.of_older_job(answer, found), found)
    listed = slurm_history.complete(ref, answer, found, thorough=thorough) if answer.slurm_id else []

    # One group for each element of an array; else one in all.
    labels = {job.id: job.label for job in listed}
    groups: dict[str, list[AttemptFiles]] = defaultdict(list)
    for attempt in found:
        groups[attempt.element or labels.get(attempt.job_id, attempt.job_id)].append(attempt)
    by_label = {job.label: job for job in listed}
    elements = [label for label in {*groups, *by_label} if label.startswith(f"{ref.job_id}_")]
    if not ref.is_on_slurm or not elements:
        return judge(_facts(ref, answer, found, listed[0] if listed else None, thorough))
    elements.sort(key=lambda label: int(label.partition("_")[2]))
    judged = {label: judge(_facts(ref, answer, groups[label], by_label.get(label), False)) for label in elements}
    status = judge_array(judged, max((attempt.snapshot.array_size for attempt in found), default=0))
    damage = [problem for element in judged.values() for problem in element.facts.damage]
    return replace(status, facts=replace(status.facts, job_id=str(ref.job_id), damage=damage))


def _facts(
    ref: JobRef, answer: Answer, found: Sequence[AttemptFiles], listed: SlurmJob | None, thorough: bool
) -> Facts:
    record, traits, now = answer.record, poll.traits_of(answer.record), time.time()
    platform = job_state.of(listed) if listed else answer.platform
    if platform.time_left is not None and platform.state is PlatformState.RUNNING:
        platform = replace(platform, time_left=max(0, platform.time_left - (now - answer.asked)))
    outputs = _outputs(ref, found, listed)

    lives: dict[str, bool | None] = {}
    examined = []
    for attempt in found:
        if not attempt.marker and not traits.is_remote:
            attempt, is_alive = _look_for_life(attempt, platform, answer, thorough)
            lives[attempt.name] = is_alive
            if not is_alive and (is_alive is False or platform.state is not PlatformState.RUNNING):
                attempt = _with_printed_marker(attempt, outputs)
        examined.append(attempt)

    is_submitted, never_ran = ref.scope is Scope.SUBMITTED, not found and platform.state in ENDED
    has_failed_early = listed and listed.state == "FAILED" and all(one.restart < listed.restarts for one in found)
    damage = [answer.damage, ref.damage, *(problem for attempt in found for problem in attempt.damage)]
    latest = listed or next(reversed(found), None)
    own_id = latest.label if latest else ref.job_id
    return Facts(
        now,
        ref.scope,
        platform,
        examined,
        alive=frozenset(name for name, is_alive in lives.items() if is_alive),
        gone=frozenset(name for name, is_alive in lives.items() if is_alive is False),
        kept=Marker.of(record.get("marker", {})),
        created=ref.created or (listed.submitted if listed else 0),
        has_files=not traits.is_cloud,
        is_remote=traits.is_remote,
        is_stop_requested=is_submitted and never_ran and files.is_listed(ref.job.stop_request),
        failed_predecessor=_failed_predecessor(answer) if never_ran and thorough else "",
        container_error=container_errors.reason_in_files(outputs) if has_failed_early else "",
        damage=list(filter(None, damage)),
        job_id=record.get("id") or own_id or ref.name,
        title=record.get("name") or (listed.name if listed else ""),
        record=record,
        cluster=answer.cluster,
        outputs=list(map(str, outputs)),
    )


def _outputs(ref: JobRef, found: Sequence[AttemptFiles], listed: SlurmJob | None) -> list[Path]:
    if ref.scope is Scope.SUBMITTED or files.is_listed(ref.job.output):
        return [ref.job.output]
    noted = found[-1].snapshot.outputs if found else []
    if listed and listed.output:
        return listed.outputs()
    if noted:
        last = found[-1]
        stand_in = SlurmJob(last.job_id, "", last.element or "", user=last.snapshot.user, host=last.snapshot.host)
        return stand_in.outputs(noted)
    return listed.outputs() if listed else []


def _look_for_life(
    attempt: AttemptFiles, platform: PlatformStatus, answer: Answer, thorough: bool
) -> tuple[AttemptFiles, bool | None]:
    """The attempt with rank 0's newest account, if it gives one; and whether it lives, if anyone can tell."""
    snapshot, is_here = attempt.snapshot, attempt.snapshot.host == hostname()
    is_dormant = (
        platform.state in (PlatformState.QUEUED, PlatformState.SUSPENDED) or attempt.restart < platform.restarts
    )
    if is_dormant or not (thorough or is_here):
        return attempt, None
    if snapshot.control and os.access(attempt.attempt.key, os.R_OK):
        try:
            live = channel.ask(snapshot.control, attempt.attempt.key, StatusRequest(), AttemptSnapshot)
            return replace(attempt, snapshot=live, seen=time.time()), True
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
    """The attempt may have ended in good order since its files were read."""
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
        snapshot=replace(attempt.snapshot, phase=Phase.ENDED),
    )


def _failed_predecessor(answer: Answer) -> str:
    awaited = [JobDirectory(Path(other["directory"])) for other in answer.record.get("after", [])]
    refs = [JobRef.of_directory(job) for job in awaited if job.exists()]
    for ref, status in zip(refs, read_all(refs, thorough=False), strict=True):
        if status.exit_code:
            return describe_failure(ref, status)
    return ""


def describe_failure(ref: JobRef, status: JobStatus) -> str:
    how = "failed" if status.state is JobState.FAILED else f"was {status.state}"
    return f"job {ref.name} {how} (exit code {status.exit_code})."
