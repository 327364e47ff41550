"""Gets a job's running tasks and its failed ones."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.jobs.status.facts import JobStatus
from curator_cluster.protocol import channel, timeouts
from curator_cluster.protocol.messages import TasksRequest
from curator_cluster.protocol.work import ErrorGroup, Failure, Shards, TaskInfo, TaskList


def running(status: JobStatus, *, with_stacks: bool) -> TaskList:
    """On every cluster of the job that is up, oldest first."""
    live = [attempt for part in status.parts for attempt in part.attempts.values() if not attempt.outcome]
    found = [_running_in(one.files, with_stacks) for one in live if one.files and not status.outcome]
    tasks = sorted((task for listed in found for task in listed.tasks), key=lambda task: -task.seconds)
    return TaskList(tasks, sum(listed.running for listed in found))


def _running_in(live: AttemptFiles, with_stacks: bool) -> TaskList:
    snapshot, key = live.snapshot, live.attempt.key
    if not snapshot.work:
        return TaskList()
    why = "its key is another user's, or only on its nodes"
    if snapshot.control and os.access(key, os.R_OK):
        why = "its scheduler is busy or out of reach"
        with contextlib.suppress(OSError, ValueError):
            timeout = timeouts.LIST_TASKS + timeouts.DIAL
            return channel.ask(snapshot.control, key, TasksRequest(with_stacks), TaskList, timeout)
    lacking = ", with no stacks" if with_stacks else ""
    text.log.warning(f"the job cannot be asked ({why}), so these are the oldest tasks that it last noted{lacking}.")
    return TaskList(snapshot.work.oldest, snapshot.work.running)


def failed_shards(calls: Sequence[Shards]) -> list[ErrorGroup]:
    """The failed shards. To Dask their tasks have succeeded, so `errors` lacks them."""
    groups: dict[tuple[str, str], ErrorGroup] = {}
    for call in calls:
        for source, cause in call.failures:
            error, _, message = cause.partition(": ")
            group = groups.setdefault((call.function, error), ErrorGroup(call.function, error))
            group.examples.append(Failure(TaskInfo(function=call.function, inputs=[source]), message))
            group.count += 1
        if unnamed := call.failed - len(call.failures):
            groups.setdefault((call.function, ""), ErrorGroup(call.function)).count += unnamed
    return list(groups.values())


def errors(attempts: Sequence[AttemptFiles]) -> list[ErrorGroup]:
    """The groups of errors of all attempts together. The group that grew last comes last."""
    merged: dict[tuple[str, str, str], ErrorGroup] = {}
    for group in (group for attempt in attempts for work in attempt.snapshot.works for group in work.errors):
        before = merged.pop(group.name, ErrorGroup())
        examples = [*before.examples, *group.examples]
        merged[group.name] = dataclasses.replace(group, count=before.count + group.count, examples=examples)
    return list(merged.values())
