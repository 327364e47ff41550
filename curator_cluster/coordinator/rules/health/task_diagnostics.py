"""Prints what one stage's tasks are doing: progress, the first failures, and stalls."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import Say
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.health.progress import Progress, ShardProgress
from curator_cluster.coordinator.rules.health.shard_calls import ShardCalls
from curator_cluster.coordinator.rules.health.stalls import OWN_CLUSTER_HINT, Stalls
from curator_cluster.errors import Outcome
from curator_cluster.protocol.messages import Note, warning
from curator_cluster.protocol.reports import ClusterSample, NoteKind
from curator_cluster.protocol.work import Fate, Shards, ShardsState, Work
from curator_cluster.render import task_text

MAX_ANNOUNCED = 20  # kinds of error


class TaskDiagnostics:
    def __init__(self, job: JobContext, shards: ShardCalls, stage: str = "") -> None:
        self.job, self.out, self.shards, self.stage = job, job.out, shards, stage
        self.work: Work | None = None
        self.work_when_stopped: Work | None = None
        self.unfinished = 0
        self._has_shards = False
        self._progress = Progress(job.settings.progress, job.clock)
        self._stalls = Stalls(job.settings, job.clock, job.roster)
        self._shard_progress: dict[str, ShardProgress] = {}  # of the calls that run, by output
        self._announced: set[tuple[str, str, str]] = set()

    def workers_replaced(self) -> None:
        self._stalls = Stalls(self.job.settings, self.job.clock, self.job.roster)

    def shards_reported(self, shards: Shards) -> None:
        progress = self._shard_progress.pop(shards.output, None)
        if shards.state is ShardsState.RUNNING:
            progress = progress or ShardProgress(self.job.settings.progress, self.job.clock)
            progress.shards, self._shard_progress[shards.output] = shards, progress
        self._has_shards = True
        self.shards.reported(shards)

    def sampled(self, work: Work | None) -> None:
        if not work:
            return
        # Dask drops what is left once the command has gone, so only what finishes may lower the count.
        finished = work.done + work.failed - (self.work.done + self.work.failed if self.work else 0)
        self.work, self.unfinished = work, work.pending or max(0, self.unfinished - finished)
        if not self.job.is_ending:  # else the verdict has it
            self._announce(work)

    def _announce(self, work: Work) -> None:
        """The first task to fail in each way, and a disk that is full."""
        for line in task_text.full_disks(work, self.job.roster.shown or []):
            self.out.note(warning(f"full disk: {line}", f"{line}."))
        for group in work.errors:
            is_in_the_notebook = self.job.settings.serves_notebook and group.fate is Fate.RAISED
            is_new = group.examples and group.name not in self._announced and len(self._announced) < MAX_ANNOUNCED
            if is_new and not is_in_the_notebook:
                self._announced.add(group.name)
                self.out.note(Note(NoteKind.TASK_ERROR, task_text.sentence(group, group.examples[0])))

    def check(self, sample: ClusterSample | None) -> Outcome | None:
        """Returns why the job must end, if it must. `sample` is None if the last one says nothing about now."""
        failure = None
        for found in self._stalls.check(sample, self.work) if sample and self.work else ():
            if isinstance(found, Outcome):
                failure = failure or found
            elif isinstance(found, Note):
                self.out.note(found)
            else:
                self.out.add(found)
        work = self.work if sample else None
        of_tasks = self._progress.line(work)
        lines = [progress.line(work) for progress in self._shard_progress.values()] or [of_tasks]
        self.out.add(*(Say(line) for line in lines if line))
        return failure

    def end_overdue_tasks(self) -> None:
        """All that is checked while the workers are being replaced."""
        if self.work:
            self.out.add(*self._stalls.overdue(self.work))

    def note_running_tasks(self) -> None:
        """The workers are about to close."""
        self.work_when_stopped = None if not self.work or self._is_outdated(self.work) else self.work

    def _is_outdated(self, work: Work) -> bool:
        """Whether it shows shards as running that `map_shards` has since waited for."""
        last = self.shards.last
        if not last or last.state not in (ShardsState.FINISHED, ShardsState.OUT_OF_TIME):
            return False
        # A task that Dask has forgotten has only its key left.
        return any(task.function.partition("-")[0] == last.function for task in work.oldest)

    def warn_at_success(self, sample: ClusterSample | None) -> None:
        if self.job.settings.serves_notebook or not sample:
            return
        in_stage = f"stage {self.stage}: " if self.stage else ""
        if sample.ray and not sample.seen:
            unused = "no script connected to the job's Ray cluster: call ray.init() with no address"
            self.out.note(warning("unused cluster", f"{in_stage}{unused}."))
        elif not sample.seen and not self._has_shards:
            unused = "the scheduler never ran a task, so the script probably made its own cluster"
            self.out.note(warning("unused cluster", f"{in_stage}{unused}: {OWN_CLUSTER_HINT}"))
        elif self.work and self.work.failed:
            failed = f"{in_stage}{text.count(self.work.failed, 'task')} failed, though the command succeeded"
            self.out.note(warning(f"{in_stage}failed tasks", f"{failed}: `curator-cluster tasks --errors` lists them."))
