"""Judges the scheduler's samples: is the cluster stuck, or idle?"""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.errors import Outcome, cluster_failed, memory_advice
from curator_cluster.protocol.messages import warning
from curator_cluster.protocol.reports import ClusterSample

SCHEDULER_TIMEOUT = 10  # times the stall timeout: a large graph can block the scheduler for minutes
FRESH = 2.5  # seconds. Samples come each second, and an older one says nothing about now.


class ClusterHealth:
    def __init__(self, job: JobContext) -> None:
        self.job, self.clock = job, job.clock
        self.sample: ClusterSample | None = None
        self.last_progress: float | None = None
        self._sampled_at = self._idle = self._stalled = self._unmet = 0.0

    @property
    def unheard(self) -> float:
        return self.clock.since(self._sampled_at) if self.sample else 0

    @property
    def idle(self) -> float:
        """Only time between two idle samples counts: a scheduler that sends none is at work."""
        return self._idle if self.unheard <= FRESH else 0

    @property
    def is_closed(self) -> bool:
        return bool(self.sample and self.sample.closed)

    @property
    def fresh_sample(self) -> ClusterSample | None:
        return self.sample if self.unheard <= FRESH else None

    def forget_idleness(self) -> None:
        """Workers are starting, so the cluster cannot be blamed for having nothing to do."""
        self._idle = 0

    def sampled(self, sample: ClusterSample | None) -> None:
        before, gap = self.sample or ClusterSample(), self.unheard
        self.sample, self._sampled_at = sample, self.clock.age
        if sample is None:
            self._idle = 0
            return
        has_progressed = sample.done != before.done
        if has_progressed:
            self.last_progress = self.clock.now
        if has_progressed or sample.spilled != before.spilled:  # paused workers that still spill may recover
            self._stalled = 0
        is_working = has_progressed or sample.waiting or sample.running or (sample.busy and not sample.closed)
        self._idle = 0 if is_working or gap > FRESH else self._idle + gap

    def check(self) -> Outcome | None:
        sample, limit = self.sample, self.job.settings.stall_timeout
        if not sample or sample.closed:
            return None
        if self.unheard > max(SCHEDULER_TIMEOUT * limit, 10):
            return cluster_failed(
                f"the scheduler has not answered for {text.duration(self.unheard)}: submit smaller graphs, "
                f"or raise {self.job.settings.named('stall_timeout')}."
            )
        if self.unheard > FRESH:
            return None
        if sample.ray:
            return self._check_unmet(sample.ray.unmet, is_all_that_is_left=not sample.running)
        # With nothing waiting, a script may well do without workers.
        is_queueing = self.job.placement.is_scheduler_only and not sample.workers
        is_stuck = (sample.waiting or sample.running) and sample.paused == sample.workers and not is_queueing
        self._stalled = self._stalled + self.clock.step if is_stuck else 0
        if self._stalled <= limit:
            return None
        waited = self.job.settings.time_in_words("stall_timeout")
        if not sample.workers:
            return cluster_failed(f"all workers have been gone for {waited}: see the worker logs for why.")
        usual = "use smaller partitions, fewer workers or more memory"
        return cluster_failed(
            f"all workers have been paused for {waited}, with their memory near its limit of "
            f"{text.size(sample.memory_limit)}: {memory_advice(usual, cudf_spill=self.job.roster.has_cudf_spill)}."
        )

    def _check_unmet(self, needs: dict[str, float], *, is_all_that_is_left: bool) -> Outcome | None:
        """Ray lets such a task wait for ever. While others run, the script may yet cancel it, or a node may join."""
        settings = self.job.settings
        self._unmet = self._unmet + self.clock.step if needs else 0
        self._stalled = self._stalled + self.clock.step if needs and is_all_that_is_left else 0
        if self._unmet <= settings.stall_timeout:
            return None
        reason = (
            f"a task or an actor has waited {settings.time_in_words('stall_timeout')} for {text.resources(needs)}, and "
            "no node has that much: ask the platform for it, set --resources, or let the task ask for less."
        )
        if self._stalled > settings.stall_timeout and not settings.serves_notebook:
            return cluster_failed(reason)
        self.job.out.note(warning(f"unmet {text.resources(needs)}", reason))
        return None
