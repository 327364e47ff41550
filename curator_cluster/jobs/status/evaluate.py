"""Decides a job's status from the facts. It reads no file, socket or clock.

A job is a list of attempts. Each is judged by its own files; then the platform says whether more may follow.
Only the attempts since the last requeue decide, and among those the first failure. `tests/unit/jobs/test_evaluate.py`
is the table of cases.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from curator_cluster import text
from curator_cluster.errors import Outcome, State, cluster_failed
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobdir.job import STALE_AFTER
from curator_cluster.jobdir.state import Phase
from curator_cluster.jobs.status.facts import Facts, JobState, JobStatus, Scope
from curator_cluster.platforms.base import STOPPED_EARLY, PlatformState
from curator_cluster.protocol.reports import NoteKind
from curator_cluster.render.verdict_text import with_clause

HAS_LET_GO = (PlatformState.ENDED, PlatformState.FORGOTTEN, PlatformState.ABSENT)  # it will run nothing more
LIVE = (JobState.RUNNING, JobState.STARTING, JobState.STOPPING, JobState.SUSPENDED, JobState.QUEUED)


def judge(facts: Facts) -> JobStatus:
    restart = max([facts.platform.restarts, *(files.restart for files in facts.attempts)])
    attempts = {files.name: _attempt(files, facts, files.restart == restart) for files in facts.attempts}
    current = [files for files in facts.attempts if files.restart == restart]
    if facts.scope is Scope.CLUSTER:
        if not current and facts.platform.state is PlatformState.ENDED:  # it did not get as far as this step again
            current = list(facts.attempts[-1:])
        current = list({files.log_dir: files for files in current}.values())  # a new try replaces the last one there
    status = _job(facts, [attempts[files.name] for files in current])
    files = status.files or (facts.attempts[-1] if facts.attempts else None)
    status = replace(status, attempts=attempts, files=files, facts=facts, duration=time_covered(attempts.values()))
    return replace(status, time_left=_time_left(status))


def judge_array(elements: Mapping[str, JobStatus], size: int) -> JobStatus:
    """`size` is the number of elements that it was submitted with, or 0."""
    counts = Counter(element.state for element in elements.values())
    summary = ", ".join(f"{counts[state]} {state}" for state in JobState if counts[state])
    failed = [name for name, element in elements.items() if element.exit_code]
    if state := next((state for state in (*LIVE, JobState.UNKNOWN) if counts[state]), None):
        shown = next(element for element in elements.values() if element.state is state)
        status = replace(shown, reason=summary)
    elif failed:
        status = blaming(f"{summary}; element {failed[0]}", elements[failed[0]])
    else:
        # Slurm drops elements that are cancelled in the queue, at once or within minutes.
        missing = size - len(elements)
        lost = Outcome(State.INTERRUPTED, 143, f"{summary}, and {missing} left no trace, as when they are cancelled.")
        outcome = lost if missing > 0 else Outcome(State.SUCCEEDED, 0, f"all its elements succeeded ({len(elements)}).")
        status = _ended(outcome, like=list(elements.values())[-1])
    has_ended = all(element.has_ended for element in elements.values())
    finished = max((element.finished for element in elements.values() if element.finished), default=None)
    return replace(
        status,
        has_ended=has_ended,
        finished=finished if status.outcome else None,
        duration=time_covered(attempt for element in elements.values() for attempt in element.attempts.values()),
        time_left=None,
        attempts={},
        elements=elements,
    )


def _attempt(files: AttemptFiles, facts: Facts, is_current: bool) -> JobStatus:
    platform, snapshot, silence = facts.platform.state, files.snapshot, facts.now - files.seen
    is_alive = files.name in facts.alive
    may_be_alive = is_current and platform is not PlatformState.ENDED and files.name not in facts.gone
    so_far = JobStatus(JobState.RUNNING, files=files, duration=max(0, facts.now - files.started))
    to_its_end = replace(so_far, duration=max(0, files.seen - files.started) if snapshot.started else None)

    if files.marker:
        # An interrupted job writes its marker first, and stops afterwards.
        is_stopping = may_be_alive and snapshot.phase is Phase.STOPPING and silence < STALE_AFTER
        ended = _ended(files.marker.outcome, like=to_its_end)
        return replace(ended, has_ended=not is_stopping, finished=files.marker.finished)
    if may_be_alive and platform is PlatformState.SUSPENDED:
        return replace(to_its_end, state=JobState.SUSPENDED)
    if may_be_alive and platform is PlatformState.ENDING:
        return replace(so_far, state=JobState.STOPPING)
    is_out_of_sight = not is_alive and (facts.is_remote or silence >= STALE_AFTER)
    if may_be_alive and is_out_of_sight and platform is PlatformState.UNKNOWN:  # it may be suspended, for one
        return replace(to_its_end, state=JobState.UNKNOWN, reason=facts.platform.reason)
    is_vouched_for = facts.scope is Scope.SUBMITTED and platform is PlatformState.RUNNING
    if is_alive or (may_be_alive and (silence < STALE_AFTER or is_vouched_for)):
        phase = Phase.STOPPING if snapshot.phase is Phase.ENDED else snapshot.phase  # the marker is on its way
        waiting = f"waiting for {text.some(snapshot.waiting_for)}" if snapshot.waiting_for else ""
        return replace(
            so_far, state=JobState(phase or (Phase.RUNNING if files.damage else Phase.STARTING)), reason=waiting
        )
    return _killed(facts, f", last seen {text.duration(max(0, silence))} ago", like=to_its_end)


def _job(facts: Facts, current: Sequence[JobStatus]) -> JobStatus:
    platform = facts.platform
    if facts.kept:
        return replace(_ended(facts.kept.outcome), finished=facts.kept.finished)
    if platform.state is PlatformState.QUEUED:  # after a requeue too, whatever the last attempt left
        return JobStatus(JobState.QUEUED, platform.reason)
    if not current:
        return _with_no_attempt(facts)
    if live := [attempt for attempt in current if not attempt.outcome]:
        return live[-1]

    verdict = _verdict(facts, current)
    has_stopped = all(attempt.has_ended for attempt in current)
    if facts.scope is Scope.CLUSTER:
        return replace(verdict, has_ended=has_stopped)
    if platform.state is PlatformState.SUSPENDED:
        return JobStatus(JobState.SUSPENDED, files=verdict.files)
    if platform.state is PlatformState.RUNNING and platform.may_requeue:
        if facts.scope is Scope.SUBMITTED or not has_stopped:
            return JobStatus(JobState.STOPPING, verdict.reason, files=verdict.files)
        return JobStatus(
            JobState.RUNNING, f"no cluster is up, but Slurm still runs the job. The last one {current[-1]}"
        )
    return replace(verdict, has_ended=has_stopped and platform.state in HAS_LET_GO)


def _verdict(facts: Facts, current: Sequence[JobStatus]) -> JobStatus:
    """The job's status, once all the attempts in `current` have ended."""
    platform, last = facts.platform, current[-1]
    failures = [attempt for attempt in current if attempt.exit_code]
    if not failures:
        # srun fails if a node was lost or taken away, even one that the job did without.
        has_lost_nodes = any(attempt.snapshot.lost or attempt.snapshot.left for attempt in current)
        script = platform.script if facts.scope is Scope.ALLOCATION else None
        if script and script.exit_code and not (has_lost_nodes and script.state is State.FAILED):
            after = f", after {'its cluster' if len(current) == 1 else 'all its clusters'} had succeeded"
            has_crashes = any((one.snapshot.note_counts or {}).get(NoteKind.WORKER_CRASH) for one in current)
            if script.exit_code == 1 and has_crashes:
                after += "; a worker was restarted, and srun also exits 1 if the kernel has killed one for its memory"
            return replace(_ended(with_clause(script, after), like=last), finished=platform.ended)
        return last

    first = min(failures, key=lambda attempt: attempt.finished or (attempt.files.seen if attempt.files else 0))
    if first.state is JobState.KILLED and first is last and facts.scope is not Scope.CLUSTER:
        if platform.exit_code and first.snapshot.phase not in (None, Phase.STARTING):  # so it is the command's
            reason = (
                f"Slurm has exit code {platform.exit_code} for the job, which left no done marker that can be read."
            )
            first = _ended(Outcome(State.FAILED, platform.exit_code, reason), like=first)
        elif platform.outcome and facts.scope is Scope.SUBMITTED:
            first = _ended(platform.outcome, like=first)
    if len(current) > 1 and first.files:
        first = blaming(f"step {first.files.step}", first)
    return replace(first, finished=max(attempt.finished or 0 for attempt in current) or platform.ended)


def _with_no_attempt(facts: Facts) -> JobStatus:
    """The status of a job that has no attempt since its last requeue."""
    platform = facts.platform
    match platform.state:
        case PlatformState.RUNNING:
            is_unseen = facts.scope is Scope.ALLOCATION and not facts.attempts
            unseen = "Slurm runs it, but no cluster of it has been found yet" if is_unseen else ""
            return JobStatus(JobState.STARTING if facts.has_files else JobState.RUNNING, unseen)
        case PlatformState.SUSPENDED:
            return JobStatus(JobState.SUSPENDED)
        case PlatformState.ENDING:  # a requeue looks the same
            return (
                JobStatus(JobState.QUEUED, "it is being requeued") if facts.attempts else JobStatus(JobState.STOPPING)
            )
        case PlatformState.UNKNOWN:
            return JobStatus(JobState.UNKNOWN, platform.reason)
        case PlatformState.ABSENT if facts.now - facts.created < STALE_AFTER:
            return JobStatus(JobState.STARTING)
        case PlatformState.ABSENT if facts.scope is not Scope.CLUSTER:
            return JobStatus(JobState.UNKNOWN, platform.reason or "its platform cannot be asked from this machine")
    return replace(_never_ran(facts), finished=platform.ended)


def _never_ran(facts: Facts) -> JobStatus:
    platform = facts.platform
    if platform.unmet or (facts.failed_predecessor and not platform.outcome):
        return _ended(
            unmet_dependency(facts.failed_predecessor or f"a job that it waited for did not succeed: {platform.unmet}.")
        )
    if facts.container_error:
        return _ended(cluster_failed(f"the container did not start: {facts.container_error}."))
    if platform.script and facts.scope is Scope.ALLOCATION:
        return _ended(with_clause(platform.script, "" if facts.attempts else ", and no cluster of it was found"))
    if facts.is_stop_requested and not (platform.outcome and platform.outcome.state is not State.INTERRUPTED):
        return _ended(STOPPED_EARLY)
    if platform.outcome:
        return _ended(platform.outcome)
    return _killed(facts, f": see {facts.outputs[0]}" if facts.outputs else "")


def unmet_dependency(why: str) -> Outcome:
    return cluster_failed(f"it never started, because {why}")


def _ended(outcome: Outcome, like: JobStatus | None = None) -> JobStatus:
    like = like or JobStatus(JobState.UNKNOWN)
    return replace(like, state=JobState(outcome.state), reason=outcome.reason, outcome=outcome, has_ended=True)


def _killed(facts: Facts, more: str, like: JobStatus | None = None) -> JobStatus:
    why = f" ({facts.platform.reason})" if facts.platform.state in HAS_LET_GO and facts.platform.reason else ""
    outcome = cluster_failed(f"the job was killed before it could write its done marker{why}{more}.")
    return replace(_ended(outcome, like), state=JobState.KILLED)


def blaming(part: str, status: JobStatus) -> JobStatus:
    assert status.outcome
    reason = f"{part}: {status.reason}"
    return replace(status, reason=reason, outcome=replace(status.outcome, reason=reason))


def _time_left(status: JobStatus) -> float | None:
    """Slurm's counts first, because a limit may be raised, and a suspension moves it."""
    if status.outcome or status.state is JobState.QUEUED:
        return None
    if status.facts.platform.time_left is not None or status.facts.platform.may_requeue:
        return status.facts.platform.time_left
    return max(0, status.snapshot.deadline - status.facts.now) if status.snapshot.deadline else None


def time_covered(attempts: Iterable[JobStatus]) -> float | None:
    """Steps and elements may run side by side, and such time counts once."""
    spans = sorted((one.files.started, one.duration) for one in attempts if one.files and one.duration is not None)
    covered, reached = 0.0, 0.0
    for start, duration in spans:
        covered += max(0, start + duration - max(start, reached))
        reached = max(reached, start + duration)
    return covered if spans else None
