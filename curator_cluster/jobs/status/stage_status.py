"""Decides the status of each stage of a job file, and of a job of several allocations. Pure, like evaluate.py."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from curator_cluster.jobdir.bill import BriefBill
from curator_cluster.jobdir.state import StageState, slurm_ids
from curator_cluster.jobs.status import evaluate
from curator_cluster.jobs.status.facts import JobState, JobStatus, StageStatus
from curator_cluster.render import task_text
from curator_cluster.render.verdict_text import with_clause

SKIPPED, WAITING, NOT_RUN = "skipped", "waiting", "not run"


def judge_chain(allocations: Sequence[JobStatus]) -> JobStatus:
    """The first allocation that has not succeeded speaks for the job, which ends once Slurm has let go of all."""
    index = next((index for index, part in enumerate(allocations[:-1]) if not _has_succeeded(part)), -1)
    shown, first = allocations[index], allocations[0].facts
    attempts = {name: attempt for part in allocations for name, attempt in part.attempts.items()}
    files = [attempt for part in allocations for attempt in part.facts.attempts]
    damage = list(dict.fromkeys(problem for part in allocations for problem in part.facts.damage))
    cancelled = next((part.facts.job_id for part in allocations if part.state is JobState.INTERRUPTED), None)
    if cancelled and not shown.outcome and shown.state is not JobState.STOPPING:
        hint = f"Slurm job {cancelled} was cancelled, so the stages from there on will not run"
        shown = replace(shown, reason="; ".join(filter(None, [shown.reason, hint])))
    return replace(
        shown,
        has_ended=all(part.has_ended for part in allocations),
        duration=evaluate.time_covered(attempts.values()),
        attempts=attempts,
        allocations=allocations,
        files=shown.files or (files[-1] if files else None),
        facts=replace(shown.facts, attempts=files, job_id=first.job_id, record=first.record, damage=damage),
    )


def _has_succeeded(allocation: JobStatus) -> bool:
    """Whether the allocation has succeeded, or is only stopping after its last stage."""
    if allocation.outcome or allocation.state is not JobState.STOPPING:
        return allocation.exit_code == 0
    marker = allocation.files.marker if allocation.files else None
    return not marker.outcome.exit_code if marker else allocation.snapshot.has_finished_stages


def with_stages(status: JobStatus) -> JobStatus:
    record, outcome = status.facts.record, status.outcome
    states = [state for attempt in status.facts.attempts for state in attempt.snapshot.stages if state.name]
    planned = {stage["name"]: stage["allocation"] for stage in record.get("stages", [])}
    planned = planned or {state.name: 0 for state in states}  # as seen from inside the job
    names, ids = list(planned), slurm_ids(record)
    succeeded = {state.name for state in states if state.has_succeeded}
    chosen = [name for name in names if planned[name] is not None]
    if outcome and (last := outcome.last_succeeded if outcome.exit_code else "".join(chosen[-1:])) in names:
        succeeded.update(names[: names.index(last) + 1])  # on a cloud, the marker is all that we see
    unfinished = (name for name in names if name not in succeeded and planned[name] is not None)
    current = (outcome and outcome.stage) or next(unfinished, None)
    is_out_of_sight = not status.facts.has_files and status.state is not JobState.QUEUED

    def state_of(name: str) -> str:
        if planned[name] is None:
            return SKIPPED
        if name in succeeded:
            return JobState.SUCCEEDED
        if is_out_of_sight and not (outcome and outcome.stage):
            return JobState.UNKNOWN
        if name == current:
            return status.state
        is_cut_off = any(part.exit_code for part in status.allocations[: (planned[name] or 0) + 1])
        return NOT_RUN if outcome or is_cut_off else WAITING

    stages = []
    for name, allocation in planned.items():
        own, state = [state for state in states if state.name == name], state_of(name)
        code = status.exit_code if state == status.state else None
        if state == JobState.SUCCEEDED:
            code = 0
        job_id = ids[allocation] if allocation is not None and allocation < len(ids) else None
        stages.append(StageStatus(name, str(state), code, job_id, own[-1].workers if own else "", cost_of(own)))
    if current and outcome and not outcome.stage and not is_out_of_sight:  # no node was there to name it
        status = evaluate.blaming(f"stage {current}", status)
    return replace(status, stages=stages)


def with_earlier_set_aside(status: JobStatus) -> JobStatus:
    """The last attempt's verdict names only its own shards that were set aside, and not those of earlier stages."""
    latest = {call.output: call for attempt in status.all_attempts for call in attempt.snapshot.shards}
    own = {call.output for call in status.snapshot.shards}
    lacking = task_text.set_aside(call for output, call in latest.items() if output not in own)
    if not lacking or not status.outcome or status.exit_code:
        return status
    outcome = with_clause(
        status.outcome, f"; {'also ' if any(one.failed for one in status.snapshot.shards) else ''}{lacking}"
    )
    return replace(status, outcome=outcome, reason=outcome.reason)


def cost_of(states: Sequence[StageState]) -> BriefBill:
    return functools.reduce(BriefBill.plus, (state.cost for state in states), BriefBill())
