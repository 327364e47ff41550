"""When the job's time limit is near, and when the job must end so that there is still time to requeue it."""

from __future__ import annotations

import enum

from curator_cluster import text
from curator_cluster.coordinator.rules.actions import CheckDeadline
from curator_cluster.machine.placement import Placement
from curator_cluster.protocol import timeouts
from curator_cluster.protocol.messages import Note, warning
from curator_cluster.protocol.reports import NoteKind
from curator_cluster.settings import Settings


class Moment(enum.Enum):
    WARNING = enum.auto()
    END = enum.auto()


class TimeLimit:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self.settings, self.placement = settings, placement
        self.deadline = settings.deadline or placement.deadline
        self.is_near = False
        # Slurm's moves when the limit is raised or the job suspended, so it is asked again before we act on it.
        self._is_sure = bool(settings.deadline) or placement.platform != "slurm"
        self._is_checking = False

    def check(self, now: float) -> list[Note | CheckDeadline | Moment]:
        warn_before = self.settings.warn_before
        if not warn_before or (not self.deadline and self.placement.deadline):  # in the latter case it has been lifted
            return []
        if not self.deadline:
            unknown = "--warn-before has no effect: the job's time limit is unknown. Give --deadline."
            return [warning("deadline", unknown)]
        left = self.deadline - now
        found: list[Note | CheckDeadline | Moment] = []
        if left <= warn_before and not self._is_sure:
            was_checking, self._is_checking = self._is_checking, True
            return [] if was_checking else [CheckDeadline()]
        if left <= warn_before and not self.is_near:
            self.is_near = True
            found += [Note(NoteKind.INFO, f"the time limit is {text.duration(max(0, left))} away"), Moment.WARNING]
        if left <= min(self.settings.grace_period + timeouts.TIME_TO_STOP, warn_before / 2):
            found.append(Moment.END)
        return found

    def checked(self, deadline: int | None, now: float) -> list[Note]:
        self._is_sure, self._is_checking, self.deadline = deadline == self.deadline, False, deadline
        if not deadline or self._is_sure:
            return []
        return [Note(NoteKind.INFO, f"the time limit has moved, and is {text.duration(max(0, deadline - now))} away")]
