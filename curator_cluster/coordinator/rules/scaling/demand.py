"""Estimates how many nodes the known work could keep busy."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from curator_cluster.protocol.reports import ClusterSample
from curator_cluster.protocol.work import Kind, Shards, ShardsState, Work

UNTRIED_TASK = 0.5  # seconds, for a job that may have no worker to try a task on. It is Dask's own guess.


@dataclass(frozen=True)
class Demand:
    tasks: int = 0  # that run, or could if there were a thread for each
    seconds: float = 0  # of all that are not done

    def nodes(self, threads: int, worth: float) -> int:
        """Nodes of so many threads, if each thread is to have a task, and work for `worth` seconds."""
        return min(math.ceil(self.tasks / threads), int(self.seconds / (threads * worth)))


def of(sample: ClusterSample, work: Work | None, calls: Iterable[Shards], guess: float = 0) -> Demand:
    """A kind of task that has never finished takes as long as its oldest has run so far, or `guess` if that is more."""
    if sample.ray:  # which times no task: a backlog is taken to last as long again as it has so far
        return Demand(sample.running + sample.queued, (sample.running + sample.queued) * sample.ray.backlog)
    if not work:
        return Demand()
    oldest = {task.kind: max(guess, task.seconds) for task in reversed(work.oldest)}
    kinds = {kind.name: kind for kind in work.kinds}
    tasks, seconds = sample.running + sample.queued, 0.0
    for call in calls:  # `map_shards` submits a shard only when a thread is free, and may put several in one task
        if call.state is ShardsState.RUNNING:
            name = call.function.strip("_")
            kind = kinds.pop(name, Kind())
            tasks += max(0, call.left - kind.pending)
            if call.bytes_done:  # the largest go first
                seconds += call.bytes_left * kind.seconds / call.bytes_done
            else:
                seconds += call.left * (kind.seconds / call.done if call.done else oldest.get(name, guess))
    for name, kind in kinds.items():
        seconds += kind.pending * (kind.seconds / kind.runs if kind.runs else oldest.get(name, guess))
    return Demand(tasks, seconds)
