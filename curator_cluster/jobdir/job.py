"""The job directory: where each file lies. See docs/job-directory.md."""

from __future__ import annotations

import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from curator_cluster import files, records
from curator_cluster.errors import Outcome
from curator_cluster.files import Json
from curator_cluster.jobdir.state import AttemptSnapshot, JobRecord
from curator_cluster.machine.placement import Placement
from curator_cluster.settings import Settings

FORMAT = 1
INSIDE = "CURATOR_CLUSTER_JOB"  # set for the command: the attempt directory of the job that it runs in
SLURM_ENDING = "slurm.json"  # Slurm's last word on the job, kept by whoever first heard it
LATER_SLURM_ENDING = "slurm-{}.json"  # the same for a later allocation, by its id
STALE_AFTER = 90  # seconds without a new state.json; NFS may show an old one for 60


@dataclass(frozen=True)
class Attempt:
    """The files of one cluster. No other attempt reads or writes them."""

    directory: Path

    @property
    def log_dir(self) -> Path:
        return self.directory.parent.parent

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
    def tls_preload(self) -> Path:
        return self.directory / "curator_cluster_tls.py"

    @property
    def client_preloads(self) -> dict[str, Path]:
        """The preloads' paths, by the file in engines/dask that each is a copy of."""
        return {
            "client/script_preload.py": self.directory / "curator_cluster_preload.py",
            "client/direct_gather.py": self.directory / "curator_cluster_gather.py",
            "patches/quick_tls.py": self.tls_preload,
        }

    @property
    def cut_short(self) -> Path:
        return self.directory / "cut_short"

    @property
    def slurm_ending(self) -> Path:
        return self.directory / SLURM_ENDING

    @property
    def code(self) -> Path:
        """The private folder for the code that the nodes are held to."""
        return self.directory / ".code"

    def pinned_code(self, stage_number: int) -> Path:
        return self.code / f"stage-{stage_number}.json"

    def remove_live_files(self) -> None:
        """Removes what only a live job should show: its keys, its scheduler's address and its unmasked code."""
        for path in (self.key, self.token, self.scheduler_file):
            files.remove(path)
        shutil.rmtree(self.code, ignore_errors=True)

    def exit_note(self, rank: int) -> Path:
        """A node that ends while the job is starting leaves its outcome here. Slurm's epilog leaves it empty."""
        return self.directory / f"exited_{rank}"

    def exit_notes(self) -> dict[int, Outcome | None]:
        names = files.names_in(self.directory)
        ranks = [int(found[1]) for name in names if (found := re.fullmatch(r"exited_(\d+)", name))]
        return {rank: outcome_of(files.read_json(self.exit_note(rank))) for rank in ranks}

    def read_state(self) -> AttemptSnapshot:
        return records.from_json(AttemptSnapshot, files.read_json(self.state))


@dataclass(frozen=True)
class Layout:
    job_dir: Path
    log_dir: Path
    profiles_dir: Path
    scheduler_file: Path
    scheduler_log: Path
    done_marker: Path
    attempt: Attempt
    is_last_allocation: bool = True  # else a success here is not yet the job's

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
            profiles_dir=path(settings.profiles_dir, job_dir / "profiles"),
            scheduler_file=path(settings.scheduler_file, log_dir / "scheduler.json"),
            scheduler_log=path(settings.scheduler_log, log_dir / "scheduler.log"),
            done_marker=path(settings.done_marker, log_dir / "done.txt"),
            attempt=Attempt(log_dir / "attempts" / placement.attempt),
            is_last_allocation=not settings.stages_after,
        )

    def worker_log(self, rank: int) -> Path:
        return self.log_dir / f"worker_{rank}-0.log"  # NeMo Curator's name: node id, then task id

    def paths(self) -> dict[str, Path]:
        """The paths, by the name of the setting behind each."""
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
class JobDirectory:
    """A job's files, as seen from outside."""

    directory: Path

    @property
    def record(self) -> Path:
        return self.directory / "job.json"

    @property
    def output(self) -> Path:
        return self.directory / "output.log"

    @property
    def stop_request(self) -> Path:
        """The file from `stop`, for a submitter that has not sent the job yet."""
        return self.directory / "stop_requested"

    @property
    def log_dir_note(self) -> Path:
        """The file in which rank 0 names LOGDIR, if that is elsewhere."""
        return self.directory / "log_dir.json"

    @property
    def log_dir(self) -> Path:
        names = files.names_in(self.directory)
        if "attempts" in names:
            return self.directory
        notes = [files.read_json(path) for path in (self.log_dir_note, self.record) if path.name in names]
        named = [note["log_dir"] for note in notes if isinstance(note.get("log_dir"), str)]
        return self.directory / (named[0] if named else "logs")

    def read_record(self) -> JobRecord:
        """What `submit` noted: the platform, and how to ask it about this job. Raises `files.Damaged`."""
        return cast(JobRecord, records.valid_keys(JobRecord, files.load_json(self.record)))

    def write_record(self, record: JobRecord, *, exclusive: bool = False) -> None:
        """Always the whole of it: nothing is read back and merged, so a failed read can erase nothing."""
        files.publish_json(self.record, {"format": FORMAT, **record}, exclusive=exclusive)

    def way_to(self, log_dir: Path) -> JobRecord:
        """What a record needs to lead to LOGDIR: nothing, if that is in a usual place."""
        is_usual = log_dir in (self.directory / "logs", self.directory)
        return {} if is_usual else {"log_dir": os.path.relpath(log_dir, self.directory)}

    def note_log_dir(self, log_dir: Path) -> None:
        """Leave the way to LOGDIR, or remove one that an earlier job left."""
        files.remove(self.log_dir_note)
        if absolute(str(self.log_dir)) != log_dir:
            self.directory.mkdir(parents=True, exist_ok=True)
            files.publish_json(self.log_dir_note, {"log_dir": os.path.relpath(log_dir, self.directory)})

    def attempts(self) -> list[Attempt]:
        folder = self.log_dir / "attempts"
        return [Attempt(folder / name) for name in files.names_in(folder)] if files.is_listed(folder) else []

    def exists(self) -> bool:
        names = files.names_in(self.directory)
        return self.record.name in names or "attempts" in names or "attempts" in files.names_in(self.log_dir)
