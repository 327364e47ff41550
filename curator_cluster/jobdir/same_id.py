"""The other attempts in LOGDIR that have this job's id: earlier ones, one that replaces ours, and an older job's.

An id alone proves nothing. A Slurm that is made anew counts from 1 again, and on this machine the id is the name of
the job's directory, which a job file may fix.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from curator_cluster import files
from curator_cluster.jobdir import attempts
from curator_cluster.jobdir.attempts import SLURM_ATTEMPT, AttemptFiles
from curator_cluster.jobdir.job import JobDirectory, Layout
from curator_cluster.machine.placement import Placement, new_id


class AttemptsWithOurId:
    """The other attempts that have one attempt's job id. Every method may block."""

    def __init__(self, layout: Layout, placement: Placement) -> None:
        self.layout, self.placement = layout, placement
        self._slurm_name = SLURM_ATTEMPT.fullmatch(layout.attempt.directory.name)
        self._began = time.time()
        self._looked = float("-inf")
        self._is_replaced = False

    def submitted(self) -> float | None:
        """When `submit` made this job, which tells it from any other."""
        with contextlib.suppress(files.Damaged):
            return JobDirectory(self.layout.job_dir).read_record().get("submitted")
        return None

    def is_replaced(self, unless_asked_within: float = 0) -> bool:
        """Whether Slurm has requeued the job, and the next attempt has begun."""
        if self._slurm_name and not self._is_replaced and time.monotonic() - self._looked >= unless_asked_within:
            self._looked, job = time.monotonic(), JobDirectory(self.layout.log_dir)
            later = [one for one in job.attempts() if self._is_later_restart(one.directory.name)]
            self._is_replaced |= any(self._has_begun_after_us(attempt.read_state().started) for attempt in later)
        return self._is_replaced

    def finished_stages(self) -> set[str]:
        """Call `set_older_job_aside` first."""
        submitted = self.submitted()
        ours = [one.snapshot for one in _with_id(self.layout.log_dir, self.placement.job_id) if one.is_of(submitted)]
        return {stage.name for state in ours for stage in state.stages if stage.has_succeeded}

    def set_older_job_aside(self) -> None:
        """For rank 0. Slurm starts no attempt twice and none out of order: either shows an older job."""
        submitted, found = self.submitted(), _with_id(self.layout.log_dir, self.placement.job_id)
        before_us = [one for one in found if not self._has_begun_after_us(one.started)]
        is_id_used_again = self._slurm_name and any(
            one.name == self.placement.attempt or self._is_later_restart(one.name) for one in before_us
        )
        _set_aside([one for one in before_us if is_id_used_again or not one.is_of(submitted)])

    def _is_later_restart(self, name: str) -> bool:
        ours, other = self._slurm_name, SLURM_ATTEMPT.fullmatch(name)
        return bool(ours and other and other["job"] == ours["job"] and int(other["restart"]) > int(ours["restart"]))

    def _has_begun_after_us(self, started: float | None) -> bool:
        """Our start is Slurm's, where that is known: a node that is cut off may start its container much later."""
        return bool(started and started >= min(self._began, self.placement.billed_since or self._began))


def clear_id(log_dir: Path, job_id: str, submitted: float) -> None:
    """For `submit`, once the job has its id. Should its nodes never start, no old marker can pass for theirs."""
    _set_aside([one for one in _with_id(log_dir, job_id) if not one.is_of(submitted)])


def _with_id(log_dir: Path, job_id: str) -> list[AttemptFiles]:
    job = JobDirectory(log_dir)
    named = [
        one for one in job.attempts() if one.directory.name == job_id or one.directory.name.startswith(f"{job_id}.")
    ]
    return [found for attempt in named if (found := attempts.read(job, attempt)) and found.job_id == job_id]


def _set_aside(older: list[AttemptFiles]) -> None:
    """Moves only the files that tell how an attempt went. Nodes of this job may have left notes beside them already."""
    name = f"earlier-{new_id()}"
    for attempt in (one.attempt for one in older):
        target = attempt.log_dir / name / "attempts" / attempt.directory.name
        for path in (attempt.marker, attempt.state, attempt.samples, attempt.slurm_ending):
            with contextlib.suppress(OSError):
                target.mkdir(parents=True, exist_ok=True)
                path.rename(target / path.name)
