"""Reads the files of an attempt. Each is read by itself, so a damaged one hides no other."""

from __future__ import annotations

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import files, records
from curator_cluster.errors import Outcome
from curator_cluster.files import Json
from curator_cluster.jobdir.job import Attempt, JobDirectory, outcome_of
from curator_cluster.jobdir.state import AttemptSnapshot, Phase

CLOCK_SKEW = 60  # seconds by which the times that a node writes may be behind another machine's
SLURM_ATTEMPT = re.compile(r"(?P<job>\d+)\.(?P<restart>\d+)\.(?P<step>\d+|shell\d+)", re.ASCII)


@dataclass(frozen=True)
class Marker:
    outcome: Outcome
    finished: float | None = None

    @classmethod
    def of(cls, content: Json) -> Marker | None:
        outcome, finished = outcome_of(content), content.get("finished")
        finished = finished if isinstance(finished, int | float) else None
        return cls(outcome, finished) if outcome else None


@dataclass(frozen=True)
class AttemptFiles:
    job: JobDirectory
    attempt: Attempt
    snapshot: AttemptSnapshot  # empty if rank 0 wrote none
    marker: Marker | None = None
    seen: float = 0  # its last sign of life
    damage: tuple[str, ...] = ()
    job_id: str = ""
    restart: int = 0
    step: str = ""  # empty if it did not run on Slurm

    @property
    def name(self) -> str:
        return self.attempt.directory.name

    @property
    def log_dir(self) -> Path:
        return self.attempt.log_dir

    @property
    def element(self) -> str | None:
        """The attempt's name in a Slurm array, as in 4711_3."""
        return self.snapshot.aliases[0] if self.step and self.snapshot.aliases else None

    @property
    def label(self) -> str:
        """What names its job alone, like `SlurmJob.label`."""
        return self.element or self.job_id

    @property
    def started(self) -> float:
        return self.snapshot.started or self.seen

    def is_of(self, submitted: float | None) -> bool:
        """Whether it belongs to the job that `submit` made at that time. None stands for any job."""
        if submitted and self.snapshot.submitted:
            return self.snapshot.submitted == submitted
        return not submitted or self.started > submitted - CLOCK_SKEW  # not every attempt has noted its job

    @property
    def is_over(self) -> bool:
        """Whether its files will never change again."""
        return bool(self.marker) and self.snapshot.phase is Phase.ENDED


def read(job: JobDirectory, attempt: Attempt) -> AttemptFiles | None:
    """None if it has neither a state nor a marker, as in its first moment."""
    names, damage = files.names_in(attempt.directory), []
    if attempt.state.name not in names and attempt.marker.name not in names:
        return None

    def load(path: Path) -> Json:
        try:
            return files.load_json(path) if path.name in names else {}
        except files.Damaged as error:
            damage.append(str(error))
            return {}

    content = load(attempt.marker)  # first, so that the state is no older than the marker
    snapshot = records.from_json(AttemptSnapshot, load(attempt.state))
    marker = Marker.of(content)
    shown = attempt.log_dir / snapshot.done_marker
    if not marker and files.is_listed(shown):
        content = files.read_json(shown)
        marker = Marker.of(content) if content.get("attempt") == attempt.directory.name else None
    seen = snapshot.updated or (marker and marker.finished) or _changed(attempt)
    on_slurm = SLURM_ATTEMPT.fullmatch(attempt.directory.name)
    if on_slurm and snapshot.platform in ("slurm", ""):
        job_id, restart, step = on_slurm["job"], int(on_slurm["restart"]), on_slurm["step"]
    else:
        job_id, restart, step = snapshot.job_id or attempt.directory.name, 0, ""
    return AttemptFiles(job, attempt, snapshot, marker, seen, tuple(damage), job_id, restart, step)


def _changed(attempt: Attempt) -> float:
    for path in (attempt.state, attempt.marker):
        with contextlib.suppress(OSError):
            return os.stat(path).st_mtime
    return time.time()  # a file system that fails now says nothing about the job
