"""A verdict in words: the one sentence and the detail of the marker and of the job's last lines."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from curator_cluster import text
from curator_cluster.errors import KILLED_BY_WARNING, Cause, Outcome, State, cluster_failed
from curator_cluster.jobdir.verdict import Verdict
from curator_cluster.protocol.reports import RaySample
from curator_cluster.protocol.work import Fate, ShardsState
from curator_cluster.render import task_text
from curator_cluster.render.task_text import GROUPS_IN_A_VERDICT, TASKS_IN_A_VERDICT


def outcome_of(verdict: Verdict) -> Outcome:
    cause, clauses = verdict.cause, "".join(_clauses(verdict))
    reason = text.extended(cause.reason, clauses) if clauses else cause.reason
    if verdict.marker_trouble:
        return cluster_failed(reason)
    return dataclasses.replace(
        cause,
        reason=f"stage {verdict.stage}: {reason}" if verdict.stage else reason,
        detail="\n".join(filter(None, [cause.detail.rstrip(), *_task_lines(verdict)])),
        stage=verdict.stage or cause.stage,
        last_succeeded=verdict.last_succeeded,
    )


def _clauses(verdict: Verdict) -> Iterator[str]:
    cause, shards, tasks = verdict.cause, verdict.unfinished_shards, verdict.tasks
    has_command_failed = cause.cause is Cause.COMMAND and cause.state is State.FAILED
    if verdict.min_nodes:
        yield f"; that leaves fewer than the {verdict.min_nodes} nodes of --min-nodes"
    if tasks.ray:
        yield from _lost_ray_workers(tasks.ray) if has_command_failed else ()
    elif verdict.memory_kills:
        yield f", after workers had passed their memory limit {text.count(verdict.memory_kills, 'time')}"
    if verdict.memory_kills and any(node.cudf_spill for node in tasks.nodes):
        yield " (cuDF's frames reach the scratch disk only with --cudf-spill=off)"
    if verdict.follows_warning:
        yield " after the warning that the time limit is near"
    if shards:
        yield f"; {shards.function} was at {task_text.shards_done(shards)}"
    if verdict.made_no_progress:
        hint = "raise the time limit, or split the largest inputs"
        yield f", and this attempt finished no shard, so it is not requeued: {hint}"
    elif shards and shards.failures and has_command_failed and cause.exit_code != KILLED_BY_WARNING:
        yield ": {} ({})".format(*shards.failures[0])
    if not cause.exit_code and (set_aside := task_text.set_aside(tasks.shard_calls)):  # a success must not hide them
        yield f"; {set_aside}"
    if has_command_failed and (failure := _failed_task(verdict)):
        yield f"; before that, {failure}"
    if verdict.code_differs:
        yield f"; {other_code(verdict.code_differs)}"
    if verdict.marker_trouble:
        yield f", but the job {verdict.marker_trouble}"


def _lost_ray_workers(ray: RaySample) -> Iterator[str]:
    def workers(by_node: Mapping[str, int]) -> str:
        return f"{text.count(sum(by_node.values()), 'worker')} on {text.some(by_node)}"

    if ray.memory_kills:
        yield f", after Ray's memory monitor had killed {workers(ray.memory_kills)}"
    if ray.crashes:
        yield f"; before that, {workers(ray.crashes)} had crashed or been killed"


def other_code(names: Sequence[str]) -> str:
    return f"the code differs from what was submitted in {text.some(text.short(name, 100) for name in names)}"


def _failed_task(verdict: Verdict) -> str:
    """The one most likely to blame, unless a failed shard explains the verdict already."""
    work, shards = verdict.tasks.work, verdict.tasks.last_shard_call
    if not work or (shards and shards.state is ShardsState.FAILED and shards.failures):
        return ""
    for group in (group for group in task_text.by_blame(work.errors) if group.examples):
        example = group.examples[0]
        return task_text.sentence(
            group, dataclasses.replace(example, message="", times=1) if group.fate is Fate.RAISED else example
        )
    return ""


def _task_lines(verdict: Verdict) -> list[str]:
    cause, tasks = verdict.cause, verdict.tasks
    if not tasks.work or cause.state is State.SUCCEEDED:
        return []
    failures = task_text.failures(tasks.work.errors, GROUPS_IN_A_VERDICT, TASKS_IN_A_VERDICT)
    if tasks.last_shard_call:
        failures += task_text.failed_shards(tasks.last_shard_call, TASKS_IN_A_VERDICT)
    # A command that ends by itself after a task or a shard has failed was not waiting for the others.
    was_waiting = cause.state is State.INTERRUPTED or cause.cause is Cause.CLUSTER or not failures
    running = task_text.still_running(tasks.work_when_stopped) if was_waiting and tasks.work_when_stopped else []
    return [*running, *failures, *task_text.full_disks(tasks.work, tasks.nodes)]


def with_clause(stored: Outcome, clause: str) -> Outcome:
    """For a reader that knows more than a marker does, which holds only the finished sentence."""
    return dataclasses.replace(stored, reason=text.extended(stored.reason, clause))
