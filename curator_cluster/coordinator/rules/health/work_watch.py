"""Hands the scheduler's samples to the rules that watch the work, and starts those rules anew for each stage."""

from __future__ import annotations

from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.health.cluster_health import ClusterHealth
from curator_cluster.coordinator.rules.health.shard_calls import ShardCalls
from curator_cluster.coordinator.rules.health.task_diagnostics import TaskDiagnostics
from curator_cluster.coordinator.rules.stages.sequence import StageSequence
from curator_cluster.errors import Outcome
from curator_cluster.jobdir.verdict import TaskEvidence
from curator_cluster.protocol.engine_messages import Sampled


class WorkWatch:
    def __init__(self, job: JobContext, stages: StageSequence) -> None:
        self.job, self.stages, self.shards = job, stages, ShardCalls()
        self.health = ClusterHealth(job)
        self.diagnostics = self._of_stage_before = TaskDiagnostics(job, self.shards)

    def begin_stage(self) -> None:
        self._of_stage_before, self.shards.last = self.diagnostics, None
        self.health, self.diagnostics = (
            ClusterHealth(self.job),
            TaskDiagnostics(self.job, self.shards, self.stages.name),
        )

    def sampled(self, event: Sampled) -> None:
        if event.generation == self.stages.first_generation:
            self.health.sampled(event.sample)
            self.diagnostics.sampled(event.work)
            return
        self.stages.keep_work(event.generation, event.work)  # from the scheduler of the stage before
        self._of_stage_before.sampled(event.work)
        self._of_stage_before.warn_at_success(event.sample if event.is_last else None)

    def check(self) -> Outcome | None:
        """Returns why the job must end, if it must."""
        return self.health.check() or self.diagnostics.check(self.health.fresh_sample)

    def warn_at_success(self) -> None:
        self.diagnostics.warn_at_success(self.health.sample)

    def evidence(self) -> TaskEvidence:
        work, when_stopped = self.diagnostics.work, self.diagnostics.work_when_stopped
        calls = list(self.shards.calls.values())
        ray = self.health.sample.ray if self.health.sample else None
        return TaskEvidence(work, when_stopped, self.job.roster.shown or [], self.shards.last, calls, ray)
