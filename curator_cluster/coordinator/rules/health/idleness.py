"""Decides when a job with no command ends: it is idle, a client has shut it down, or its lease has run out."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CheckNotebook
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.coordinator.rules.health.cluster_health import ClusterHealth

ASK_EVERY = 1  # seconds between two questions to JupyterLab


class Idleness:
    """Each check returns what ends the job, in words, or nothing."""

    def __init__(self, job: JobContext) -> None:
        self.job, self.clock = job, job.clock
        self.has_notebook: bool | None = None  # None until the job holds its cluster, and for a job with a command
        self._renewed = 0.0
        self._ask_at: float | None = 0.0  # None while JupyterLab is being asked

    def renew_lease(self) -> None:
        self._renewed = self.clock.age

    def check(self, health: ClusterHealth) -> str:
        lease = self.job.settings.lease
        if lease and self.clock.since(self._renewed) > lease:
            return f"{text.duration(lease)} of silence from the Python that made it"
        if self.has_notebook is False:
            return "a client's shutdown()" if health.is_closed else self._if_idle_for(health.idle)
        is_due = self._ask_at is not None and self.clock.age >= self._ask_at
        if self.has_notebook and is_due and self._if_idle_for(health.idle):
            self._ask_at = None
            self.job.out.add(CheckNotebook())
        return ""

    def notebook_checked(self, idle: float, health: ClusterHealth) -> str:
        self._ask_at = self.clock.age + ASK_EVERY
        return self._if_idle_for(min(idle, health.idle))

    def _if_idle_for(self, seconds: float) -> str:
        settings = self.job.settings
        if not settings.idle_timeout or seconds < settings.idle_timeout:
            return ""
        return f"{text.duration(settings.idle_timeout)} of idleness ({settings.named('idle_timeout')})"
