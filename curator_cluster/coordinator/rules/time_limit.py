"""Decides when to warn of the time limit, and when to end the job so that there is still time to requeue it."""

from __future__ import annotations

import math

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CheckDeadline
from curator_cluster.coordinator.rules.context import JobContext
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import warning

LAST_REQUEST = 60  # seconds before the time limit, after which no node is asked for


class TimeLimit:
    def __init__(self, job: JobContext) -> None:
        self.settings, self.placement, self.clock, self.out = job.job_settings, job.placement, job.clock, job.out
        self.deadline = self.settings.deadline or self.placement.deadline
        self.is_near = False
        # Slurm's moves when the limit is raised or the job suspended, so it is asked again before we act on it.
        self._is_sure = bool(self.settings.deadline) or self.placement.platform != "slurm"
        self._is_checking = False

    @property
    def _left(self) -> float:
        return self.deadline - self.clock.now if self.deadline else math.inf

    @property
    def is_too_late_to_grow(self) -> bool:
        return self.is_near or self._left < LAST_REQUEST

    @property
    def has_passed(self) -> bool:
        return self._left <= timeouts.PING  # the clock moves only with a tick

    @property
    def must_end(self) -> bool:
        needed = min(self.settings.grace_period + timeouts.TIME_TO_STOP, (self.settings.warn_before or 0) / 2)
        return self.is_near and self._left <= needed

    def has_just_come_near(self) -> bool:
        warn_before = self.settings.warn_before
        if warn_before and not (self.deadline or self.placement.deadline):
            unknown = "--warn-before has no effect: the job's time limit is unknown. Give --deadline."
            self.out.note(warning("deadline", unknown))
        if self.is_near or not warn_before or self._left > warn_before:
            return False
        if self._is_sure:
            self.is_near = True
            self.out.info(f"the time limit is {text.duration(max(0, self._left))} away")
        elif not self._is_checking:
            self._is_checking = True
            self.out.add(CheckDeadline())
        return self.is_near

    def checked(self, deadline: int | None) -> None:
        self._is_sure, self._is_checking, self.deadline = deadline == self.deadline, False, deadline
        if deadline and not self._is_sure:
            self.out.info(f"the time limit has moved, and is {text.duration(max(0, self._left))} away")
