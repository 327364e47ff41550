"""Limits a sweep to so many running jobs.

Its jobs stand in that many lanes, and each waits for the end of all before it in its lane. So Slurm's dependencies
keep the limit, and nothing of ours has to stay alive.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from curator_cluster import files, pauses, records
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobfile import JobFile
from curator_cluster.jobs.lookup.job_ref import JobRef
from curator_cluster.jobs.lookup.search import Search
from curator_cluster.jobs.status import collect
from curator_cluster.jobs.status.facts import JobState, JobStatus
from curator_cluster.provenance.code import digest_of
from curator_cluster.settings import values

LOCK_TIMEOUT = 1200  # seconds. Another submitter may be waiting for a cloud to take its job.


@dataclass
class Member:
    directory: str
    submitted: float
    lane: int

    def ref(self) -> JobRef:
        return JobRef.of_submitted(JobDirectory(Path(self.directory)), self.submitted)


@dataclass
class Members:
    live: list[Member] = field(default_factory=list)


@dataclass
class Place:
    """A new job's place in a sweep."""

    file: Path
    others: list[Member]
    lane: int
    behind: list[tuple[JobRef, JobStatus]]
    lock: contextlib.ExitStack

    def take(self, job: JobDirectory, submitted: float) -> None:
        members = Members([*self.others, Member(str(job.directory), submitted, self.lane)])
        files.publish_json(self.file, records.to_json(members))


@contextlib.contextmanager
def place_in(spec: JobFile, name: str | None, max_running: object, *, is_dry: bool = False) -> Iterator[Place | None]:
    """Other submitters of the sweep wait until the place's `lock` is closed. None for a job that is in no sweep."""
    if max_running is None and name is not None:
        raise BadInput("a sweep needs its limit: give --max-running, or max_running in Python.")
    if max_running is None:
        yield None
        return
    try:
        lanes = values.whole(1, 10**6)(str(max_running))
    except ValueError as allowed:
        raise BadInput(f"--max-running {str(max_running)[:40]!r} is not valid: {allowed}.") from None
    name = values.clean(name or "") or spec.path.stem
    label = re.sub(r"\W+", "-", name, flags=re.ASCII)[:40]
    file = Search(os.environ).bases[0] / f".sweep-{label}-{digest_of(os.fsencode(f'{os.getuid()} {name}'))[:8]}.json"
    with contextlib.ExitStack() as lock:
        if not is_dry:
            _lock(file.with_suffix(".lock"), lock)
        listed = records.from_json(Members, files.read_json(file)).live
        listed = [member for member in listed if member.ref().job.exists()]
        statuses = collect.read_all([member.ref() for member in listed])
        judged = [(member, status) for member, status in zip(listed, statuses, strict=True) if not status.has_ended]
        live = [member for member, _ in judged]
        if unknown := next((status for status in statuses if status.state is JobState.UNKNOWN), None):
            raise Problem(f"cannot tell how many jobs of sweep {name} run: {unknown.reason}")
        lane = min(range(min(lanes, len(live) + 1)), key=lambda lane: sum(one.lane % lanes == lane for one in live))
        yield Place(file, live, lane, [(one.ref(), status) for one, status in judged if one.lane % lanes == lane], lock)


def _lock(path: Path, stack: contextlib.ExitStack) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("a"))
    except OSError as error:
        raise BadInput(f"cannot write to {path.parent} ({error.strerror}): set BASE_JOB_DIR.") from None
    for _ in pauses.polling(longest=0.5, timeout=LOCK_TIMEOUT):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # Lustre may be mounted with no locks
            pass
        return
    raise Problem(f"another `submit` of this sweep has held {path} for too long: end it, and try again.")
