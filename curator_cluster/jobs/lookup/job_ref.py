"""A reference to one job, and the attempts on disk that belong to it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files
from curator_cluster.jobdir import attempts, job_output
from curator_cluster.jobdir.attempts import SLURM_ATTEMPT, AttemptFiles
from curator_cluster.jobdir.job import Attempt, JobDirectory
from curator_cluster.jobdir.state import JobRecord, slurm_ids
from curator_cluster.jobs.status.facts import Scope
from curator_cluster.slurm.queue import SlurmJob

USUAL_BASES = ("curator-jobs", "nemo-curator-jobs")
SLURM_NAME = re.compile(r"(?P<job>\d+(_\d+)?)(\.(?P<step>\d+))?", re.ASCII)  # 4711, 4711_3 or 4711.1


class Listings:
    """The directories that are named after a Slurm job. Each folder is listed once, however many jobs ask."""

    def __init__(self) -> None:
        self._by_base: dict[Path, dict[str, list[Path]]] = {}

    def by_id(self, base: Path) -> dict[str, list[Path]]:
        if base not in self._by_base:
            self._by_base[base] = {}
            for name in files.names_in(base):
                if named := SLURM_NAME.fullmatch(name):
                    self._by_base[base].setdefault(named["job"], []).append(base / name)
        return self._by_base[base]


@dataclass
class JobRef:
    """A job, an array, or one step. It stays the same job, whatever later happens in its directory."""

    name: str
    job: JobDirectory  # it need not exist yet
    scope: Scope
    job_id: str | None = None  # None for one that `submit` made, whose job.json has the id
    submitted: float | None = None  # tells that job from a later one in the same directory
    is_on_slurm: bool = False
    is_named_by_id: bool = False  # then it is the job that has this id now, whatever older one had its directory
    step: str | None = None
    attempt: Attempt | None = None  # the only one that counts
    bases: Sequence[Path] = ()  # where its other steps and elements would have their directories
    created: float = 0
    damage: str = ""  # why job.json could not be read, so that the job is known by its attempts alone
    _directories: set[Path] = field(default_factory=set)  # further ones in which it was found
    _strangers: set[Path] = field(default_factory=set)
    _over: dict[Attempt, AttemptFiles] = field(default_factory=dict)  # these need not be read again

    @classmethod
    def of_submitted(cls, job: JobDirectory, when: float) -> JobRef:
        """The job that `submit` put there at this time."""
        return cls(job.directory.name, job, Scope.SUBMITTED, submitted=when, created=when)

    @classmethod
    def of_directory(cls, job: JobDirectory, inside: str | None = None) -> JobRef:
        """The newest job there. `inside` is the Slurm job that we run in."""
        ref = cls(job.directory.name, job, Scope.SUBMITTED)
        found = ref.read(job)
        newest = found[-1] if found else None
        try:
            record = job.read_record()
        except files.Damaged as damage:
            if not newest:
                ref.created = changed(job.directory)
                return ref
            record, ref.damage = {}, str(damage)
        if "submitted" in record:
            is_anothers = newest and record.get("id") and newest.job_id not in slurm_ids(record)
            if not (newest and is_anothers and newest.started > record["submitted"]):
                ref.submitted = ref.created = record["submitted"]
                return ref

        # In its first moment, an attempt has only its directory's name.
        unread = [] if newest else job.attempts()
        named = [SLURM_ATTEMPT.fullmatch(attempt.directory.name) for attempt in unread]
        early = next(filter(None, named), None)
        ref.scope = Scope.CLUSTER
        ref.job_id = newest.label if newest else early and early["job"]
        own = [attempt for attempt in found if ref.owns(attempt)]
        ref.created = own[0].started if own else changed(job.directory)
        ref.is_on_slurm = bool(newest.step if newest else early)
        if not ref.is_on_slurm:
            return ref
        if newest and newest.element and job.directory.name.partition(".")[0] == newest.job_id:
            ref.name = job.directory.name.replace(newest.job_id, newest.element, 1)
        is_later_step = bool(own) and all(attempt.step.isdecimal() and attempt.step != "0" for attempt in own)
        is_inside = inside == (newest.job_id if newest else ref.job_id)
        if not is_later_step and not is_inside:
            ref.scope, ref.bases = Scope.ALLOCATION, [job.directory.parent]
        return ref

    def read_record(self) -> JobRecord:
        """Raises `files.Damaged`. If `submit` has used the directory again, this follows the job's files."""
        if self.scope is not Scope.SUBMITTED:
            return {}
        record = self.job.read_record()
        if self.submitted and record.get("submitted") != self.submitted:
            for earlier in map(JobDirectory, self.job.directory.glob("earlier-*")):
                if files.read_json(earlier.record).get("submitted") == self.submitted:
                    self.job, self._over = earlier, {}
                    return earlier.read_record()
        return record

    def find_id(self) -> str:
        with contextlib.suppress(files.Damaged):
            return self.read_record().get("id") or self.job_id or self.name
        return self.name

    def include(self, directories: Iterable[Path]) -> None:
        self._directories.update(directories)

    def owns(self, attempt: AttemptFiles) -> bool:
        is_ours = self.job_id in (None, attempt.job_id, attempt.element, (attempt.element or "").partition("_")[0])
        return is_ours and self.step in (None, attempt.step)

    def without(self, older: Sequence[AttemptFiles], found: Sequence[AttemptFiles]) -> list[AttemptFiles]:
        """`older` are of another job with this id. Ours may yet take their names, so they are read anew each time."""
        for one in older:
            self._over.pop(one.attempt, None)
        return [one for one in found if one not in older]

    def read(self, job: JobDirectory) -> list[AttemptFiles]:
        """Every attempt in one directory, oldest first."""
        found, own = [], [self.attempt] if self.attempt else job.attempts()
        for attempt in own:
            if read := self._over.get(attempt) or attempts.read(job, attempt):
                found.append(read)
                if read.is_over:
                    self._over[attempt] = read
        return sorted(found, key=lambda attempt: attempt.started)

    def find_attempts(self, listed: Sequence[SlurmJob], listings: Listings, *, search: bool) -> list[AttemptFiles]:
        """Oldest first. `listed` is what Slurm says of the job. With `search`, its output is read for more."""
        ids = {job.id for job in listed}
        found: dict[str, AttemptFiles] = {}
        visited: set[Path] = set()

        def visit(directories: Iterable[Path]) -> None:
            for directory in sorted(set(directories) - visited - self._strangers):
                visited.add(directory)
                there = self.read(JobDirectory(directory))
                own = [one for one in there if self.owns(one) or (one.job_id in ids and self.step in (None, one.step))]
                found.update({one.name: one for one in own if one.name not in found})
                if own:
                    self._directories.add(directory)
                elif there and directory != self.job.directory:
                    self._strangers.add(directory)

        visit([self.job.directory])
        visit(set(self._directories))
        if self.bases and self.job_id:
            workdirs = {Path(job.workdir, name) for job in listed if job.workdir for name in USUAL_BASES}
            by_ids = [listings.by_id(base) for base in {*self.bases, *workdirs}]
            own_ids = {self.job_id, *ids, *(attempt.job_id for attempt in found.values())}
            visit(path for by_id in by_ids for job_id in own_ids for path in by_id.get(job_id, ()))
            # An element's directory has its own id, which is never below the array's.
            labels = [job.element for job in listed] + [attempt.element or "" for attempt in found.values()]
            if not labels or any(label.startswith(f"{self.job_id}_") for label in labels):
                lowest = int(self.job_id.partition("_")[0])
                later = (paths for by_id in by_ids for job_id, paths in by_id.items() if int(job_id) >= lowest)
                visit(path for paths in later for path in paths)
            if search:
                placed = {attempt.job_id for attempt in found.values()} if len(listed) > 1 else set()
                outputs = [path for job in listed if job.host and job.id not in placed for path in job.outputs()]
                visit(job_dir_of(log_dir) for output in outputs for log_dir in job_output.log_dirs_in(output))
        return sorted(found.values(), key=lambda attempt: (attempt.restart, attempt.started))


def job_dir_of(log_dir: Path) -> Path:
    return log_dir.parent if log_dir.name == "logs" else log_dir


def changed(directory: Path) -> float:
    """No job in it was made later than this."""
    with contextlib.suppress(OSError):
        status = os.stat(directory)
        return max(status.st_mtime, status.st_ctime)
    return 0
