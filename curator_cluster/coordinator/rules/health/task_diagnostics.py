"""The coordinator's eye on the user's tasks: what to say while they run, and what to add to the verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Say
from curator_cluster.coordinator.rules.health.progress import Progress, ShardProgress
from curator_cluster.coordinator.rules.health.shard_calls import ShardCalls
from curator_cluster.coordinator.rules.health.stalls import OWN_CLUSTER_HINT, Finding, Stalls
from curator_cluster.errors import Cause, Outcome, State
from curator_cluster.protocol.engine_messages import RestartWorker
from curator_cluster.protocol.messages import Note, warning
from curator_cluster.protocol.reports import DaskSample, NodeInfo, NoteKind
from curator_cluster.protocol.work import Fate, Shards, ShardsState, Work
from curator_cluster.render import task_text
from curator_cluster.render.task_text import GROUPS_IN_A_VERDICT, TASKS_IN_A_VERDICT
from curator_cluster.settings import Settings

MAX_ANNOUNCED = 20  # kinds of error


class TaskDiagnostics:
    def __init__(self, settings: Settings, shards: ShardCalls, stage: str = "") -> None:
        self.settings, self.shards, self.stage = settings, shards, stage
        self._has_shards = False
        self.work: Work | None = None
        self.unfinished = 0
        self._progress, self._stalls = Progress(settings.progress), Stalls(settings)
        self._shard_progress: dict[str, ShardProgress] = {}  # of the calls that run, by output
        self._announced: set[tuple[str, str, str]] = set()
        self._running_at_end: list[str] = []

    def workers_replaced(self, settings: Settings) -> None:
        self.settings, self._stalls = settings, Stalls(settings)

    def shards_reported(self, shards: Shards) -> None:
        progress = self._shard_progress.pop(shards.output, None) or ShardProgress(self.settings.progress)
        if shards.state is ShardsState.RUNNING:
            progress.shards, self._shard_progress[shards.output] = shards, progress
        self._has_shards = True
        self.shards.reported(shards)

    def sampled(self, work: Work | None, nodes: Sequence[NodeInfo]) -> list[Note]:
        """What is new in it: the first task to fail in each way, and a disk that is full."""
        if not work:
            return []
        # Dask drops what is left once the command has gone, so only what finishes may lower the count.
        finished = work.done + work.failed - (self.work.done + self.work.failed if self.work else 0)
        self.work, self.unfinished = work, work.pending or max(0, self.unfinished - finished)
        news = [warning(f"full disk: {line}", f"{line}.") for line in task_text.full_disks(work, nodes)]
        for group in work.errors:
            is_in_the_notebook = self.settings.serves_notebook and group.fate is Fate.RAISED
            is_new = group.examples and group.name not in self._announced and len(self._announced) < MAX_ANNOUNCED
            if is_new and not is_in_the_notebook:
                self._announced.add(group.name)
                news.append(Note(NoteKind.TASK_ERROR, task_text.sentence(group, group.examples[0])))
        return news

    def tick(self, seconds: float, sample: DaskSample | None) -> list[Finding | Say]:
        """`sample` is None if the last one is too old to say anything about now."""
        work = self.work if sample else None
        of_tasks = self._progress.tick(seconds, work)
        lines = [progress.tick(seconds, work) for progress in self._shard_progress.values()] or [of_tasks]
        found = self._stalls.tick(seconds, sample, self.work) if sample and self.work else []
        return [*found, *(Say(line) for line in lines if line)]

    def overdue(self, seconds: float) -> list[RestartWorker]:
        """All that is watched while the workers are being replaced."""
        return self._stalls.overdue(seconds, self.work) if self.work else []

    def ending(self) -> None:
        """The workers are about to close."""
        if self.work and not self._is_outdated(self.work):
            self._running_at_end = task_text.still_running(self.work)

    def _is_outdated(self, work: Work) -> bool:
        """Whether it shows shards as running that `map_shards` has since waited for."""
        last = self.shards.last
        if not last or last.state not in (ShardsState.FINISHED, ShardsState.OUT_OF_TIME):
            return False
        # A task that Dask has forgotten has only its key left.
        return any(task.function.partition("-")[0] == last.function for task in work.oldest)

    def explained(self, outcome: Outcome, nodes: Sequence[NodeInfo]) -> Outcome:
        work = self.work
        if not work or outcome.state is State.SUCCEEDED:
            return outcome
        failures = task_text.failures(work.errors, GROUPS_IN_A_VERDICT, TASKS_IN_A_VERDICT)
        last = self.shards.last
        if last:
            failures += task_text.failed_shards(last, TASKS_IN_A_VERDICT)
        lines = [*failures, *task_text.full_disks(work, nodes)]
        # A command that ends by itself after a task or a shard has failed was not waiting for the others.
        if outcome.state is State.INTERRUPTED or outcome.cause is Cause.CLUSTER or not failures:
            lines = [*self._running_at_end, *lines]
        blamed = next((group for group in task_text.by_blame(work.errors) if group.examples), None)
        is_explained = last and last.state is ShardsState.FAILED and last.failures
        if blamed and outcome.cause is Cause.COMMAND and outcome.state is State.FAILED and not is_explained:
            brief = dataclasses.replace(blamed.examples[0], message="", times=1) if blamed.fate is Fate.RAISED else None
            outcome = outcome.adding(f"; before that, {task_text.sentence(blamed, brief or blamed.examples[0])}")
        return dataclasses.replace(outcome, detail="\n".join(filter(None, [outcome.detail.rstrip(), *lines])))

    def last_warnings(self, sample: DaskSample | None) -> list[Note]:
        """For a command that has succeeded."""
        if self.settings.serves_notebook or not sample:
            return []
        in_stage = f"stage {self.stage}: " if self.stage else ""
        if not sample.seen and not self._has_shards:
            unused = "the scheduler never ran a task, so the script probably made its own cluster"
            return [warning("unused cluster", f"{in_stage}{unused}: {OWN_CLUSTER_HINT}")]
        if self.work and self.work.failed:
            failed = f"{in_stage}{text.count(self.work.failed, 'task')} failed, though the command succeeded"
            return [warning(f"{in_stage}failed tasks", f"{failed}: `curator-cluster tasks --errors` lists them.")]
        return []
