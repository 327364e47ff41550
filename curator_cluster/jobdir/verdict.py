"""The verdict of an attempt, as data: its first cause and the evidence. render/verdict_text.py puts it in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from curator_cluster.errors import Outcome
from curator_cluster.protocol.reports import NodeInfo, RaySample
from curator_cluster.protocol.work import Shards, Work


@dataclass(frozen=True)
class TaskEvidence:
    """What the tasks did. It is complete only once the scheduler has closed."""

    work: Work | None = None
    work_when_stopped: Work | None = None  # whose running tasks were cut short
    nodes: Sequence[NodeInfo] = ()
    last_shard_call: Shards | None = None
    shard_calls: Sequence[Shards] = ()
    ray: RaySample | None = None


@dataclass(frozen=True)
class Verdict:
    cause: Outcome  # with the state and the exit code that the job gets for it
    stage: str = ""  # that it has cut short, unless the cause names one itself
    last_succeeded: str | None = None
    min_nodes: int | None = None  # the cause has left fewer nodes than this
    memory_kills: int = 0  # of workers, before the command failed
    follows_warning: bool = False  # the command failed after the warning of the time limit
    unfinished_shards: Shards | None = None  # the call of `map_shards` that was under way
    made_no_progress: bool = False  # so a job that is out of time is not requeued
    tasks: TaskEvidence = TaskEvidence()
    code_differs: Sequence[str] = ()  # the files in which any stage has met other code than was submitted
    marker_trouble: str = ""  # why a success could not be recorded
