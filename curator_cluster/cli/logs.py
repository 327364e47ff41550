"""Reading a job's logs, and following them."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from curator_cluster import text
from curator_cluster.api import status
from curator_cluster.api.status import Condition
from curator_cluster.errors import BadInput, Problem, suggestion
from curator_cluster.jobdir.job import Job

ROLES = ("output", "scheduler", "worker", "rank", "setup", "jupyter")
UNKNOWN_TIMEOUT = 300  # seconds that a platform may be out of reach
SLOWEST_POLL = 10  # seconds between questions to a platform, whose controller the whole site shares


@dataclass(frozen=True)
class Log:
    path: Path
    role: str
    node: int


def of(job: Job) -> list[Log]:
    state = job.state()
    node_of = {rank: node.rank for node in state.nodes or [] for rank in node.ranks or []}
    scheduler = Log(job.log_dir / state.scheduler_log, "scheduler", 0)
    numbered = []
    for path in job.log_dir.glob("*_*.log"):
        role, _, number = path.stem.removesuffix("-0").partition("_")
        if role in ROLES and number.isdecimal():
            node = node_of.get(int(number), 0) if role == "rank" else int(number)
            numbered.append((ROLES.index(role), int(number), Log(path, role, node)))
    numbered.sort(key=lambda entry: entry[:2])
    # Rank 0's output comes last, because it ends with the verdict.
    found = [scheduler, Log(job.log_dir / "jupyter.log", "jupyter", 0), *(log for *_, log in numbered)]
    return [log for log in (*found, Log(job.output, "output", 0)) if log.path.is_file()]


class Printer:
    """Prints what is new in some files, under a heading whenever the file changes."""

    def __init__(self, headings: bool, lines: int | None = None) -> None:
        self.headings, self.lines = headings, lines
        self._offsets: dict[Path, int] = {}
        self._last: Path | None = None

    def catch_up(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                for line in file if self.lines is None else deque(file, self.lines):
                    if self.headings and path != self._last:
                        gap = "\n" if self._last else ""
                        sys.stdout.buffer.write(f"{gap}==> {path.name} <==\n".encode())
                    self._last = path
                    sys.stdout.buffer.write(line)
                self._offsets[path] = file.tell()
        self.lines = None
        sys.stdout.flush()


def follow_until_end(job: Job, printer: Printer, wanted: Callable[[Log], bool]) -> status.JobStatus:
    """Files are read often. The platform is asked ever more rarely, but at once when the marker appears."""
    heard = time.monotonic()
    ask_at, pause, shown, marked = 0.0, 0.3, "", False
    while True:
        if bool(job.marker()) != marked:
            ask_at, pause, marked = 0, 0.3, not marked
        if time.monotonic() >= ask_at:
            job_status = status.read_status(job)
            pause = min(pause * 1.2, 2 if job.record.get("platform") == "ssh" else SLOWEST_POLL)
            ask_at = time.monotonic() + pause
        printer.catch_up(log.path for log in of(job) if wanted(log))
        if job_status.settled:
            return job_status
        now = str(job_status) if job_status.state in (Condition.QUEUED, Condition.UNKNOWN) else ""
        if now and now != shown:
            text.say(f"job {job.record.get('id', job.directory.name)} is {now}")
        shown = now
        if job_status.state is not Condition.UNKNOWN:
            heard = time.monotonic()
        elif time.monotonic() - heard > UNKNOWN_TIMEOUT:
            raise Problem(f"cannot tell how job {job.directory.name} stands: {job_status.reason}")
        time.sleep(0.2)


def show(job: Job, *, follow: bool, node: str | None, role: str | None, lines: int | None) -> None:
    status.ask_platform(job)  # fetches what lies on other machines
    role = role and role.strip().lower().removesuffix("s")
    if role and role not in ROLES:
        raise BadInput(f"there is no role {role!r}: {suggestion(role, ROLES)}")
    names = {described.name.lower(): described.rank for described in job.state().nodes or []}
    if node and not node.isdecimal() and node.lower() not in names:
        known = f" or one of {text.some(names)}" if names else ""
        raise BadInput(f"the job has no node {node!r}: use a number{known}.")
    rank = int(names.get(node.lower(), node)) if node else None

    def wanted(log: Log) -> bool:
        return role in (None, log.role) and rank in (None, log.node)

    printer = Printer(headings=True, lines=lines)
    if follow:
        follow_until_end(job, printer, wanted)
    elif paths := [log.path for log in of(job) if wanted(log)]:
        printer.catch_up(paths)
    else:
        text.say(f"there are no such logs in {job.log_dir}")
