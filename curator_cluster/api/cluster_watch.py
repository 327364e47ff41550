"""Follows a `Cluster`'s job for its owner, who sees none of the job's output: its events, and why it has ended."""

from __future__ import annotations

import logging
import threading

from curator_cluster import text
from curator_cluster.api.job import Job
from curator_cluster.errors import Outcome, Problem, State
from curator_cluster.jobdir import attempts
from curator_cluster.jobdir.attempts import AttemptFiles
from curator_cluster.render import cluster_text

WARNING = "warning: "
REQUEUED = Outcome(State.INTERRUPTED, 143, "Slurm has requeued its job, as at preemption.")


class ClusterWatch:
    """Any thread may use it."""

    def __init__(self, job: Job, live: AttemptFiles, log_level: float) -> None:
        self.job, self.live, self.log_level = job, live, log_level
        self.events: list[tuple[float, str]] = []
        self.ending: Problem | None = None
        self._lock = threading.Lock()

    def look(self, *, is_connected: bool) -> Problem | None:
        """Returns why the cluster has ended, if it has. The platform is asked only if there is a sign of that."""
        with self._lock:
            if not self.ending:
                self.live = attempts.read(self.live.job, self.live.attempt) or self.live
                self._log_events()
                self.ending = self._find_ending() if self.live.marker or not is_connected else None
                if self.ending and self.log_level <= logging.ERROR:
                    text.say(str(self.ending))
            return self.ending

    def _log_events(self) -> None:
        since = self.events[-1][0] if self.events else 0
        for when, event in (note for note in self.live.snapshot.notes if note[0] > since):
            self.events.append((when, event))
            level = logging.WARNING if event.startswith(WARNING) else logging.INFO
            if level >= self.log_level:
                text.say(event)

    def _find_ending(self) -> Problem | None:
        status, live = self.job.status(), self.live
        own = status.attempts.get(live.name, status)
        outcome = status.outcome or own.outcome or (live.marker.outcome if live.marker else None)
        if status.facts.platform.restarts > live.restart:
            outcome = REQUEUED
        if not outcome:
            return None
        return Problem(cluster_text.has_ended(outcome, is_in_slurm_job=bool(live.step)), outcome.detail)
