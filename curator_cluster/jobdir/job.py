"""The job directory: where each file lies, and how to find a job again. See docs/job-directory.md."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from curator_cluster import files, records, text
from curator_cluster.errors import BadInput, Outcome
from curator_cluster.files import Json
from curator_cluster.jobdir.state import JobRecord, JobState
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings, resolve

FORMAT = 1
INSIDE = "CURATOR_CLUSTER_JOB"  # set for the command: the attempt directory of the job that it runs in
STALE_AFTER = 90  # seconds without a new state.json; NFS may show an old one for 60


@dataclass(frozen=True)
class Attempt:
    """The files of one cluster. No other attempt reads or writes them."""

    directory: Path

    @property
    def state(self) -> Path:
        return self.directory / "state.json"

    @property
    def marker(self) -> Path:
        return self.directory / "done.json"

    @property
    def key(self) -> Path:
        return self.directory / "key.pem"

    @property
    def token(self) -> Path:
        return self.directory / "token"

    @property
    def samples(self) -> Path:
        return self.directory / "samples.jsonl"

    @property
    def scheduler_file(self) -> Path:
        return self.directory / "scheduler.json"

    @property
    def client_preload(self) -> Path:
        return self.directory / "curator_cluster_preload.py"

    @property
    def cut_short(self) -> Path:
        return self.directory / "cut_short"

    def exit_note(self, rank: int) -> Path:
        """A node that ends while the job is starting leaves its outcome here. Slurm's epilog leaves it empty."""
        return self.directory / f"exited_{rank}"

    def exit_notes(self) -> dict[int, Outcome | None]:
        names = []
        with contextlib.suppress(OSError):
            names = os.listdir(self.directory)
        ranks = [int(found[1]) for name in names if (found := re.fullmatch(r"exited_(\d+)", name))]
        return {rank: outcome_of(files.read_json(self.exit_note(rank))) for rank in ranks}

    def read_state(self) -> JobState:
        return records.from_json(JobState, files.read_json(self.state))


@dataclass(frozen=True)
class Layout:
    job_dir: Path
    log_dir: Path
    profiles_dir: Path
    scheduler_file: Path
    scheduler_log: Path
    done_marker: Path
    attempt: Attempt

    @classmethod
    def of(cls, settings: Settings, placement: Placement, start: Path | None = None) -> Layout:
        """`start` is where the entrypoint starts, if that is not the current directory."""

        def path(given: str | None, default: Path) -> Path:
            return absolute(os.path.join(start or "", os.path.expanduser(given))) if given else default

        job_dir = absolute(settings.base_job_dir) / (placement.directory or placement.job_id)
        if settings.log_dir and "base_job_dir" not in settings.origins:
            logs = absolute(settings.log_dir)  # perhaps the only folder that the container can write
            job_dir = logs.parent if logs.name == "logs" else logs
        job_dir = path(settings.job_dir, job_dir)
        log_dir = path(settings.log_dir, job_dir / "logs")
        return cls(
            job_dir,
            log_dir,
            path(settings.profiles_dir, job_dir / "profiles"),
            path(settings.scheduler_file, log_dir / "scheduler.json"),
            path(settings.scheduler_log, log_dir / "scheduler.log"),
            path(settings.done_marker, log_dir / "done.txt"),
            Attempt(log_dir / "attempts" / placement.attempt),
        )

    def worker_log(self, rank: int) -> Path:
        return self.log_dir / f"worker_{rank}-0.log"  # NeMo Curator's name: node id, then task id

    def paths(self) -> dict[str, Path]:
        """By the name of the setting behind each."""
        return {name: path for name, path in vars(self).items() if isinstance(path, Path)}


def absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def marker_of(outcome: Outcome, job_id: str, attempt: str, writer: str) -> Json:
    origin = {"job_id": job_id, "attempt": attempt, "written_by": writer, "finished": time.time()}
    verdict = records.to_json(outcome)
    del verdict["cause"]
    return {"format": FORMAT, **verdict, **origin}


def outcome_of(marker: Json) -> Outcome | None:
    try:
        return records.from_json(Outcome, marker)
    except ValueError:
        return None


@dataclass(frozen=True)
class Job:
    """A job as seen from outside."""

    directory: Path
    pinned: Attempt | None = None

    @property
    def record(self) -> JobRecord:
        """What `submit` noted: the platform, and how to ask it about this job."""
        return cast(JobRecord, files.read_json(self.directory / "job.json"))

    def save(self, record: JobRecord) -> None:
        files.publish_json(self.directory / "job.json", {"format": FORMAT, **self.record, **record})

    @property
    def output(self) -> Path:
        return self.directory / "output.log"

    @property
    def log_dir(self) -> Path:
        if self.pinned:
            return self.pinned.directory.parent.parent
        if (self.directory / "attempts").is_dir():
            return self.directory
        return self.directory / str(self.record.get("log_dir", "logs"))

    def attempt(self) -> Attempt | None:
        """The newest one."""
        if self.pinned:
            return self.pinned
        folder = self.log_dir / "attempts"
        attempts = [Attempt(path) for path in folder.iterdir()] if files.is_listed(folder) else []
        started = {a: self._started(a) for a in attempts}
        return max(filter(started.__getitem__, attempts), key=started.__getitem__, default=None)

    def state(self) -> JobState:
        attempt = self.attempt()
        return attempt.read_state() if attempt else JobState()

    def marker(self) -> Json:
        attempt = self.attempt()
        own = files.read_json(attempt.marker) if attempt and files.is_listed(attempt.marker) else {}
        return own or self.record.get("marker") or {}  # the latter from a platform that shares no files

    def ids(self) -> set[str]:
        state, record = self.state(), self.record
        known = [state.job_id, state.attempt, *state.aliases, record.get("id")]
        return {str(name) for name in (*known, record.get("name")) if name}

    def created(self) -> float:
        return float(self.record.get("submitted") or self.state().started or 0)

    def exists(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.record) or (self.log_dir / "attempts").is_dir()
        return False

    @staticmethod
    def _started(attempt: Attempt) -> float:
        if not files.is_listed(attempt.state):
            return float(files.read_json(attempt.marker).get("finished", 0))
        return float(files.read_json(attempt.state).get("started", 0))


def jobs_here(environ: Mapping[str, str]) -> list[Job]:
    """Newest first."""
    bases = dict.fromkeys(map(absolute, (resolve({}, environ).base_job_dir, "curator-jobs", "nemo-curator-jobs")))
    found = [Job(path) for base in bases if base.is_dir() for path in base.iterdir()]
    return sorted(filter(Job.exists, found), key=Job.created, reverse=True)


def find(name: str | None, environ: Mapping[str, str]) -> Job:
    if not name and environ.get(INSIDE):
        return Job(Path(environ.get("JOB_DIR", "")), Attempt(Path(environ[INSIDE])))
    if name and (job := _at(absolute(name))):
        return job
    if not name and (given := resolve({}, environ).job_dir) and (job := _at(absolute(given))):
        return job
    jobs = jobs_here(environ)
    if name:
        matches = [j for j in jobs if j.directory.name == name] or [j for j in jobs if name in j.ids()]
    else:
        matches = jobs[:1]
    if len(matches) == 1:
        return matches[0]
    listed = text.some(job.directory.name for job in matches or jobs)
    if matches:
        raise BadInput(f"{name!r} fits several jobs: name one of {listed}.")
    if jobs:
        raise BadInput(f"there is no job {name!r}: give a job directory, a scheduler file or one of {listed}.")
    raise BadInput(
        f"there is no job {f'{name!r} ' if name else ''}here: give a job directory or a scheduler file, "
        "or set BASE_JOB_DIR to where the jobs are."
    )


def _at(path: Path) -> Job | None:
    """The job that a directory or a scheduler file belongs to."""
    if path.is_dir():
        folders = [path.parent, path] if path.name == "logs" else [path]
    else:
        named = files.read_json(path).get("job_dir")
        # The file may be gone with its job, and the path in it may be a container's.
        beside = [path.parent.parent, path.parent] if path.suffix == ".json" else []
        folders = [Path(named), *beside] if named else beside
    return next((job for job in map(Job, folders) if job.exists()), None)
