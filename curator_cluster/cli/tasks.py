"""`tasks`: the running ones, or those that failed, as text and as JSON."""

from __future__ import annotations

import itertools
import json

import click

from curator_cluster import records, text
from curator_cluster.engines import registry
from curator_cluster.errors import BadInput
from curator_cluster.jobs import cost, tasks
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.protocol.work import ErrorGroup, Fate, TaskList
from curator_cluster.render import task_text

MAX_EXAMPLES = 10  # of each group, in text


def show(ref: JobRef, *, errors: bool, stacks: bool, as_json: bool) -> None:
    if errors and stacks:
        raise BadInput("--stacks is for running tasks: the worker logs have the tracebacks of those that failed.")
    status = collect.read_status(ref)
    snapshots = [attempt.snapshot for attempt in status.all_attempts]
    if status.snapshot.active_engine is registry.RAY and not (errors and any(one.works for one in snapshots)):
        raise BadInput(registry.RAY.refusal("tasks", "`tasks`"))  # the errors of earlier Dask stages are still listed
    if unknown := _why_unknown(status):
        text.say(f"job {ref.name} {unknown}")
    if errors:
        attempts = status.all_attempts
        groups = task_text.by_blame([*tasks.errors(attempts), *tasks.failed_shards(cost.shards_of(attempts))])
        listed, words = list(map(records.to_json, groups)), _errors(groups)
    else:
        found = tasks.running(status, with_stacks=stacks)
        listed, words = list(map(records.to_json, found.tasks)), _running(found, status, stacks)
    if as_json:
        click.echo(json.dumps(listed, indent=2))
    elif not unknown:
        click.echo(words)


def _why_unknown(status: JobStatus) -> str:
    snapshots = [attempt.snapshot for attempt in status.all_attempts]
    if any(snapshot.works for snapshot in snapshots):
        return ""
    if not status.facts.has_files:
        return "runs where only its output is available: `curator-cluster logs` has its progress and its errors."
    if snapshots and all(snapshot.active_engine is not registry.DASK for snapshot in snapshots):
        return "has no Dask cluster, and so no tasks."
    if any(snapshot.sample.dask for snapshot in snapshots):
        return "did not record its tasks, as in release 0.1.0: see its worker logs."
    return f"has had no cluster so far: it is {status.state}."


def _running(found: TaskList, status: JobStatus, stacks: bool) -> str:
    if not found.tasks:
        return f"no task is running: the job has ended ({status.state})" if status.outcome else "no task is running"
    rows = [
        (text.duration(task.seconds), task.node, task.worker, task.function, task_text.subject(task))
        for task in found.tasks
    ]
    header, *table = text.table([("age", "node", "worker", "function", "input"), *rows]).split("\n")
    lines = [header]
    for row, task in zip(table, found.tasks, strict=True):
        lines.append(row)
        for frame, source in itertools.zip_longest(task.stack, task.source):
            lines += [f"    {frame}", *([f"      {source}"] if source else [])]
    if lacking := sum(not task.stack for task in found.tasks) if stacks else 0:
        lines.append(f"{lacking} with no stack: only the oldest get one, and none that is frozen or has just ended")
    if found.running > len(found.tasks):
        lines.append(f"and {text.count(found.running - len(found.tasks), 'younger task')}")
    return "\n".join(lines)


def _errors(groups: list[ErrorGroup]) -> str:
    paragraphs = []
    for group in groups:
        lines = [task_text.heading(group)]
        for failure in group.examples[:MAX_EXAMPLES]:
            task, times = failure.task, f" ({failure.times} times)" if failure.times > 1 else ""
            message = f": {failure.message}" if failure.message and group.fate is Fate.RAISED else ""
            lines.append(f"  {task_text.subject(task)}" + (f" on {task.node}" if task.node else "") + times + message)
        if (rest := group.count - len(group.examples[:MAX_EXAMPLES])) > 0 and group.examples:
            hint = f" (--json has {len(group.examples)})" if len(group.examples) > MAX_EXAMPLES else ""
            lines.append(f"  and {rest} more{hint}")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs) or "no task has failed"
